//! Finds out whether a seccomp filter that we did not see installed kills for a call of ours.
//!
//! Such a filter cannot be read, so a helper process makes the calls first. That happens only when
//! they are first needed, and only under a filter. A forked child inherits the answers with the filter.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use rsocket_verbs::Descriptor;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{errno, helper, sandbox};
use crate::runtime::real;

/// A system call's number and first arguments. The others are zero.
type Call = (c_long, [c_int; 3]);

/// Calls that are of use only together, and what is known of them.
pub struct Probe {
    make_calls: fn(),
    verdict: AtomicU8,
}

const UNKNOWN: u8 = 0;
const SURVIVED: u8 = 1;
const KILLED: u8 = 2;

/// What it takes to count a socket's holders, to upgrade, and to start a relay.
pub static UPGRADE: Probe = Probe::new(make_upgrade_calls);
pub static SYSTEM_V: Probe = Probe::new(|| {
    let _ = make((SYS_shmget, [IPC_PRIVATE, 0, 0o444]));
    let _ = make((SYS_shmat, [-1, 0, SHM_RDONLY]));
    let _ = make((SYS_shmctl, [-1, IPC_RMID, 0]));
    let _ = make((SYS_shmctl, [-1, IPC_STAT, 0]));
});
pub static LOGGING: Probe = Probe::new(|| {
    #[cfg(target_arch = "x86_64")]
    let _ = make((SYS_open, [0; 3]));
    for number in [
        SYS_getsockopt,
        SYS_rt_sigpending,
        SYS_rt_sigtimedwait,
        SYS_write,
    ] {
        let _ = make((number, [-1, 0, 0]));
    }
});
pub static ROBUST_LIST: Probe = Probe::new(|| _ = make((SYS_get_robust_list, [0; 3])));

/// Each of these fails on a bad fd or a null pointer, or changes only the helper.
const BARE_CALLS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    SYS_open,
    SYS_accept4,
    SYS_bind,
    SYS_chdir,
    SYS_close_range,
    SYS_dup3,
    SYS_epoll_ctl,
    SYS_fstatfs,
    SYS_ftruncate,
    SYS_getdents64,
    SYS_geteuid,
    SYS_getppid,
    SYS_getrandom,
    SYS_gettid,
    SYS_listen,
    SYS_memfd_create,
    SYS_mremap,
    SYS_newfstatat,
    SYS_pread64,
    SYS_preadv2,
    SYS_pwritev2,
    SYS_readlinkat,
    SYS_rt_tgsigqueueinfo,
    SYS_setsid,
    SYS_write,
    SYS_writev,
];

/// Filters often look at these calls' arguments.
const CALLS: &[Call] = &[
    (SYS_fcntl, [-1, F_ADD_SEALS, 0]),
    (SYS_fcntl, [-1, F_DUPFD_CLOEXEC, 0]),
    (SYS_fcntl, [-1, F_GET_SEALS, 0]),
    (SYS_fcntl, [-1, F_GETLK, 0]),
    (SYS_fcntl, [-1, F_OFD_SETLK, 0]),
    (SYS_fcntl, [-1, F_SETLK, 0]),
    (SYS_ioctl, [-1, TIOCOUTQ as c_int, 0]),
    (SYS_prctl, [PR_SET_NAME, 0, 0]),
    (SYS_pselect6, [-1, 0, 0]),
    (SYS_socketpair, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0]),
];

const CALLS_THAT_OPEN: &[Call] = &[
    (SYS_epoll_create1, [EPOLL_CLOEXEC, 0, 0]),
    (SYS_eventfd2, [0, EFD_CLOEXEC, 0]),
    (SYS_socket, [AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0]),
    (
        SYS_socket,
        [AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG],
    ),
];

fn make((number, arguments): Call) -> Result<usize> {
    let [first, second, third] = arguments.map(|argument| argument as usize);
    // SAFETY: no call in this file is given a valid pointer, or an fd that is not its own.
    errno::from_c(unsafe { real::syscall(number, first, second, third, 0, 0, 0) })
}

fn make_upgrade_calls() {
    sandbox::make_probe_calls();
    let bare = BARE_CALLS.iter().map(|&number| (number, [-1, 0, 0]));
    bare.chain(CALLS.iter().copied())
        .for_each(|call| _ = make(call));
    for fd in CALLS_THAT_OPEN.iter().copied().flat_map(make) {
        let _ = make((SYS_close, [fd as c_int, 0, 0]));
    }
}

