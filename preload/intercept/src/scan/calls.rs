//! Which system calls are harmless: they cannot touch a socket or an epoll set, and change no
//! filter, signal handler, user, namespace or process.

use std::fmt;

use super::instruction::Machine;
use Rule::{Harmless, HarmlessIf, Matters};

#[derive(Clone, Copy)]
pub(super) enum Rule {
    Harmless,
    /// Harmless if the argument at this position is a constant that passes the test.
    HarmlessIf(u8, Test),
    Matters,
}

#[derive(Clone, Copy)]
pub(super) enum Test {
    /// There is no new value, so the call only asks.
    Null,
    TerminalRequest,
    PlainOption,
    FeatureOption,
}

impl Test {
    /// The values are the same on both machines.
    pub fn passes(self, argument: u32) -> bool {
        match self {
            Self::Null => argument == 0,
            // `TCGETS` to `TIOCSPGRP`, the window's size, `TIOCGSID`, `TCGETS2` to `TCSETSF2`, and
            // a pseudoterminal's number, lock and peer. `TIOCOUTQ` and `FIONREAD` work on sockets.
            Self::TerminalRequest => matches!(
                argument,
                0x5401..=0x5410 | 0x5413 | 0x5414 | 0x5429 | 0x802c_542a | 0x402c_542b..=0x402c_542d | 0x8004_5430 | 0x4004_5431 | 0x5441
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
pub(super) struct Number {
    machine: Machine,
    value: u32,
}

impl Number {
    pub fn new(machine: Machine, value: u32) -> Self {
        Self { machine, value }
    }

    /// Whether `value` is, or could soon be, the number of a call.
    pub fn is_plausible(value: u32) -> bool {
        value < 1024
    }

    pub fn rule(self) -> Rule {
        self.row().map_or(Matters, |row| row.rule)
    }

    fn row(self) -> Option<&'static Row> {
        let value = u16::try_from(self.value)
            .ok()
            .filter(|&value| value != NONE)?;
        CALLS.iter().find(|row| match self.machine {
            Machine::X86_64 => row.x86_64 == value,
            Machine::Aarch64 => row.aarch64 == value,
        })
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row().and_then(|row| str::from_utf8(&row.name).ok()) {
            Some(name) => f.write_str(name.trim_ascii_end()),
            None => write!(f, "call {}", self.value),
        }
    }
}

struct Row {
    /// Padded with spaces. A `&str` would cost every process a relocation for each row.
    name: [u8; 22],
    x86_64: u16,
    aarch64: u16,
    rule: Rule,
}

/// The machine has no such call.
const NONE: u16 = u16::MAX;

const fn call(name: &str, x86_64: u16, aarch64: u16, rule: Rule) -> Row {
    let mut padded = [b' '; _];
    padded
        .split_at_mut(name.len())
        .0
        .copy_from_slice(name.as_bytes());
    Row {
        name: padded,
        x86_64,
        aarch64,
        rule,
    }
}

static CALLS: &[Row] = &[
    // Futexes and a thread's own records.
    call("futex", 202, 98, Harmless),
    call("futex_waitv", 449, 449, Harmless),
    call("futex_wake", 454, 454, Harmless),
    call("futex_wait", 455, 455, Harmless),
    call("futex_requeue", 456, 456, Harmless),
    call("set_robust_list", 273, 99, Harmless),
    call("get_robust_list", 274, 100, Harmless),
    call("set_tid_address", 218, 96, Harmless),
    call("rseq", 334, 293, Harmless),
    call("membarrier", 324, 283, Harmless),
    call("restart_syscall", 219, 128, Harmless),
    // Memory. A socket can be mapped, but only `getsockopt` puts its bytes there.
    call("brk", 12, 214, Harmless),
    call("mmap", 9, 222, Harmless),
    call("munmap", 11, 215, Harmless),
    call("mremap", 25, 216, Harmless),
    call("mprotect", 10, 226, Harmless),
    call("madvise", 28, 233, Harmless),
    call("msync", 26, 227, Harmless),
    call("mincore", 27, 232, Harmless),
    call("mlock", 149, 228, Harmless),
    call("mlock2", 325, 284, Harmless),
    call("munlock", 150, 229, Harmless),
    call("mlockall", 151, 230, Harmless),
    call("munlockall", 152, 231, Harmless),
    call("mbind", 237, 235, Harmless),
    call("get_mempolicy", 239, 236, Harmless),
    call("set_mempolicy", 238, 237, Harmless),
    call("move_pages", 279, 239, Harmless),
    call("pkey_alloc", 330, 289, Harmless),
    call("pkey_free", 331, 290, Harmless),
    call("pkey_mprotect", 329, 288, Harmless),
    call("map_shadow_stack", 453, 453, Harmless),
    call("mseal", 462, 462, Harmless),
    call("memfd_create", 319, 279, Harmless),
    call("process_vm_readv", 310, 270, Harmless),
    // Time.
    call("time", 201, NONE, Harmless),
    call("times", 100, 153, Harmless),
    call("gettimeofday", 96, 169, Harmless),
    call("clock_gettime", 228, 113, Harmless),
    call("clock_getres", 229, 114, Harmless),
    call("nanosleep", 35, 101, Harmless),
    call("clock_nanosleep", 230, 115, Harmless),
    call("alarm", 37, NONE, Harmless),
    call("getitimer", 36, 102, Harmless),
    call("setitimer", 38, 103, Harmless),
    call("timer_create", 222, 107, Harmless),
    call("timer_settime", 223, 110, Harmless),
    call("timer_gettime", 224, 108, Harmless),
    call("timer_getoverrun", 225, 109, Harmless),
    call("timer_delete", 226, 111, Harmless),
    // Questions about the process and the system.
    call("getpid", 39, 172, Harmless),
    call("getppid", 110, 173, Harmless),
    call("gettid", 186, 178, Harmless),
    call("getpgid", 121, 155, Harmless),
    call("getpgrp", 111, NONE, Harmless),
    call("getsid", 124, 156, Harmless),
    call("getuid", 102, 174, Harmless),
    call("geteuid", 107, 175, Harmless),
    call("getresuid", 118, 148, Harmless),
    call("getgid", 104, 176, Harmless),
    call("getegid", 108, 177, Harmless),
    call("getresgid", 120, 150, Harmless),
    call("getgroups", 115, 158, Harmless),
    call("capget", 125, 90, Harmless),
    call("getrlimit", 97, 163, Harmless),
    call("getrusage", 98, 165, Harmless),
    call("getcpu", 309, 168, Harmless),
    call("getrandom", 318, 278, Harmless),
    call("sysinfo", 99, 179, Harmless),
    call("uname", 63, 160, Harmless),
    // Scheduling.
    call("sched_yield", 24, 124, Harmless),
    call("sched_getaffinity", 204, 123, Harmless),
    call("sched_setaffinity", 203, 122, Harmless),
    call("sched_getparam", 143, 121, Harmless),
    call("sched_setparam", 142, 118, Harmless),
    call("sched_getscheduler", 145, 120, Harmless),
    call("sched_setscheduler", 144, 119, Harmless),
    call("sched_getattr", 315, 275, Harmless),
    call("sched_setattr", 314, 274, Harmless),
    call("sched_get_priority_max", 146, 125, Harmless),
    call("sched_get_priority_min", 147, 126, Harmless),
    call("getpriority", 140, 141, Harmless),
    call("setpriority", 141, 140, Harmless),
    call("ioprio_get", 252, 31, Harmless),
    call("ioprio_set", 251, 30, Harmless),
    // Signals and children, with no change of handler. An inline exit is like being killed.
    call("rt_sigreturn", 15, 139, Harmless),
    call("rt_sigprocmask", 14, 135, Harmless),
    call("rt_sigpending", 127, 136, Harmless),
    call("rt_sigsuspend", 130, 133, Harmless),
    call("rt_sigtimedwait", 128, 137, Harmless),
    call("rt_sigqueueinfo", 129, 138, Harmless),
    call("rt_tgsigqueueinfo", 297, 240, Harmless),
    call("sigaltstack", 131, 132, Harmless),
    call("pause", 34, NONE, Harmless),
    call("kill", 62, 129, Harmless),
    call("tkill", 200, 130, Harmless),
    call("tgkill", 234, 131, Harmless),
    call("wait4", 61, 260, Harmless),
    call("waitid", 247, 95, Harmless),
    call("exit", 60, 93, Harmless),
    call("exit_group", 231, 94, Harmless),
    // Files by path. Opening a socket through `/proc` gives `ENXIO`.
    call("open", 2, NONE, Harmless),
    call("openat", 257, 56, Harmless),
    call("openat2", 437, 437, Harmless),
    call("creat", 85, NONE, Harmless),
    call("access", 21, NONE, Harmless),
    call("faccessat", 269, 48, Harmless),
    call("faccessat2", 439, 439, Harmless),
    call("stat", 4, NONE, Harmless),
    call("lstat", 6, NONE, Harmless),
    call("newfstatat", 262, 79, Harmless),
    call("statx", 332, 291, Harmless),
    call("statfs", 137, 43, Harmless),
    call("readlink", 89, NONE, Harmless),
    call("readlinkat", 267, 78, Harmless),
    call("getcwd", 79, 17, Harmless),
    call("chdir", 80, 49, Harmless),
    call("umask", 95, 166, Harmless),
    call("mkdir", 83, NONE, Harmless),
    call("mkdirat", 258, 34, Harmless),
    call("rmdir", 84, NONE, Harmless),
    call("mknod", 133, NONE, Harmless),
    call("mknodat", 259, 33, Harmless),
    call("link", 86, NONE, Harmless),
    call("linkat", 265, 37, Harmless),
    call("symlink", 88, NONE, Harmless),
    call("symlinkat", 266, 36, Harmless),
    call("unlink", 87, NONE, Harmless),
    call("unlinkat", 263, 35, Harmless),
    call("rename", 82, NONE, Harmless),
    call("renameat", 264, 38, Harmless),
    call("renameat2", 316, 276, Harmless),
    call("truncate", 76, 45, Harmless),
    call("chmod", 90, NONE, Harmless),
    call("fchmodat", 268, 53, Harmless),
    call("fchmodat2", 452, 452, Harmless),
    call("chown", 92, NONE, Harmless),
    call("lchown", 94, NONE, Harmless),
    call("fchownat", 260, 54, Harmless),
    call("utime", 132, NONE, Harmless),
    call("utimes", 235, NONE, Harmless),
    call("utimensat", 280, 88, Harmless),
    call("getxattr", 191, 8, Harmless),
    call("lgetxattr", 192, 9, Harmless),
    call("setxattr", 188, 5, Harmless),
    call("lsetxattr", 189, 6, Harmless),
    call("listxattr", 194, 11, Harmless),
    call("llistxattr", 195, 12, Harmless),
    call("removexattr", 197, 14, Harmless),
    call("lremovexattr", 198, 15, Harmless),
    call("sync", 162, 81, Harmless),
    // These fail on a socket, or see only its inode. `preadv2` and `pwritev2` can use a stream.
    call("lseek", 8, 62, Harmless),
    call("pread64", 17, 67, Harmless),
    call("pwrite64", 18, 68, Harmless),
    call("preadv", 295, 69, Harmless),
    call("pwritev", 296, 70, Harmless),
    call("getdents", 78, NONE, Harmless),
    call("getdents64", 217, 61, Harmless),
    call("fchdir", 81, 50, Harmless),
    call("fstat", 5, 80, Harmless),
    call("fstatfs", 138, 44, Harmless),
    call("fchmod", 91, 52, Harmless),
    call("flock", 73, 32, Harmless),
    call("fsync", 74, 82, Harmless),
    call("fdatasync", 75, 83, Harmless),
    call("syncfs", 306, 267, Harmless),
    call("sync_file_range", 277, 84, Harmless),
    call("ftruncate", 77, 46, Harmless),
    call("fallocate", 285, 47, Harmless),
    call("fadvise64", 221, 223, Harmless),
    call("readahead", 187, 213, Harmless),
    call("copy_file_range", 326, 285, Harmless),
    call("fgetxattr", 193, 10, Harmless),
    call("fsetxattr", 190, 7, Harmless),
    call("flistxattr", 196, 13, Harmless),
    call("fremovexattr", 199, 16, Harmless),
    call("timerfd_settime", 286, 86, Harmless),
    call("timerfd_gettime", 287, 87, Harmless),
    call("inotify_add_watch", 254, 27, Harmless),
    call("inotify_rm_watch", 255, 28, Harmless),
    // These make a descriptor that is neither a socket nor an epoll set.
    call("pipe", 22, NONE, Harmless),
    call("pipe2", 293, 59, Harmless),
    call("eventfd", 284, NONE, Harmless),
    call("eventfd2", 290, 19, Harmless),
    call("timerfd_create", 283, 85, Harmless),
    call("inotify_init", 253, NONE, Harmless),
    call("inotify_init1", 294, 26, Harmless),
    call("pidfd_open", 434, 434, Harmless),
    call("perf_event_open", 298, 241, Harmless),
    // It depends on an argument.
    call("ioctl", 16, 29, HarmlessIf(1, Test::TerminalRequest)),
    call("prctl", 157, 167, HarmlessIf(0, Test::PlainOption)),
    call("arch_prctl", 158, NONE, HarmlessIf(0, Test::FeatureOption)),
    call("rt_sigaction", 13, 134, HarmlessIf(1, Test::Null)),
    call("prlimit64", 302, 261, HarmlessIf(2, Test::Null)),
    // A call that is not listed matters. These are here only to be named.
    call("read", 0, 63, Matters),
    call("write", 1, 64, Matters),
    call("readv", 19, 65, Matters),
    call("writev", 20, 66, Matters),
    call("preadv2", 327, 286, Matters),
    call("pwritev2", 328, 287, Matters),
    call("close", 3, 57, Matters),
    call("close_range", 436, 436, Matters),
    call("dup", 32, 23, Matters),
    call("dup2", 33, NONE, Matters),
    call("dup3", 292, 24, Matters),
    call("fcntl", 72, 25, Matters),
    call("poll", 7, NONE, Matters),
    call("ppoll", 271, 73, Matters),
    call("select", 23, NONE, Matters),
    call("pselect6", 270, 72, Matters),
    call("epoll_create", 213, NONE, Matters),
    call("epoll_create1", 291, 20, Matters),
    call("epoll_ctl", 233, 21, Matters),
    call("epoll_wait", 232, NONE, Matters),
    call("epoll_pwait", 281, 22, Matters),
    call("epoll_pwait2", 441, 441, Matters),
    call("io_setup", 206, 0, Matters),
    call("io_submit", 209, 2, Matters),
    call("io_uring_setup", 425, 425, Matters),
    call("io_uring_enter", 426, 426, Matters),
    call("io_uring_register", 427, 427, Matters),
    call("socket", 41, 198, Matters),
    call("socketpair", 53, 199, Matters),
    call("bind", 49, 200, Matters),
    call("listen", 50, 201, Matters),
    call("accept", 43, 202, Matters),
    call("accept4", 288, 242, Matters),
    call("connect", 42, 203, Matters),
    call("shutdown", 48, 210, Matters),
    call("getsockname", 51, 204, Matters),
    call("getpeername", 52, 205, Matters),
    call("getsockopt", 55, 209, Matters),
    call("setsockopt", 54, 208, Matters),
    call("sendto", 44, 206, Matters),
    call("sendmsg", 46, 211, Matters),
    call("sendmmsg", 307, 269, Matters),
    call("recvfrom", 45, 207, Matters),
    call("recvmsg", 47, 212, Matters),
    call("recvmmsg", 299, 243, Matters),
    call("sendfile", 40, 71, Matters),
    call("splice", 275, 76, Matters),
    call("seccomp", 317, 277, Matters),
    call("setuid", 105, 146, Matters),
    call("setgid", 106, 144, Matters),
    call("unshare", 272, 97, Matters),
    call("setns", 308, 268, Matters),
    call("clone", 56, 220, Matters),
    call("clone3", 435, 435, Matters),
    call("fork", 57, NONE, Matters),
    call("vfork", 58, NONE, Matters),
    call("execve", 59, 221, Matters),
    call("execveat", 322, 281, Matters),
    call("ptrace", 101, 117, Matters),
];
