//! The hook for libc's `syscall`, which routes each system call that concerns the library to that call's own hook.
#![allow(non_upper_case_globals)]

use libc::*;

use super::listing::{Layout, read_entries};
use super::opening::Opener;
use super::{
    addresses, children, confinement, descriptors, epoll, exec, io_uring, opening, options,
    polling, processes, receive, send, signals, sockets,
};
use crate::fd::tags;
use crate::lifecycle::confinement::{changing_credentials, changing_user};
use crate::lifecycle::{exit, namespaces};
use crate::runtime::clock::Deadline;
use crate::runtime::{clock, config, real};

/// Calls a hook with the given words cast to its parameters' types. A raw system call is never a cancellation point.
macro_rules! call {
    ($($hook:ident)::+, $($word:ident),*) => { $($hook)::+::bare($($word as _),*) as c_long };
}

/// As `call!`, for a hook that is not among the `system_calls!`.
macro_rules! call_outlined {
    ($hook:path, $($word:ident),*) => { outlined(|| $hook($($word as _),*)) as c_long };
}

/// Routes the calls that matter only if their first argument is a tagged fd.
unsafe fn on_tagged_fd(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    // SAFETY: each hook takes the arguments of the system call of its name.
    Some(unsafe {
        match number {
            SYS_read => call!(receive::read, a, b, c),
            SYS_readv => call!(receive::readv, a, b, c),
            SYS_preadv2 => call!(receive::preadv2, a, b, c, d, f),
            SYS_recvfrom => call!(receive::recvfrom, a, b, c, d, e, f),
            SYS_write => call!(send::write, a, b, c),
            SYS_writev => call!(send::writev, a, b, c),
            SYS_pwritev2 => call!(send::pwritev2, a, b, c, d, f),
            SYS_sendto => call!(send::sendto, a, b, c, d, e, f),
            SYS_connect => call!(sockets::connect, a, b, c),
            SYS_bind => call!(addresses::bind, a, b, c),
            SYS_listen => call!(addresses::listen, a, b),
            SYS_shutdown => call!(sockets::shutdown, a, b),
            SYS_setsockopt => call!(options::setsockopt, a, b, c, d, e),
            SYS_fcntl => call!(descriptors::fcntl, a, b, c),
            SYS_ioctl => call!(options::ioctl, a, b, c),
            SYS_epoll_pwait => call!(epoll::epoll_pwait, a, b, c, d, e),
            SYS_epoll_pwait2 => call!(epoll::epoll_pwait2, a, b, c, d, e),
            #[cfg(target_arch = "x86_64")]
            SYS_epoll_wait => call!(epoll::epoll_wait, a, b, c, d),
            SYS_close => call!(descriptors::close, a),
            _ => return None,
        }
    })
}

/// Runs `wait`, and writes the remaining time back to `timeout`, as the raw system calls do and libc's do not.
unsafe fn counting_down(timeout: *mut timespec, wait: impl FnOnce() -> c_long) -> c_long {
    // SAFETY: the program gave this timeout, if any, to be read and written.
    let given = Deadline::from_timespec(unsafe { timeout.as_ref() });
    let mut deadline = given.unwrap_or(Deadline::Never);
    let is_counting = deadline.left().is_some_and(|left| left > 0);
    let ready = wait();
    if let (true, Some(left)) = (is_counting, deadline.left()) {
        // SAFETY: as above.
        unsafe { timeout.write(clock::to_c_timespec(left)) };
    }
    ready
}

fn clone(flags: i32, stack: usize, kernel: impl FnOnce() -> c_long) -> c_long {
    let _change = namespaces::NamespaceChange::begin(flags);
    processes::before_clone(flags);
    match processes::is_like_fork(flags) && stack == 0 {
        true => processes::around_fork(kernel),
        false => kernel(),
    }
}

/// Runs `call` in a frame of its own. Cancellation may unwind from the hook's frame at any instruction, so
/// that frame must have nothing to drop.
#[inline(never)]
fn outlined<T>(call: impl FnOnce() -> T) -> T {
    call()
}

/// Runs `prepare` in a frame of its own, and then the call.
fn after(prepare: impl FnOnce(), kernel: impl FnOnce() -> c_long) -> c_long {
    outlined(prepare);
    kernel()
}

