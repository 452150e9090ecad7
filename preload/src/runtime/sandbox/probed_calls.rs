//! The system calls that the library makes and a program may not, in forms that do nothing.
//!
//! Under a seccomp filter they are tried first: see [`crate::runtime::sandbox::inherited_filter`] for filters that
//! kill, and [`crate::runtime::sandbox`] for those that deny. A new call needs a row here.

use libc::*;
use rustix::io::{Errno, Result};

use crate::sys::errno;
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

/// A call's number and first three arguments. The others are zero. None is a valid pointer or an open
/// fd, and those that filters often check are real.
type Call = (c_long, [c_int; 3]);

fn make((number, [first, second, third]): Call) -> Result<usize> {
    // SAFETY: no row has a valid pointer or an open fd.
    unsafe { syscall!(number, first, second, third) }
}

/// A call of the [`UPGRADE`] group whose denial would go unseen, or be seen too late. It is also made in
/// the program itself, to see whether it is denied.
pub struct VitalCall {
    pub name: &'static str,
    call: Call,
    usual_error: Option<Errno>,
}

impl VitalCall {
    pub fn is_denied(&self) -> bool {
        match errno::kept(|| make(self.call)) {
            // A shortage is temporary, and must not become a verdict.
            Ok(_) | Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => false,
            // Kernels differ in which of two bad arguments they name.
            Err(Errno::BADF | Errno::FAULT) => self.usual_error.is_none(),
            Err(errno) => Some(errno) != self.usual_error,
        }
    }
}

const fn vital(name: &'static str, call: Call, usual_error: Option<Errno>) -> VitalCall {
    VitalCall {
        name,
        call,
        usual_error,
    }
}

const fn on_no_file(name: &'static str, number: c_long, [second, third]: [c_int; 2]) -> VitalCall {
    vital(name, (number, [-1, second, third]), Some(Errno::BADF))
}

#[rustfmt::skip]
pub const VITAL_CALLS: &[VitalCall] = &[
    vital("ppoll", (SYS_ppoll, [-1, 1, 0]), Some(Errno::FAULT)),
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
    vital("sched_yield", (SYS_sched_yield, [0; 3]), None),
    vital("getpid", (SYS_getpid, [0; 3]), None),
    // A proxy socket needs these.
    vital("socket", (SYS_socket, [AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, -1]), Some(Errno::INVAL)),
    vital("socketpair", (SYS_socketpair, [AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0]), Some(Errno::FAULT)),
    on_no_file("bind", SYS_bind, [0; 2]),
    on_no_file("listen", SYS_listen, [0; 2]),
    on_no_file("accept4", SYS_accept4, [0; 2]),
    on_no_file("dup3", SYS_dup3, [-2, 0]),
    vital("memfd_create", (SYS_memfd_create, [0, MFD_CLOEXEC as c_int, 0]), Some(Errno::FAULT)),
    vital("madvise", (SYS_madvise, [0, 0, MADV_DONTFORK]), None),
    vital("getrandom", (SYS_getrandom, [0; 3]), None),
];

/// The calls that fail on a first argument of -1, or take none.
#[rustfmt::skip]
const PLAIN_CALLS: &[(CallGroup, &[c_long])] = &[
    (REAP_HELPER, &[SYS_wait4]),
    // Files and memory.
    (UPGRADE, &[SYS_chdir, SYS_close_range, SYS_fstatfs, SYS_ftruncate, SYS_getdents64]),
    (UPGRADE, &[SYS_mremap, SYS_newfstatat, SYS_readlinkat]),
    (UPGRADE, &[SYS_pread64, SYS_preadv2, SYS_pwritev2, SYS_write, SYS_writev]),
    // Time and waiting.
    (UPGRADE, &[SYS_clock_gettime, SYS_epoll_ctl, SYS_futex, SYS_nanosleep, SYS_pselect6]),
    // Processes and signals.
    (UPGRADE, &[SYS_clone3, SYS_geteuid, SYS_getppid, SYS_gettid, SYS_setsid, SYS_wait4, SYS_waitid]),
    (UPGRADE, &[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_tgsigqueueinfo, SYS_tgkill]),
    // Inspecting a new program's file, `sendfile` and `splice`.
    (UPGRADE, &[SYS_faccessat, SYS_faccessat2, SYS_fadvise64, SYS_fgetxattr, SYS_getxattr]),
    (UPGRADE, &[SYS_getegid, SYS_getgid, SYS_getuid, SYS_lseek]),
    #[cfg(target_arch = "x86_64")]
    (UPGRADE, &[SYS_access, SYS_open]),
    (LOGGING, &[SYS_getpid, SYS_getsockopt, SYS_write]),
    (LOGGING, &[SYS_rt_sigpending, SYS_rt_sigprocmask, SYS_rt_sigtimedwait]),
    #[cfg(target_arch = "x86_64")]
    (LOGGING, &[SYS_open]),
];

