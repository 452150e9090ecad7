//! libc's `syscall`, which sends the calls that concern us to their hooks.

use libc::c_long;

use super::credentials::set_seccomp;
use super::listing::Layout;
use super::opening::Makes;
use super::{
    addresses, descriptors as files, epoll, listing, opening, options, polling, processes, queues,
    receive, send, signals, sockets,
};
use crate::fd::tags;
use crate::lifecycle::confinement::changing_credentials;
use crate::runtime::clock::Deadline;
use crate::runtime::{clock, config, real};

/// Calls a hook, as no cancellation point, with the given words cast to its parameters' types.
macro_rules! call {
    ($($hook:ident)::+, $($word:ident),*) => { $($hook)::+::bare($($word as _),*) as c_long };
}

/// Calls whose first argument is a descriptor that we know.
unsafe fn on_descriptor(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    // SAFETY: each hook takes the arguments of the system call of its name.
    Some(unsafe {
        match number {
            libc::SYS_read => call!(receive::read, a, b, c),
            libc::SYS_readv => call!(receive::readv, a, b, c),
            libc::SYS_preadv2 => call!(receive::preadv2, a, b, c, d, f),
            libc::SYS_recvfrom => call!(receive::recvfrom, a, b, c, d, e, f),
            libc::SYS_write => call!(send::write, a, b, c),
            libc::SYS_writev => call!(send::writev, a, b, c),
            libc::SYS_pwritev2 => call!(send::pwritev2, a, b, c, d, f),
            libc::SYS_sendto => call!(send::sendto, a, b, c, d, e, f),
            libc::SYS_connect => call!(sockets::connect, a, b, c),
            libc::SYS_bind => call!(addresses::bind, a, b, c),
            libc::SYS_listen => call!(addresses::listen, a, b),
            libc::SYS_shutdown => call!(sockets::shutdown, a, b),
            libc::SYS_setsockopt => call!(options::setsockopt, a, b, c, d, e),
            libc::SYS_fcntl => call!(files::fcntl, a, b, c),
            libc::SYS_ioctl => call!(options::ioctl, a, b, c),
            libc::SYS_epoll_pwait => call!(epoll::epoll_pwait, a, b, c, d, e),
            libc::SYS_epoll_pwait2 => call!(epoll::epoll_pwait2, a, b, c, d, e),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => call!(epoll::epoll_wait, a, b, c, d),
            libc::SYS_close => call!(files::close, a),
            _ => return None,
        }
    })
}

/// The bare system calls leave the time that was left in their time-out, and libc's do not.
unsafe fn counting_down(timeout: *mut libc::timespec, wait: impl FnOnce() -> c_long) -> c_long {
    // SAFETY: the program gave this time-out, if any, to be read and written.
    let mut deadline =
        Deadline::from_timespec(unsafe { timeout.as_ref() }).unwrap_or(Deadline::Never);
    let is_counting = deadline.left().is_some_and(|left| left > 0);
    let ready = wait();
    if let (true, Some(left)) = (is_counting, deadline.left()) {
        // SAFETY: as above.
        unsafe { timeout.write(clock::to_c_timespec(left)) };
    }
    ready
}

fn clone(flags: i32, stack: usize, kernel: impl FnOnce() -> c_long) -> c_long {
    let _move = crate::lifecycle::namespaces::NamespaceChange::begin(flags);
    processes::before_clone(flags);
    match processes::is_like_fork(flags) && stack == 0 {
        true => processes::around_fork(kernel),
        false => kernel(),
    }
}

/// Keeps what has locals to drop out of the hook's own frame, from which cancellation may unwind at any instruction.
#[inline(never)]
fn apart(call: impl FnOnce() -> c_long) -> c_long {
    call()
}

/// Runs `prepare` apart, and then the call.
fn after(prepare: impl FnOnce(), kernel: impl FnOnce() -> c_long) -> c_long {
    apart(|| {
        prepare();
        0
    });
    kernel()
}

