//! libc's functions that read, write or close a descriptor by a call to libc itself, which no
//! redirection reaches. stdio's are in [`super::stdio`].

use libc::{DIR, Lmid_t, c_char, c_int, c_uint, c_void, size_t, ssize_t};
use rsocket_core::config::settings::InlineCalls;
use rsocket_intercept::audit::AuditFinding;

use super::{descriptors as files, receive, send};
use crate::lifecycle::{blind_spots, fds};
use crate::runtime::{config, real};
use crate::stats::reason::Reason;
use crate::sys::errno;

const COUNTER_BYTES: usize = size_of::<u64>();
const SUN_RPC: Reason = Reason::Feature("Sun RPC");

hooks! {
    fn eventfd_read(fd: c_int, value: *mut u64) -> c_int {
        if receive::read(fd, value.cast(), COUNTER_BYTES) == COUNTER_BYTES as ssize_t { 0 } else { -1 }
    }

    fn eventfd_write(fd: c_int, value: u64) -> c_int {
        if send::write(fd, (&raw const value).cast(), COUNTER_BYTES) == COUNTER_BYTES as ssize_t { 0 } else { -1 }
    }

    fn __read_nocancel(fd: c_int, start: *mut c_void, len: size_t) -> ssize_t {
        receive::read::bare(fd, start, len)
    }

    fn __write_nocancel(fd: c_int, start: *const c_void, len: size_t) -> ssize_t {
        send::write::bare(fd, start, len)
    }

    fn __close_nocancel(fd: c_int) -> c_int {
        files::close::bare(fd)
    }

    fn mq_close(fd: c_int) -> c_int {
        files::close::bare(fd)
    }

    fn closedir(folder: *mut DIR) -> c_int {
        let fd = errno::kept(|| Some(libc::dirfd(folder.as_mut()?)));
        super::stdio::closing_fd(fd, || real::closedir(folder))
    }

    fn backtrace_symbols_fd(frames: *const *mut c_void, count: c_int, fd: c_int) {
        fds::leave_hooks(fd, Reason::Feature("backtrace_symbols_fd"));
        real::backtrace_symbols_fd(frames, count, fd);
    }

    fn clnttcp_create(address: *mut c_void, program: usize, version: usize, fd: *mut c_int, send_size: c_uint, receive_size: c_uint) -> *mut c_void {
        fd.as_ref().inspect(|&&fd| fds::leave_hooks(fd, SUN_RPC));
        real::clnttcp_create(address, program, version, fd, send_size, receive_size)
    }

    fn svcfd_create(fd: c_int, send_size: c_uint, receive_size: c_uint) -> *mut c_void {
        fds::leave_hooks(fd, SUN_RPC);
        real::svcfd_create(fd, send_size, receive_size)
    }
}

/// Returns libc's `dlmopen`.
extern "C" fn before_dlmopen(namespace: Lmid_t) -> usize {
    if namespace != libc::LM_ID_BASE && config::settings().inline_calls == InlineCalls::Check {
        errno::kept(|| blind_spots::fall_back(AuditFinding::SecondLibc.into()));
    }
    real::dlmopen_address()
}

/// It ends in a jump, since libc takes the search path from the address of its caller.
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
