//! Survives a buffer of the program's that maps a truncated file, where Linux's own copy gives `EFAULT`.
//!
//! A copy runs in a frame that holds the registers to return with. If it raises `SIGBUS`, the
//! trampoline resumes the thread at the end of that frame. Any other fault goes on unchanged.

use std::arch::global_asm;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::ucontext_t;

use super::guard::signal_state;

/// The smallest page size that any processor has.
pub const PAGE: usize = 4096;

unsafe extern "C" {
    /// Calls `work(argument)` with its own frame in `frame`, and returns whether that returned.
    fn rsocket_catch(argument: *mut (), work: extern "C" fn(*mut ()), frame: &AtomicUsize) -> bool;
    safe static rsocket_catch_fault: u8;
}

macro_rules! define {
    ($($line:literal,)*) => {
        global_asm!(
            ".pushsection .text.rsocket_catch,\"ax\",%progbits",
            ".globl rsocket_catch, rsocket_catch_fault",
            ".hidden rsocket_catch, rsocket_catch_fault",
            ".type rsocket_catch, %function",
            ".balign 16",
            "rsocket_catch: .cfi_startproc",
            $($line,)*
            ".cfi_endproc",
            ".size rsocket_catch, . - rsocket_catch",
            ".popsection",
        );
    };
}

// Only a fault has to load the saved registers: `work` leaves them as they were.
#[cfg(target_arch = "x86_64")]
define!(
    "sub rsp, 56; .cfi_adjust_cfa_offset 56",
    "mov [rsp], rbx; mov [rsp + 8], rbp; mov [rsp + 16], r12",
    "mov [rsp + 24], r13; mov [rsp + 32], r14; mov [rsp + 40], r15",
    "mov [rdx], rsp",
    "call rsi",
    "mov eax, 1",
    "add rsp, 56; .cfi_adjust_cfa_offset -56",
    "ret; .cfi_adjust_cfa_offset 56",
    "rsocket_catch_fault:",
    "mov rbx, [rsp]; mov rbp, [rsp + 8]; mov r12, [rsp + 16]",
    "mov r13, [rsp + 24]; mov r14, [rsp + 32]; mov r15, [rsp + 40]",
    "xor eax, eax; cld",
    "add rsp, 56; .cfi_adjust_cfa_offset -56",
    "ret",
);

#[cfg(target_arch = "aarch64")]
define!(
    "stp x29, x30, [sp, -160]!",
    ".cfi_def_cfa_offset 160; .cfi_offset x29, -160; .cfi_offset x30, -152",
    "stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]",
    "stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]; stp d8, d9, [sp, 96]",
    "stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]",
    "mov x9, sp; str x9, [x2]",
    "blr x1",
    "mov w0, 1",
    "2: ldp x29, x30, [sp], 160",
    "ret",
    "rsocket_catch_fault:",
    "ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]",
    "ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]; ldp d8, d9, [sp, 96]",
    "ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]",
    "mov w0, 0",
    "b 2b",
);

/// Runs `copy`, which touches one of the program's buffers. `None` if that raised `SIGBUS`: `copy`
/// has then stopped where it was, so there it must hold no lock and own nothing.
#[inline(always)]
pub fn catch_truncation<T, F: FnOnce() -> T>(copy: F) -> Option<T> {
    extern "C" fn work<T, F: FnOnce() -> T>(call: *mut ()) {
        // SAFETY: this is the pair below, which is used once.
        let (copy, result) = unsafe { &mut *call.cast::<(ManuallyDrop<F>, MaybeUninit<T>)>() };
        // SAFETY: as above.
        result.write(unsafe { ManuallyDrop::take(copy) }());
    }
    let frame = &signal_state().copy_frame;
    let mut call = (ManuallyDrop::new(copy), MaybeUninit::<T>::uninit());
    // SAFETY: `work` gets the pair that it expects, and has filled in the result if it returned.
    unsafe {
        let has_returned = rsocket_catch((&raw mut call).cast(), work::<T, F>, frame);
        frame.store(0, Relaxed);
        has_returned.then(|| call.1.assume_init())
    }
}

/// Whether every page of `bytes` can be read at this moment, for a copy that cannot be abandoned.
#[inline]
pub fn is_readable(bytes: &[u8]) -> bool {
    let touch = || {
        for byte in bytes.iter().step_by(PAGE).chain(bytes.last()) {
            // SAFETY: it is a reference.
            unsafe { std::ptr::read_volatile(byte) };
        }
    };
    catch_truncation(touch).is_some()
}

/// Makes a thread that has raised `SIGBUS` return from [`catch_truncation`]. False if it was not in such a copy.
pub(super) fn abandon_copy(context: &mut ucontext_t) -> bool {
    let frame = signal_state().copy_frame.swap(0, Relaxed);
    let (registers, resume) = (&mut context.uc_mcontext, &raw const rsocket_catch_fault);
    if frame != 0 {
        #[cfg(target_arch = "x86_64")]
        for (register, value) in [(libc::REG_RSP, frame), (libc::REG_RIP, resume.addr())] {
            registers.gregs[register as usize] = value as _;
        }
        #[cfg(target_arch = "aarch64")]
        {
            (registers.sp, registers.pc) = (frame as _, resume.addr() as _);
        }
    }
    frame != 0
}