/// The calls that need particular arguments.
#[rustfmt::skip]
const OTHER_CALLS: &[(CallGroup, Call)] = &[
    (UPGRADE, (SYS_epoll_create1, [EPOLL_CLOEXEC, 0, 0])),
    (UPGRADE, (SYS_eventfd2, [0, EFD_CLOEXEC, 0])),
    (UPGRADE, (SYS_fcntl, [-1, F_ADD_SEALS, 0])),
    (UPGRADE, (SYS_fcntl, [-1, F_DUPFD_CLOEXEC, 0])),
    (UPGRADE, (SYS_fcntl, [-1, F_GET_SEALS, 0])),
    (UPGRADE, (SYS_fcntl, [-1, F_GETLK, 0])),
    (UPGRADE, (SYS_fcntl, [-1, F_OFD_SETLK, 0])),
    (UPGRADE, (SYS_fcntl, [-1, F_SETLK, 0])),
    (UPGRADE, (SYS_ioctl, [-1, TIOCOUTQ as c_int, 0])),
    (UPGRADE, (SYS_madvise, [0, 0, MADV_DONTNEED])),
    (UPGRADE, (SYS_madvise, [0, 0, MADV_POPULATE_WRITE])),
    (UPGRADE, (SYS_madvise, [0, 0, MADV_REMOVE])),
    (UPGRADE, (SYS_madvise, [0, 0, MADV_WIPEONFORK])),
    (UPGRADE, (SYS_prctl, [PR_GET_CHILD_SUBREAPER, 0, 0])),
    (UPGRADE, (SYS_prctl, [PR_SET_NAME, 0, 0])),
    (UPGRADE, (SYS_socket, [AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG])),
    (UPGRADE, (SYS_socket, [AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0])),
    (UPGRADE, (SYS_socket, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0])),
    (UPGRADE, (SYS_socketpair, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0])),
    (SYSTEM_V, (SYS_shmget, [IPC_PRIVATE, 0, 0o444])),
    (SYSTEM_V, (SYS_shmat, [-1, 0, SHM_RDONLY])),
    (SYSTEM_V, (SYS_shmctl, [-1, IPC_RMID, 0])),
    (SYSTEM_V, (SYS_shmctl, [-1, IPC_STAT, 0])),
    (ROBUST_LIST, (SYS_get_robust_list, [0; 3])),
    (MEMORY_LOCKS, (SYS_mlock, [0; 3])),
    (MEMORY_LOCKS, (SYS_mlock2, [0; 3])),
    (MEMORY_LOCKS, (SYS_munlock, [0; 3])),
    (MEMORY_LOCKS, (SYS_munlockall, [0; 3])),
];

impl CallGroup {
    /// Call this only in a helper process: the calls may change it, and must be unable to open an fd.
    pub(super) fn make_calls(self) {
        let vital = VITAL_CALLS.iter().map(|vital| (UPGRADE, vital.call));
        let plain = PLAIN_CALLS.iter().flat_map(|&(group, numbers)| {
            numbers
                .iter()
                .map(move |&number| (group, (number, [-1, 0, 0])))
        });
        let all = vital.chain(plain).chain(OTHER_CALLS.iter().copied());
        for (_, call) in all.filter(|&(group, _)| group == self) {
            let _ = make(call);
        }
    }
}
