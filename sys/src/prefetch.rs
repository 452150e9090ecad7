//! Prefetch hints, for cache lines that another core has written. No address can make one fault.
#![allow(unsafe_code)]

use std::arch::asm;

pub const LINE: usize = 64;

#[inline(always)]
pub fn for_reading<T>(address: *const T) {
    // SAFETY: a hint changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

#[inline(always)]
pub fn for_writing<T>(address: *const T) {
    // SAFETY: a hint changes nothing that a program can see.
    // An x86-64 processor that lacks the instruction skips it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}