impl Probe {
    const fn new(make_calls: fn()) -> Self {
        Self {
            make_calls,
            verdict: AtomicU8::new(UNKNOWN),
        }
    }

    /// Whether the calls are known to be safe. The first time, it may start a helper, so the caller
    /// must not be under a deadly filter of the program's own.
    pub fn passes(&self) -> bool {
        if self.verdict.load(Relaxed) == UNKNOWN {
            errno::kept(|| self.run());
        }
        self.verdict.load(Relaxed) == SURVIVED
    }

    pub fn has_been_killed(&self) -> bool {
        self.verdict.load(Relaxed) == KILLED
    }

    /// Leaves the verdict unknown if no helper can start.
    #[cold]
    fn run(&self) {
        let from_proc = read_is_filtered();
        if !from_proc.unwrap_or_else(|| make((SYS_prctl, [PR_GET_SECCOMP, 0, 0])) != Ok(0)) {
            for probe in [&UPGRADE, &SYSTEM_V, &LOGGING, &ROBUST_LIST] {
                probe.verdict.store(SURVIVED, Relaxed);
            }
            return;
        }
        // The helper could be a new PID namespace's init, and end it.
        let may_be_init = match from_proc {
            Some(_) => {
                inode_at(c"/proc/thread-self/ns/pid")
                    != inode_at(c"/proc/thread-self/ns/pid_for_children")
            }
            None => crate::namespaces::are_children_elsewhere(),
        };
        if may_be_init {
            return;
        }
        let work = || survive(self.make_calls);
        match helper::run(&mut helper::new_stack(), CLONE_FILES, work) {
            Ok(()) => self.verdict.store(SURVIVED, Relaxed),
            Err(Errno::CHILD) => self.verdict.store(KILLED, Relaxed),
            Err(_) => {}
        }
    }
}

/// Uses `openat`, which the loader has survived. rustix's `open` is another system call.
fn open(path: &CStr) -> Result<Descriptor> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    rustix::fs::openat(CWD, path, flags, Mode::empty()).map(Descriptor::transient)
}

fn inode_at(path: &CStr) -> Result<u64> {
    Ok(rustix::fs::fstat(open(path)?)?.st_ino)
}

/// `PR_GET_SECCOMP` is faster, but a filter may kill for it.
fn read_is_filtered() -> Option<bool> {
    const FIELD: &[u8] = b"\nSeccomp:\t";
    let mut space = Box::<[u8]>::new_uninit_slice(4096);
    let status = open(c"/proc/thread-self/status").ok()?;
    let space: &mut [MaybeUninit<u8>] = &mut space;
    let (text, _) = rustix::io::read(&status, space).ok()?;
    let mut windows = text.windows(FIELD.len() + 1);
    windows.find_map(|window| Some(window.strip_prefix(FIELD)? != b"0"))
}

/// Runs in the helper. Fails with `ECHILD` if the calls kill, as [`helper::run`] does.
fn survive(make_calls: fn()) -> Result<()> {
    // A limit of one byte also stops a core that would go to a pipe.
    let limit = getrlimit(Resource::Core)
        .maximum
        .map_or(1, |hard| hard.min(1));
    let (current, maximum) = (Some(limit), Some(limit));
    let _ = setrlimit(Resource::Core, Rlimit { current, maximum });
    if dies_alone() {
        make_calls();
        return Ok(());
    }
    let child = make((SYS_clone, [CLONE_FILES, 0, 0]))?;
    if child == 0 {
        make_calls();
        let _ = make((SYS_exit_group, [0; 3]));
    }
    let mut status: c_int = -1;
    let (status_at, flags) = (&raw mut status as usize, __WCLONE as usize);
    // SAFETY: the kernel writes one number there.
    errno::from_c(unsafe { real::syscall(SYS_wait4, child, status_at, flags, 0, 0, 0) })?;
    (status == 0).then_some(()).ok_or(Errno::CHILD)
}

/// Before Linux 5.16, `SIGSYS` ends every process that shares the victim's memory.
fn dies_alone() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_str().unwrap_or_default();
    let numbers = release
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    numbers.ge([5, 16])
}
