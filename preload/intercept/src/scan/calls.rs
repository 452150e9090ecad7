//! The table of which system calls are *harmless* when made without libc: they cannot touch a socket
//! or an epoll set, and change no seccomp filter, signal handler, user, namespace or process. Every
//! other call *matters*. A [`Site`], which the scanner reports, is one inline system call instruction.

use std::fmt;

use ArgumentTest::{FeatureOption, Null, PlainOption, TerminalRequest};
use Rule::{Harmless, HarmlessIf, Matters};
use syscalls::aarch64::Sysno as Arm;
use syscalls::x86_64::Sysno as X86;

use super::machine::Machine;

#[derive(Clone, Copy)]
pub(super) enum Rule {
    Harmless,
    /// Harmless if the argument at this position is a constant that passes the test.
    HarmlessIf(u8, ArgumentTest),
    Matters,
}

#[derive(Clone, Copy)]
pub(super) enum ArgumentTest {
    /// There is no new value, so the call only asks.
    Null,
    TerminalRequest,
    PlainOption,
    FeatureOption,
}

impl ArgumentTest {
    /// Whether `argument` makes the call harmless. The values are the same on both machines.
    pub fn passes(self, argument: u32) -> bool {
        match self {
            Self::Null => argument == 0,
            // `TCGETS` to `TIOCSPGRP`, the window's size, `TIOCGSID`, `TCGETS2` to `TCSETSF2`, and
            // a pseudoterminal's number, lock and peer. `TIOCOUTQ` and `FIONREAD` work on sockets.
            Self::TerminalRequest => matches!(
                argument,
                0x5401..=0x5410 | 0x5413 | 0x5414 | 0x5429 | 0x802c_542a
                    | 0x402c_542b..=0x402c_542d | 0x8004_5430 | 0x4004_5431 | 0x5441
            ),
            Self::PlainOption => matches!(
                argument as i32,
                libc::PR_SET_PDEATHSIG
                    | libc::PR_GET_PDEATHSIG
                    | libc::PR_GET_DUMPABLE
                    | libc::PR_SET_NAME
                    | libc::PR_GET_NAME
                    | libc::PR_GET_SECCOMP
                    | libc::PR_CAPBSET_READ
                    | libc::PR_SET_TIMERSLACK
                    | libc::PR_GET_TIMERSLACK
                    | libc::PR_GET_NO_NEW_PRIVS
                    | libc::PR_SET_THP_DISABLE
                    | libc::PR_GET_THP_DISABLE
                    | libc::PR_SET_VMA
                    | PR_SVE_GET_VL
                    | PR_GET_AUXV
            ),
            // `ARCH_GET_FS`, `ARCH_GET_GS`, and asking for AMX. The hooks depend on `fs`.
            Self::FeatureOption => matches!(argument, 0x1003 | 0x1004 | 0x1021..=0x1023),
        }
    }
}

const PR_SVE_GET_VL: i32 = 51;
const PR_GET_AUXV: i32 = 0x4155_5856;

/// A call's number on one machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SyscallNumber {
    pub machine: Machine,
    pub value: u32,
}

impl SyscallNumber {
    /// Whether `value` is, or could soon be, the number of a call.
    pub fn is_plausible(value: u32) -> bool {
        value < 1024
    }

    pub fn rule(self) -> Rule {
        self.row().map_or(Matters, |row| row.rule)
    }

    fn row(self) -> Option<&'static Row> {
        let value = u16::try_from(self.value).ok().filter(|&it| it != NONE)?;
        CALLS.iter().find(|row| match self.machine {
            Machine::X86_64 => row.x86_64 == value,
            Machine::Aarch64 => row.aarch64 == value,
        })
    }
}

impl fmt::Display for SyscallNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row().and_then(|row| str::from_utf8(&row.name).ok()) {
            Some(name) => f.write_str(name.trim_ascii_end()),
            None => write!(f, "call {}", self.value),
        }
    }
}

struct Row {
    /// The name, padded with spaces. A `&str` would cost every process a relocation for each row.
    name: [u8; 22],
    x86_64: u16,
    aarch64: u16,
    rule: Rule,
}

/// Stands for the number of a call that the machine does not have.
const NONE: u16 = u16::MAX;

const fn call(name: &str, x86_64: u16, aarch64: u16, rule: Rule) -> Row {
    let mut padded = [b' '; _];
    let (start, _) = padded.split_at_mut(name.len());
    start.copy_from_slice(name.as_bytes());
    Row {
        name: padded,
        x86_64,
        aarch64,
        rule,
    }
}

/// Makes the rows for each rule: of calls that both machines have, and then of those that only one has. The
/// `syscalls` crate supplies the numbers, at compile time.
macro_rules! rows {
    ($($rule:expr => [$($both:ident)*] $(x86_64 [$($x86:ident)*])? $(aarch64 [$($arm:ident)*])?,)*) => {
        &[$(
            $(call(stringify!($both), X86::$both as u16, Arm::$both as u16, $rule),)*
            $($(call(stringify!($x86), X86::$x86 as u16, NONE, $rule),)*)?
            $($(call(stringify!($arm), NONE, Arm::$arm as u16, $rule),)*)?
        )*]
    };
}