exec_hooks!(
    fn syscall(
        number: c_long,
        a: usize,
        b: usize,
        c: usize,
        d: usize,
        e: usize,
        f: usize,
    ) -> c_long {
        let kernel = || forward!();
        let opening = |opener: Opener| opener.run([a, b, c, d, e], || kernel() as usize) as c_long;
        let seccomp = |mode, filter| outlined(|| confinement::set_seccomp(mode, filter, kernel));
        let list = |layout| read_entries((a as _, b as _), layout, || kernel() as _) as c_long;
        match number {
            SYS_futex => kernel(),
            SYS_prctl if a as i32 == PR_SET_SECCOMP => seccomp(b as u32, c),
            SYS_seccomp => match (a as u32, b as u32) {
                // Strict mode takes no flags, and libseccomp gives it one to see the error.
                (SECCOMP_SET_MODE_STRICT, 0) => seccomp(SECCOMP_MODE_STRICT, 0),
                (SECCOMP_SET_MODE_FILTER, _) => seccomp(SECCOMP_MODE_FILTER, c),
                _ => kernel(),
            },
            SYS_execve => call_outlined!(exec::execve, a, b, c),
            SYS_execveat => call_outlined!(exec::execveat, a, b, c, d, e),
            SYS_mlockall => call_outlined!(confinement::mlockall, a),
            _ if !config::is_on() => kernel(),
            SYS_socket => call!(sockets::socket, a, b, c),
            SYS_accept => call!(sockets::accept, a, b, c),
            SYS_accept4 => call!(sockets::accept4, a, b, c, d),
            SYS_sendmsg => call!(send::sendmsg, a, b, c),
            SYS_sendmmsg => call!(send::sendmmsg, a, b, c, d),
            SYS_sendfile => call!(send::sendfile, a, b, c, d),
            SYS_splice => call!(send::splice, a, b, c, d, e, f),
            SYS_dup3 => call!(descriptors::dup3, a, b, c),
            SYS_close_range => call!(descriptors::close_range, a, b, c),
            SYS_epoll_create1 => call!(epoll::epoll_create1, a),
            SYS_epoll_ctl => call!(epoll::epoll_ctl, a, b, c, d),
            SYS_ppoll => counting_down(c as _, || call!(polling::ppoll, a, b, c, d)),
            SYS_pselect6 => {
                // The last word points to the mask's address and size.
                let mask = (f as *const usize).as_ref().copied().unwrap_or(0);
                counting_down(e as _, || call!(polling::pselect, a, b, c, d, e, mask))
            }
            // The flags are the first word of `clone_args`, and the stack the sixth.
            SYS_clone3 if b >= 64 && a != 0 => {
                let words = (a as *const [u64; 8]).read_unaligned();
                outlined(|| clone(words[0] as i32, words[5] as usize, kernel))
            }
            SYS_clone => outlined(|| clone(a as i32, b, kernel)),
            SYS_unshare => call_outlined!(confinement::unshare, a),
            SYS_setns => call_outlined!(confinement::setns, a, b),
            // An inherited proxy socket has no tag.
            SYS_getsockname => call!(addresses::getsockname, a, b, c),
            SYS_getpeername => call!(addresses::getpeername, a, b, c),
            SYS_getsockopt => call!(options::getsockopt, a, b, c, d, e),
            SYS_exit_group => after(exit::before_immediate_exit, kernel),
            SYS_wait4 => children::wait4_by(a as _, c as _, |pid, options| {
                real::syscall(number, pid as _, b, options as _, d, e, f) as _
            }) as _,
            SYS_waitid => {
                let kernel = |kind, id, options| {
                    real::syscall(number, kind as _, id as _, c, options as _, e, f) as _
                };
                children::waitid_by((a as _, b as _), c as _, d as _, kernel).into()
            }
            SYS_prctl if a as i32 == PR_SET_CHILD_SUBREAPER => {
                outlined(|| confinement::set_subreaper(kernel))
            }
            SYS_setrlimit => confinement::set_limit(0, a as _, b as _, kernel),
            SYS_prlimit64 => confinement::set_limit(a as _, b as _, c as _, kernel),
            SYS_setuid | SYS_setreuid | SYS_setresuid => outlined(|| changing_user(kernel)),
            SYS_setgid | SYS_setregid | SYS_setresgid | SYS_setgroups => {
                outlined(|| changing_credentials(kernel))
            }
            SYS_rt_sigaction => outlined(|| signals::rt_sigaction(a as _, c as _, kernel)),
            SYS_pidfd_getfd => {
                outlined(|| descriptors::copy_from_process(b as _, || kernel() as _).into())
            }
            SYS_io_uring_setup => outlined(|| io_uring::note_setup(opening(Opener::Fd), b as _)),
            SYS_io_uring_enter => {
                let kernel =
                    |count, flags| real::syscall(number, a, count as _, c, flags as _, e, f);
                outlined(|| io_uring::enter(a as _, (b as _, d as _), kernel))
            }
            SYS_io_uring_register => after(|| io_uring::before_register(b as _, c, d as _), kernel),
            SYS_io_submit => after(|| io_uring::before_aio_submit(c as _, b as _), kernel),
            #[cfg(target_arch = "x86_64")]
            SYS_fork => outlined(|| processes::around_fork(kernel)),
            #[cfg(target_arch = "x86_64")]
            SYS_dup2 => call!(descriptors::dup2, a, b),
            #[cfg(target_arch = "x86_64")]
            SYS_epoll_create => call!(epoll::epoll_create, a),
            #[cfg(target_arch = "x86_64")]
            SYS_poll => call!(polling::poll, a, b, c),
            #[cfg(target_arch = "x86_64")]
            SYS_select => call!(polling::select, a, b, c, d, e),
            #[cfg(target_arch = "x86_64")]
            SYS_getdents => list(Layout::Dirent),
            SYS_getdents64 => list(Layout::Dirent64),
            // These may receive fds on a socket that has no tag.
            SYS_recvmsg => call!(receive::recvmsg, a, b, c),
            SYS_recvmmsg => call!(receive::recvmmsg, a, b, c, d, e),
            SYS_dup => call!(descriptors::dup, a),
            SYS_fcntl if descriptors::is_copy(b as _) => call!(descriptors::fcntl, a, b, c),
            _ => match opening::of_system_call(number) {
                Some(opener) => opening(opener),
                None if tags::get(a as i32) == 0 => kernel(),
                None => on_tagged_fd(number, [a, b, c, d, e, f]).unwrap_or_else(kernel),
            },
        }
    }
);
