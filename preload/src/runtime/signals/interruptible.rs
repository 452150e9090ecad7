//! A system call that is skipped if a signal has been deferred, however late that signal comes.
//!
//! The check and the call are one range of instructions. The trampoline sends a thread that it
//! finds in that range back to the check. That includes a call which the kernel means to restart.

use std::arch::global_asm;
use std::mem::offset_of;

use libc::{c_long, ucontext_t};

use super::guard::SignalState;

/// The result of a skipped call. No system call returns it: it is the kernel's own `ERESTARTSYS`.
pub(super) const SKIPPED: c_long = -512;

unsafe extern "C-unwind" {
    /// Takes the call's number and arguments, and returns the kernel's result.
    #[link_name = "rsocket_syscall"]
    #[allow(improper_ctypes)]
    pub(super) fn syscall(words: &[usize; 7], signals: &SignalState) -> c_long;
    safe static rsocket_syscall_check: u8;
    safe static rsocket_syscall_done: u8;
}

macro_rules! define {
    ([$($load:literal),*], [$($check:literal),*], [$($done:literal),*]) => {
        global_asm!(
            ".pushsection .text.rsocket_syscall,\"ax\",%progbits",
            ".globl rsocket_syscall, rsocket_syscall_check, rsocket_syscall_done",
            ".hidden rsocket_syscall, rsocket_syscall_check, rsocket_syscall_done",
            ".type rsocket_syscall, %function",
            ".balign 16",
            "rsocket_syscall: .cfi_startproc",
            $($load,)*
            "rsocket_syscall_check:",
            $($check,)*
            "rsocket_syscall_done:",
            $($done,)*
            ".cfi_endproc",
            ".size rsocket_syscall, . - rsocket_syscall",
            ".popsection",
            deferred = const offset_of!(SignalState, deferred),
            wait_mask = const offset_of!(SignalState, wait_mask),
            skipped = const SKIPPED,
        );
    };
}

// `syscall` overwrites the only free registers, so `signals` waits in the red zone.
#[cfg(target_arch = "x86_64")]
define!(
    [
        "mov [rsp - 8], rsi",
        "mov rax, [rdi]",
        "mov rsi, [rdi + 16]",
        "mov rdx, [rdi + 24]",
        "mov r10, [rdi + 32]",
        "mov r8, [rdi + 40]",
        "mov r9, [rdi + 48]",
        "mov rdi, [rdi + 8]"
    ],
    [
        "mov rcx, [rsp - 8]",
        "mov r11, [rcx + {wait_mask}]",
        "not r11",
        "test [rcx + {deferred}], r11",
        "jnz 3f",
        "syscall"
    ],
    ["ret", "3: mov rax, {skipped}", "ret"]
);

#[cfg(target_arch = "aarch64")]
define!(
    [
        "mov x9, x1",
        "ldr x8, [x0]",
        "ldp x4, x5, [x0, 40]",
        "ldp x2, x3, [x0, 24]",
        "ldp x0, x1, [x0, 8]"
    ],
    [
        "ldr x10, [x9, {deferred}]",
        "ldr x11, [x9, {wait_mask}]",
        "bics xzr, x10, x11",
        "b.ne 3f",
        "svc 0"
    ],
    ["ret", "3: mov x0, {skipped}", "ret"]
);

/// Sends the interrupted thread back to the check, if it was between that and the end of the call.
pub(super) fn check_again(context: &mut ucontext_t) {
    #[cfg(target_arch = "x86_64")]
    let counter = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    #[cfg(target_arch = "aarch64")]
    let counter = &mut context.uc_mcontext.pc;
    let range = (&raw const rsocket_syscall_check).addr()..(&raw const rsocket_syscall_done).addr();
    if range.contains(&(*counter as usize)) {
        *counter = range.start as _;
    }
}