static CALLS: &[Row] = rows! {
    // Futexes and a thread's own records.
    Harmless => [futex futex_waitv futex_wake futex_wait futex_requeue set_robust_list
        get_robust_list set_tid_address rseq membarrier restart_syscall],
    // Memory. A socket can be mapped, but only `getsockopt` puts its bytes there.
    Harmless => [brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall
        munlockall mbind get_mempolicy set_mempolicy move_pages pkey_alloc pkey_free pkey_mprotect
        map_shadow_stack mseal memfd_create process_vm_readv],
    // Time.
    Harmless => [times gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep getitimer
        setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete]
        x86_64 [time alarm],
    // Questions about the process and the system.
    Harmless => [getpid getppid gettid getpgid getsid getuid geteuid getresuid getgid getegid
        getresgid getgroups capget getrlimit getrusage getcpu getrandom sysinfo uname]
        x86_64 [getpgrp],
    // Scheduling.
    Harmless => [sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam
        sched_getscheduler sched_setscheduler sched_getattr sched_setattr sched_get_priority_max
        sched_get_priority_min getpriority setpriority ioprio_get ioprio_set],
    // Signals and children, with no change of handler. An inline exit is like being killed.
    Harmless => [rt_sigreturn rt_sigprocmask rt_sigpending rt_sigsuspend rt_sigtimedwait
        rt_sigqueueinfo rt_tgsigqueueinfo sigaltstack kill tkill tgkill wait4 waitid exit
        exit_group] x86_64 [pause],
    // Files by path. Opening a socket through `/proc` gives `ENXIO`.
    Harmless => [openat openat2 faccessat faccessat2 statx statfs readlinkat getcwd chdir umask
        mkdirat mknodat linkat symlinkat unlinkat renameat renameat2 truncate fchmodat fchmodat2
        fchownat utimensat getxattr lgetxattr setxattr lsetxattr listxattr llistxattr removexattr
        lremovexattr sync]
        x86_64 [open creat access stat lstat newfstatat readlink mkdir rmdir mknod link symlink
        unlink rename chmod chown lchown utime utimes] aarch64 [fstatat],
    // These fail on a socket, or see only its inode. `preadv2` and `pwritev2` can use a stream.
    Harmless => [lseek pread64 pwrite64 preadv pwritev getdents64 fchdir fstat fstatfs fchmod flock
        fsync fdatasync syncfs sync_file_range ftruncate fallocate fadvise64 readahead
        copy_file_range fgetxattr fsetxattr flistxattr fremovexattr timerfd_settime timerfd_gettime
        inotify_add_watch inotify_rm_watch] x86_64 [getdents],
    // These make a descriptor that is neither a socket nor an epoll set.
    Harmless => [pipe2 eventfd2 timerfd_create inotify_init1 pidfd_open perf_event_open]
        x86_64 [pipe eventfd inotify_init],
    // Harmless with some arguments only.
    HarmlessIf(1, TerminalRequest) => [ioctl],
    HarmlessIf(0, PlainOption) => [prctl],
    HarmlessIf(0, FeatureOption) => [] x86_64 [arch_prctl],
    HarmlessIf(1, Null) => [rt_sigaction],
    HarmlessIf(2, Null) => [prlimit64],
    // A call that is not listed matters. These are here only to be named.
    Matters => [read write readv writev preadv2 pwritev2 close close_range dup dup3 fcntl ppoll
        pselect6 epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 io_setup io_submit io_uring_setup
        io_uring_enter io_uring_register socket socketpair bind listen accept accept4 connect
        shutdown getsockname getpeername getsockopt setsockopt sendto sendmsg sendmmsg recvfrom
        recvmsg recvmmsg sendfile splice seccomp setuid setgid unshare setns clone clone3 execve
        execveat ptrace] x86_64 [dup2 poll select epoll_create epoll_wait fork vfork],
};

/// A system call instruction, and the worst call that it can make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub(super) address: u64,
    pub(super) call: Call,
}

/// The worst thing that a site can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    /// The site is in a wrapper that nothing uses.
    Unused,
    Harmless(SyscallNumber),
    Matters(SyscallNumber),
    Unknown,
}

impl Site {
    /// The instruction's address before relocation, as `objdump` shows it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Whether the site may touch a socket, or change the process in a way that the hooks must see.
    pub fn matters(&self) -> bool {
        matches!(self.call, Call::Matters(_) | Call::Unknown)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.call {
            Call::Unused => f.write_str("an unused call"),
            Call::Harmless(number) | Call::Matters(number) => number.fmt(f),
            Call::Unknown => f.write_str("an unknown call"),
        }?;
        write!(f, " at {:#x}", self.address)
    }
}
