//! The system calls that the library makes and a program may not, in forms that do nothing.
//!
//! Under a seccomp filter they are tried first: see [`crate::runtime::sandbox::inherited_filter`] for filters that
//! kill, and [`crate::runtime::sandbox`] for those that deny. A new call needs a row here.

use libc::*;
use rustix::io::{Errno, Result};

use crate::sys::syscall::syscall;

/// Calls that are of use only together, and so are probed together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallGroup(pub(super) usize);

/// This group is first, since a helper that a later group kills must be reaped.
pub(super) const REAP_HELPER: CallGroup = CallGroup(0);
/// All that the library cannot do without.
pub const UPGRADE: CallGroup = CallGroup(1);
pub const LOGGING: CallGroup = CallGroup(2);
pub const SYSTEM_V: CallGroup = CallGroup(3);
pub const ROBUST_LIST: CallGroup = CallGroup(4);
pub const MEMORY_LOCKS: CallGroup = CallGroup(5);
pub(super) const GROUPS: usize = 6;

#[derive(Clone, Copy)]
pub struct Call {
    /// The group that the library does without if this call kills.
    pub group: CallGroup,
    number: c_long,
    /// The first three arguments. The others are zero.
    arguments: [c_int; 3],
    /// For a call whose denial would go unseen, or be seen too late: its name, and its usual error.
    pub vital: Option<(&'static str, Option<Errno>)>,
}

/// A call that is made in the helper process alone, where it may change that process but can open no fd.
const fn call(group: CallGroup, number: c_long, arguments: [c_int; 3]) -> Call {
    Call {
        group,
        number,
        arguments,
        vital: None,
    }
}

/// A call that fails on a first argument of -1, or takes none.
const fn bare(group: CallGroup, number: c_long) -> Call {
    call(group, number, [-1, 0, 0])
}

/// A call that is also made in the program, to see whether it is denied.
const fn vital(
    name: &'static str,
    number: c_long,
    arguments: [c_int; 3],
    error: Option<Errno>,
) -> Call {
    Call {
        vital: Some((name, error)),
        ..call(UPGRADE, number, arguments)
    }
}

const fn on_no_file(name: &'static str, number: c_long, [second, third]: [c_int; 2]) -> Call {
    vital(name, number, [-1, second, third], Some(Errno::BADF))
}

/// Where filters often look at a call's arguments, those are real.
#[rustfmt::skip]
pub const CALLS: &[Call] = &[
    vital("ppoll", SYS_ppoll, [-1, 1, 0], Some(Errno::FAULT)),
    on_no_file("sendto", SYS_sendto, [0; 2]),
    on_no_file("sendmsg", SYS_sendmsg, [0; 2]),
    on_no_file("recvfrom", SYS_recvfrom, [0; 2]),
    on_no_file("recvmsg", SYS_recvmsg, [0; 2]),
    on_no_file("ioctl", SYS_ioctl, [FIONREAD as c_int, 0]),
    on_no_file("fcntl", SYS_fcntl, [F_GETFL, 0]),
    on_no_file("getsockopt", SYS_getsockopt, [IPPROTO_TCP, TCP_INFO]),
    on_no_file("setsockopt", SYS_setsockopt, [SOL_SOCKET, SO_LINGER]),
    on_no_file("connect", SYS_connect, [0; 2]),
    on_no_file("shutdown", SYS_shutdown, [0; 2]),
    on_no_file("getsockname", SYS_getsockname, [0; 2]),
    on_no_file("getpeername", SYS_getpeername, [0; 2]),
    on_no_file("fstat", SYS_fstat, [0; 2]),
    on_no_file("epoll_pwait", SYS_epoll_pwait, [0, 1]),
    vital("sched_yield", SYS_sched_yield, [0; 3], None),
    vital("getpid", SYS_getpid, [0; 3], None),
    // A proxy socket needs these.
    vital("socket", SYS_socket, [AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, -1], Some(Errno::INVAL)),
    vital("socketpair", SYS_socketpair, [AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0], Some(Errno::FAULT)),
    on_no_file("bind", SYS_bind, [0; 2]),
    on_no_file("listen", SYS_listen, [0; 2]),
    on_no_file("accept4", SYS_accept4, [0; 2]),
    on_no_file("dup3", SYS_dup3, [-2, 0]),
    vital("memfd_create", SYS_memfd_create, [0, MFD_CLOEXEC as c_int, 0], Some(Errno::FAULT)),
    vital("madvise", SYS_madvise, [0, 0, MADV_DONTFORK], None),
    vital("getrandom", SYS_getrandom, [0; 3], None),

    #[cfg(target_arch = "x86_64")]
    bare(UPGRADE, SYS_open),
    bare(UPGRADE, SYS_chdir),
    bare(UPGRADE, SYS_clock_gettime),
    bare(UPGRADE, SYS_clone3),
    bare(UPGRADE, SYS_close_range),
    call(UPGRADE, SYS_epoll_create1, [EPOLL_CLOEXEC, 0, 0]),
    bare(UPGRADE, SYS_epoll_ctl),
    call(UPGRADE, SYS_eventfd2, [0, EFD_CLOEXEC, 0]),
    call(UPGRADE, SYS_fcntl, [-1, F_ADD_SEALS, 0]),
    call(UPGRADE, SYS_fcntl, [-1, F_DUPFD_CLOEXEC, 0]),
    call(UPGRADE, SYS_fcntl, [-1, F_GET_SEALS, 0]),
    call(UPGRADE, SYS_fcntl, [-1, F_GETLK, 0]),
    call(UPGRADE, SYS_fcntl, [-1, F_OFD_SETLK, 0]),
    call(UPGRADE, SYS_fcntl, [-1, F_SETLK, 0]),
    bare(UPGRADE, SYS_fstatfs),
    bare(UPGRADE, SYS_ftruncate),
    bare(UPGRADE, SYS_futex),
    bare(UPGRADE, SYS_getdents64),
    bare(UPGRADE, SYS_geteuid),
    bare(UPGRADE, SYS_getppid),
    bare(UPGRADE, SYS_gettid),
    call(UPGRADE, SYS_ioctl, [-1, TIOCOUTQ as c_int, 0]),
    call(UPGRADE, SYS_madvise, [0, 0, MADV_DONTNEED]),
    call(UPGRADE, SYS_madvise, [0, 0, MADV_POPULATE_WRITE]),
    call(UPGRADE, SYS_madvise, [0, 0, MADV_REMOVE]),
    call(UPGRADE, SYS_madvise, [0, 0, MADV_WIPEONFORK]),
    bare(UPGRADE, SYS_mremap),
    bare(UPGRADE, SYS_nanosleep),
    bare(UPGRADE, SYS_newfstatat),
    call(UPGRADE, SYS_prctl, [PR_GET_CHILD_SUBREAPER, 0, 0]),
    call(UPGRADE, SYS_prctl, [PR_SET_NAME, 0, 0]),
    bare(UPGRADE, SYS_pread64),
    bare(UPGRADE, SYS_preadv2),
    bare(UPGRADE, SYS_pselect6),
    bare(UPGRADE, SYS_pwritev2),
    bare(UPGRADE, SYS_readlinkat),
    bare(UPGRADE, SYS_rt_sigaction),
    bare(UPGRADE, SYS_rt_sigprocmask),
    bare(UPGRADE, SYS_rt_tgsigqueueinfo),
    bare(UPGRADE, SYS_setsid),
    call(UPGRADE, SYS_socket, [AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG]),
    call(UPGRADE, SYS_socket, [AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0]),
    call(UPGRADE, SYS_socket, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0]),
    call(UPGRADE, SYS_socketpair, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0]),
    bare(UPGRADE, SYS_tgkill),
    bare(UPGRADE, SYS_wait4),
    bare(UPGRADE, SYS_waitid),
    bare(UPGRADE, SYS_write),
    bare(UPGRADE, SYS_writev),
    // These look at a new program's file, or serve `sendfile` and `splice`.
    #[cfg(target_arch = "x86_64")]
    bare(UPGRADE, SYS_access),
    bare(UPGRADE, SYS_faccessat),
    bare(UPGRADE, SYS_faccessat2),
    bare(UPGRADE, SYS_fadvise64),
    bare(UPGRADE, SYS_fgetxattr),
    bare(UPGRADE, SYS_getegid),
    bare(UPGRADE, SYS_getgid),
    bare(UPGRADE, SYS_getuid),
    bare(UPGRADE, SYS_getxattr),
    bare(UPGRADE, SYS_lseek),

    bare(REAP_HELPER, SYS_wait4),

    #[cfg(target_arch = "x86_64")]
    bare(LOGGING, SYS_open),
    bare(LOGGING, SYS_getpid),
    bare(LOGGING, SYS_getsockopt),
    bare(LOGGING, SYS_rt_sigpending),
    bare(LOGGING, SYS_rt_sigprocmask),
    bare(LOGGING, SYS_rt_sigtimedwait),
    bare(LOGGING, SYS_write),

    call(SYSTEM_V, SYS_shmget, [IPC_PRIVATE, 0, 0o444]),
    call(SYSTEM_V, SYS_shmat, [-1, 0, SHM_RDONLY]),
    call(SYSTEM_V, SYS_shmctl, [-1, IPC_RMID, 0]),
    call(SYSTEM_V, SYS_shmctl, [-1, IPC_STAT, 0]),

    call(ROBUST_LIST, SYS_get_robust_list, [0; 3]),

    call(MEMORY_LOCKS, SYS_mlock, [0; 3]),
    call(MEMORY_LOCKS, SYS_mlock2, [0; 3]),
    call(MEMORY_LOCKS, SYS_munlock, [0; 3]),
    call(MEMORY_LOCKS, SYS_munlockall, [0; 3]),
];

impl Call {
    pub fn make(&self) -> Result<usize> {
        let [first, second, third] = self.arguments;
        // SAFETY: no row has a valid pointer or an open fd.
        unsafe { syscall!(self.number, first, second, third) }
    }
}
