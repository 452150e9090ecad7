//! libc functions that read, write or close an fd through a call inside libc, which no hook can intercept.
//! Each is redone through the hooks, or its socket first falls back to TCP. stdio's are in [`super::stdio`].
//! A hook's `bare` form is the same call, but is not a cancellation point.

use libc::{DIR, Lmid_t, c_char, c_int, c_uint, c_void};
use rsocket_core::config::settings::InlineCalls;
use rsocket_intercept::audit::AuditFinding;

use super::{descriptors, receive, send};
use crate::lifecycle::{blind_spots, fds};
use crate::runtime::{config, real};
use crate::stats::reason::Reason;
use crate::sys::errno;

const COUNTER_BYTES: usize = size_of::<u64>();
const SUN_RPC: Reason = Reason::Feature("Sun RPC");

hooks!(
    fn eventfd_read(fd: c_int, value: *mut u64) -> c_int {
        let len = receive::read(fd, value.cast(), COUNTER_BYTES);
        if len == COUNTER_BYTES as isize { 0 } else { -1 }
    }

    fn eventfd_write(fd: c_int, value: u64) -> c_int {
        let len = send::write(fd, (&raw const value).cast(), COUNTER_BYTES);
        if len == COUNTER_BYTES as isize { 0 } else { -1 }
    }

    fn __read_nocancel(fd: c_int, start: *mut c_void, len: usize) -> isize {
        receive::read::bare(fd, start, len)
    }

    fn __write_nocancel(fd: c_int, start: *const c_void, len: usize) -> isize {
        send::write::bare(fd, start, len)
    }

    #[also(__close_nocancel)]
    fn mq_close(fd: c_int) -> c_int {
        descriptors::close::bare(fd)
    }

    fn closedir(directory: *mut DIR) -> c_int {
        let fd = errno::kept(|| Some(libc::dirfd(directory.as_mut()?)));
        super::stdio::closing_fd(fd, || forward!())
    }

    fn backtrace_symbols_fd(frames: *const *mut c_void, count: c_int, fd: c_int) {
        fds::leave_hooks(fd, Reason::Feature("backtrace_symbols_fd"));
        forward!();
    }

    fn clnttcp_create(
        address: *mut c_void,
        program: usize,
        version: usize,
        fd: *mut c_int,
        send_size: c_uint,
        receive_size: c_uint,
    ) -> *mut c_void {
        fd.as_ref().inspect(|&&fd| fds::leave_hooks(fd, SUN_RPC));
        forward!()
    }

    fn svcfd_create(fd: c_int, send_size: c_uint, receive_size: c_uint) -> *mut c_void {
        fds::leave_hooks(fd, SUN_RPC);
        forward!()
    }
);

/// A new namespace gets a second libc with no hooks, so connections fall back first. Returns the address of
/// libc's `dlmopen`.
extern "C" fn before_dlmopen(namespace: Lmid_t) -> usize {
    if namespace != libc::LM_ID_BASE && config::settings().inline_calls == InlineCalls::Check {
        errno::kept(|| blind_spots::fall_back(AuditFinding::SecondLibc.into()));
    }
    real::dlmopen_address()
}

/// This hook ends in a jump, since libc takes the search path from the address of its caller.
#[unsafe(naked)]
unsafe extern "C" fn dlmopen(namespace: Lmid_t, path: *const c_char, flags: c_int) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rdx",
        "call {}",
        "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        sym before_dlmopen,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x0, x1, [sp, -32]!", "stp x2, x30, [sp, 16]",
        "bl {}",
        "mov x16, x0",
        "ldp x2, x30, [sp, 16]", "ldp x0, x1, [sp], 32",
        "br x16",
        sym before_dlmopen,
    );
}

register!(Libc, dlmopen => dlmopen);