hooks! {
    in Exec;

    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        let kernel = || real::syscall(number, a, b, c, d, e, f);
        let opening = |makes: Makes| makes.run([a, b, c, d, e], || kernel() as usize) as c_long;
        match number {
            libc::SYS_futex => kernel(),
            libc::SYS_prctl if a as i32 == libc::PR_SET_SECCOMP => apart(|| set_seccomp(b as u32, c, kernel)),
            // Strict mode takes no flags, and libseccomp gives it one to see the error.
            libc::SYS_seccomp if a as u32 == libc::SECCOMP_SET_MODE_STRICT && b as u32 == 0 => apart(|| set_seccomp(libc::SECCOMP_MODE_STRICT, 0, kernel)),
            libc::SYS_seccomp if a as u32 == libc::SECCOMP_SET_MODE_FILTER => apart(|| set_seccomp(libc::SECCOMP_MODE_FILTER, c, kernel)),
            libc::SYS_execve => apart(|| super::exec::execve(a as _, b as _, c as _).into()),
            libc::SYS_execveat => apart(|| super::exec::execveat(a as _, b as _, c as _, d as _, e as _).into()),
            libc::SYS_mlockall => apart(|| super::limits::mlockall(a as _).into()),
            _ if !config::is_on() => kernel(),
            libc::SYS_socket => call!(sockets::socket, a, b, c),
            libc::SYS_accept => call!(sockets::accept, a, b, c),
            libc::SYS_accept4 => call!(sockets::accept4, a, b, c, d),
            libc::SYS_sendmsg => call!(send::sendmsg, a, b, c),
            libc::SYS_sendmmsg => call!(send::sendmmsg, a, b, c, d),
            libc::SYS_sendfile => call!(send::sendfile, a, b, c, d),
            libc::SYS_splice => call!(send::splice, a, b, c, d, e, f),
            libc::SYS_dup3 => call!(files::dup3, a, b, c),
            libc::SYS_close_range => call!(files::close_range, a, b, c),
            libc::SYS_epoll_create1 => call!(epoll::epoll_create1, a),
            libc::SYS_epoll_ctl => call!(epoll::epoll_ctl, a, b, c, d),
            libc::SYS_ppoll => counting_down(c as _, || call!(polling::ppoll, a, b, c, d)),
            libc::SYS_pselect6 => {
                // The last word points to the mask's address and size.
                let mask = (f as *const usize).as_ref().copied().unwrap_or(0);
                counting_down(e as _, || call!(polling::pselect, a, b, c, d, e, mask))
            }
            // The flags are the first word of its arguments, and the stack the sixth.
            libc::SYS_clone3 if b >= 64 && a != 0 => {
                let words = (a as *const [u64; 8]).read_unaligned();
                apart(|| clone(words[0] as i32, words[5] as usize, kernel))
            }
            libc::SYS_clone => apart(|| clone(a as i32, b, kernel)),
            libc::SYS_unshare => apart(|| super::namespaces::unshare(a as _).into()),
            libc::SYS_setns => apart(|| super::namespaces::setns(a as _, b as _).into()),
            // An inherited proxy socket has no tag.
            libc::SYS_getsockname => call!(addresses::getsockname, a, b, c),
            libc::SYS_getpeername => call!(addresses::getpeername, a, b, c),
            libc::SYS_getsockopt => call!(options::getsockopt, a, b, c, d, e),
            libc::SYS_exit_group => after(|| { crate::lifecycle::exit::before_exit(); crate::share::relay::reaper::before_exit() }, kernel),
            libc::SYS_wait4 => super::children::wait4_by(a as _, c as _, |pid, options| real::syscall(number, pid as _, b, options as _, d, e, f) as _).into(),
            libc::SYS_waitid => super::children::waitid_by((a as _, b as _), c as _, d as _, |kind, id, options| real::syscall(number, kind as _, id as _, c, options as _, e, f) as _).into(),
            libc::SYS_prctl if a as i32 == libc::PR_SET_CHILD_SUBREAPER => apart(|| super::credentials::set_subreaper(kernel)),
            libc::SYS_setrlimit => super::limits::set_limit(0, a as _, b as _, kernel),
            libc::SYS_prlimit64 => super::limits::set_limit(a as _, b as _, c as _, kernel),
            libc::SYS_setuid | libc::SYS_setreuid | libc::SYS_setresuid => apart(|| crate::lifecycle::confinement::changing_user(kernel)),
            libc::SYS_setgid | libc::SYS_setregid | libc::SYS_setresgid | libc::SYS_setgroups => apart(|| changing_credentials(kernel)),
            libc::SYS_rt_sigaction => apart(|| signals::rt_sigaction(a as _, c as _, kernel)),
            libc::SYS_pidfd_getfd => apart(|| files::take(b as _, || kernel() as _).into()),
            libc::SYS_io_uring_setup => apart(|| queues::note_setup(opening(Makes::Fd), b as _)),
            libc::SYS_io_uring_enter => apart(|| queues::enter(a as _, (b as _, d as _), |count, flags| real::syscall(number, a, count as _, c, flags as _, e, f))),
            libc::SYS_io_uring_register => after(|| queues::before_register(b as _, c, d as _), kernel),
            libc::SYS_io_submit => after(|| queues::before_aio_submit(c as _, b as _), kernel),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_fork => apart(|| processes::around_fork(kernel)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => call!(files::dup2, a, b),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_create => call!(epoll::epoll_create, a),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => call!(polling::poll, a, b, c),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => call!(polling::select, a, b, c, d, e),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_getdents => listing::read_entries((a as _, b as _), Layout::Dirent, || kernel() as _) as _,
            libc::SYS_getdents64 => listing::read_entries((a as _, b as _), Layout::Dirent64, || kernel() as _) as _,
            // These may receive descriptors on a socket that has no tag.
            libc::SYS_recvmsg => call!(receive::recvmsg, a, b, c),
            libc::SYS_recvmmsg => call!(receive::recvmmsg, a, b, c, d, e),
            libc::SYS_dup => call!(files::dup, a),
            libc::SYS_fcntl if files::is_copy(b as _) => call!(files::fcntl, a, b, c),
            _ => match opening::of_system_call(number) {
                Some(makes) => opening(makes),
                None if tags::get(a as i32) == 0 => kernel(),
                None => on_descriptor(number, [a, b, c, d, e, f]).unwrap_or_else(kernel),
            },
        }
    }
}
