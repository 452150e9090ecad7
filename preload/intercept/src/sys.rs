//! System calls and string functions that cannot go through libc, because our references to it are
//! not bound yet or because its function is hooked, and that rustix does not offer.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_char;

use rustix::mm::{MprotectFlags, mprotect};

/// Finds the page size without `getauxval`, which cannot be called before our references to libc are bound.
pub(crate) fn page_size() -> usize {
    // `mprotect` accepts only the start of a page, and does nothing with an empty range.
    // SAFETY: the range is empty.
    let is_aligned =
        |&size: &usize| unsafe { mprotect(size as *mut _, 0, MprotectFlags::READ) }.is_ok();
    match cfg!(target_arch = "x86_64") {
        true => 4096,
        false => [4096, 16384].into_iter().find(is_aligned).unwrap_or(65536),
    }
}

/// Whether the 16 bytes around `address` can be read, found without a fault by passing them to
/// `prlimit64` for a resource that does not exist. libc's start-up makes that system call too, so no
/// seccomp filter kills for it.
pub(crate) fn is_readable(address: usize) -> bool {
    let arguments = [0, u32::MAX as usize, address & !15, 0];
    // SAFETY: the call only reads, and then fails. A null pointer would stand for no limit.
    address >= 16 && unsafe { raw_call(libc::SYS_prlimit64, arguments) } != -libc::EFAULT as isize
}

/// Makes a system call, and returns its result or a negated `errno`.
///
/// # Safety
/// The arguments must be valid for that call.
pub(crate) unsafe fn raw_call(number: libc::c_long, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number as isize => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            out("rcx") _, out("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            options(nostack),
        );
    }
    result
}

// The functions below measure and compare strings without `strlen` or `memcmp`, which may be the
// program's own, whose constructor has not run. Volatile reads keep the compiler from calling them.

/// # Safety
/// `start` must be a C string that outlives the result.
pub(crate) unsafe fn c_string_bytes<'a>(start: *const c_char) -> &'a [u8] {
    // SAFETY: nothing past the NUL is read.
    unsafe {
        let len = (0..).take_while(|&index| start.add(index).read_volatile() != 0);
        std::slice::from_raw_parts(start.cast(), len.count())
    }
}

pub(crate) fn starts_with(text: &[u8], prefix: &[u8]) -> bool {
    // SAFETY: a reference is valid for reads.
    let read = |byte: &u8| unsafe { std::ptr::read_volatile(byte) };
    text.len() >= prefix.len() && text.iter().zip(prefix).all(|(a, b)| read(a) == *b)
}

pub(crate) fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && starts_with(one, other)
}
