//! Each thread's own state.
//!
//! It sits in the static TLS block, where it costs one instruction to find. `thread_local!` in a
//! shared library would call `__tls_get_addr`, which is slower and can call `malloc`. It has no
//! destructor, so it outlives every other thread-local, and a forked child inherits it.
#![allow(unsafe_code)]

use std::arch::{asm, global_asm};
use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::NonNull;

use rsocket_core::engine::wait::spin;

use super::clock::Nanos;
use super::signals::Deferral;
use super::stack::Stack;
use crate::runtime::process::Standing;
use crate::share::holders::family::Birth;
use crate::wait::poll;

/// A thread starts with all of it zero, which must be a valid value of every field.
#[repr(C)]
pub struct Local {
    pub signals: Deferral,
    pub stack: Stack,
    /// Every hook needs it, and libc's own way to find it is a call.
    pub errno: Cell<Option<NonNull<c_int>>>,
    pub standing: Cell<Standing>,
    /// It is the service thread, or is holding that thread still.
    pub holds_service: Cell<bool>,
    pub birth: Birth,
    /// It has called `vfork`, and has a robust futex list, which such a child lacks.
    pub has_vforked: Cell<bool>,
    pub spin: spin::History,
    pub poll: poll::History,
    /// When its last slice of the scan for inline calls ended, or zero if it has waited since.
    pub slice_ended: Cell<Nanos>,
}

impl spin::Memory for Local {
    #[inline]
    fn with<T>(work: impl FnOnce(&spin::History) -> T) -> T {
        work(&local().spin)
    }
}

global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".globl rsocket_local",
    ".hidden rsocket_local",
    ".type rsocket_local, %object",
    ".balign {align}",
    "rsocket_local: .zero {size}",
    ".popsection",
    align = const align_of::<Local>(),
    size = const size_of::<Local>(),
);

/// `Local` is not `Sync`, so the reference cannot leave its thread.
#[inline(always)]
pub fn local() -> &'static Local {
    let address: *const Local;
    // SAFETY: this is the initial-exec sequence of the ELF TLS ABI. The block that it finds is
    // zeroed and aligned, and lasts as long as the thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + rsocket_local@GOTTPOFF]",
            out(reg) address,
            options(nostack, pure, nomem),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:rsocket_local",
            "ldr {1}, [{1}, :gottprel_lo12:rsocket_local]",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(nostack, pure, nomem),
        );
        &*address
    }
}
