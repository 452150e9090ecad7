//! Keeps a secret out of core dumps: its bytes, and the copies that computing with it leaves in
//! registers and on the stack.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use rustix::io::{Errno, Result};

/// Several times the stack that an unoptimised HMAC takes, with a signal's frame below it.
const WIPED_STACK: usize = 64 << 10;

/// Bytes in a private mapping with `MADV_DONTDUMP`, which a forked child inherits.
pub struct Secret {
    pages: MmapMut,
    len: usize,
}

impl Secret {
    pub fn zeroed(len: usize) -> Result<Self> {
        let pages = MmapMut::map_anon(len.max(1))
            .and_then(|pages| pages.advise(Advice::DontDump).map(|()| pages))
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NOMEM))?;
        Ok(Self { pages, len })
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Secret {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages[..self.len]
    }
}

impl DerefMut for Secret {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[..self.len]
    }
}

/// Runs `work`, and then wipes the registers and the stack that it used. Zeroing each value would
/// miss the copies that the compiler makes. `work` must put nothing secret on the heap.
pub fn wipe_after<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = in_own_frame(work);
    wipe_registers();
    wipe_stack();
    result
}

#[inline(never)]
fn wipe_stack() {
    black_box(&mut [0u8; WIPED_STACK]);
}

#[cfg(target_arch = "x86_64")]
fn wipe_registers() {
    // SAFETY: the processor has each instruction, and they change only registers that a call may.
    unsafe {
        if is_x86_feature_detected!("avx512f") {
            // libc's `memcpy` prefers zmm16 to zmm31, which little else overwrites.
            std::arch::asm!(
                ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                r"vpxord zmm\n, zmm\n, zmm\n",
                ".endr",
                clobber_abi("C"),
            );
        }
        if is_x86_feature_detected!("avx") {
            std::arch::asm!("vzeroall", clobber_abi("C"));
        }
        std::arch::asm!(
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            r"pxor xmm\n, xmm\n",
            ".endr",
            ".irp name,rax,rcx,rdx,rsi,rdi,r8,r9,r10,r11",
            r"xor \name, \name",
            ".endr",
            clobber_abi("C"),
        );
    }
}

#[cfg(target_arch = "aarch64")]
fn wipe_registers() {
    // SAFETY: `clobber_abi` covers every vector register, and these general ones.
    unsafe {
        std::arch::asm!(
            ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            r"mov x\n, xzr",
            r"movi v\n\().16b, #0",
            ".endr",
            ".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            r"movi v\n\().16b, #0",
            ".endr",
            clobber_abi("C"),
        );
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn wipe_registers() {}
