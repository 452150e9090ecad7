//! Runs a closure on another stack: the instructions that change the stack pointer.

use std::arch::{asm, naked_asm};
use std::cell::Cell;

/// A closure without its type, so that one copy of the code that moves it serves every hook.
#[derive(Clone, Copy)]
pub struct Work {
    closure: *mut (),
    enter: unsafe extern "C-unwind" fn(*mut ()) -> isize,
}

impl Work {
    #[inline(always)]
    pub fn new<F: FnMut() -> isize>(closure: &mut F) -> Self {
        // If this were inlined, the closure's frame would be on the caller's stack.
        #[inline(never)]
        unsafe extern "C-unwind" fn enter<F: FnMut() -> isize>(closure: *mut ()) -> isize {
            // SAFETY: it is the closure that this function was paired with.
            unsafe { (*closure.cast::<F>())() }
        }
        Self {
            closure: std::ptr::from_mut(closure).cast(),
            enter: enter::<F>,
        }
    }

    /// # Safety
    /// The closure must still be borrowed.
    #[inline(always)]
    pub unsafe fn run_here(self) -> isize {
        // SAFETY: the caller's promise.
        unsafe { (self.enter)(self.closure) }
    }

    /// Runs the closure on the stack below `top`, and meanwhile leaves the old stack pointer in `left_at`.
    ///
    /// # Safety
    /// As for [`Self::run_here`]. `top` must be aligned to 16 bytes, with free stack below it.
    #[inline(always)]
    pub unsafe fn run_at(self, top: usize, left_at: &Cell<usize>) -> isize {
        // SAFETY: the caller's promise.
        unsafe { switch(self.closure, self.enter, top, left_at.as_ptr()) }
    }
}

/// An unwinder finds the old stack through the frame pointer.
// SAFETY: it keeps the calling convention, and both stacks stay aligned.
#[unsafe(naked)]
unsafe extern "C-unwind" fn switch(
    closure: *mut (),
    enter: unsafe extern "C-unwind" fn(*mut ()) -> isize,
    top: usize,
    left_at: *mut usize,
) -> isize {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "mov [rcx], rsp",
        "mov rsp, rdx",
        "call rsi",
        "leave; .cfi_def_cfa rsp, 8; .cfi_restore rbp",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        ".cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8",
        "mov x29, sp; .cfi_def_cfa_register x29",
        "str x29, [x3]",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29; .cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
        "ret",
        ".cfi_endproc",
    );
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only copies a register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, rsp", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mov {}, sp", out(reg) pointer, options(nomem, nostack, preserves_flags));
    }
    pointer
}
