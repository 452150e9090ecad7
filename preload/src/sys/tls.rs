//! The library's one block of thread-local storage, with a slot for each module that keeps state there.
//!
//! The block is static TLS, which costs one instruction to find. `thread_local!` in a shared library would
//! call `__tls_get_addr`, which is slower and can call `malloc`. The block starts as zeros and has no
//! destructor, so it outlives every other thread-local. A forked child inherits it.

use std::arch::{asm, global_asm};
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

#[repr(C)]
pub struct Block {
    pub signals: Slot<48>,
    pub stack: Slot<8>,
    pub errno: Slot<1>,
    pub process: Slot<1>,
    pub upper_layers: Slot<8>,
}

/// Room for one value of a type that only the slot's owner knows. The build fails if it is too small.
pub struct Slot<const WORDS: usize>(UnsafeCell<[MaybeUninit<u64>; WORDS]>);

impl<const WORDS: usize> Slot<WORDS> {
    /// # Safety
    /// Every use of the slot must name the same `T`, and zeros must be a valid value of it.
    #[inline(always)]
    pub unsafe fn get<T>(&self) -> &T {
        const { assert!(size_of::<T>() <= size_of::<Self>() && align_of::<T>() <= align_of::<Self>()) };
        // SAFETY: the caller's promise, and the assertion.
        unsafe { &*self.0.get().cast() }
    }
}

global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".globl rsocket_tls",
    ".hidden rsocket_tls",
    ".type rsocket_tls, %object",
    ".balign {align}",
    "rsocket_tls: .zero {size}",
    ".popsection",
    align = const align_of::<Block>(),
    size = const size_of::<Block>(),
);

/// `Block` is not `Sync`, so the reference cannot leave its thread.
#[inline(always)]
pub fn block() -> &'static Block {
    let address: *const Block;
    // SAFETY: this is the initial-exec sequence of the ELF TLS ABI. The block that it finds is
    // zeroed and aligned, and lasts as long as the thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + rsocket_tls@GOTTPOFF]",
            out(reg) address,
            options(nostack, pure, nomem),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:rsocket_tls",
            "ldr {1}, [{1}, :gottprel_lo12:rsocket_tls]",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(nostack, pure, nomem),
        );
        &*address
    }
}
