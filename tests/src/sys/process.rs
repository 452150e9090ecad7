//! Processes and threads: starting, ending, measuring and confining them.

use super::{Fd, Result, count, status};
use libc::{c_int, pid_t};
use std::ffi::CString;
use std::io;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::Duration;

/// A child of `fork` that has not been waited for.
#[must_use]
pub struct Forked(pid_t);

/// Runs `body` in a child, which then calls `_exit`. The caller must have no other threads.
pub fn fork(body: impl FnOnce()) -> Forked {
    fork_to_outlive(|| {
        die_with_parent().expect("prctl");
        body();
    })
}

/// As [`fork`], for a child that goes on when its parent has ended.
pub fn fork_to_outlive(body: impl FnOnce()) -> Forked {
    // SAFETY: with one thread, the child inherits no lock that another holds.
    let pid = unsafe { libc::fork() };
    status(pid).expect("fork");
    if pid == 0 {
        exit_at_once(catch_unwind(AssertUnwindSafe(body)).is_err().into());
    }
    Forked(pid)
}

impl Forked {
    pub fn id(&self) -> u32 {
        self.0 as u32
    }

    /// Returns once the child has stopped.
    pub fn stop(&self) {
        super::signal::send_to_process(self.id(), libc::SIGSTOP);
        let mut raw = 0;
        // SAFETY: the status is a local.
        status(unsafe { libc::waitpid(self.0, &mut raw, libc::WUNTRACED) }).expect("waitpid");
        assert!(libc::WIFSTOPPED(raw), "the child ended instead");
    }

    #[track_caller]
    pub fn join(self) {
        let ended = self.wait();
        assert!(ended.success(), "the child ended with {ended}");
    }

    pub fn kill(&self) {
        // SAFETY: takes no pointers.
        status(unsafe { libc::kill(self.0, libc::SIGKILL) }).expect("kill");
    }

    pub fn wait(self) -> ExitStatus {
        let mut raw = 0;
        // SAFETY: the status is a local.
        status(unsafe { libc::waitpid(self.0, &mut raw, 0) }).expect("waitpid");
        ExitStatus::from_raw(raw)
    }
}

/// `_exit`: no destructor and no exit handler runs.
pub fn exit_at_once(code: c_int) -> ! {
    // SAFETY: takes no pointers.
    unsafe { libc::_exit(code) }
}

pub fn system(command: &str) -> ExitStatus {
    let command = CString::new(command).expect("a command without NUL");
    // SAFETY: the command is a C string.
    ExitStatus::from_raw(unsafe { libc::system(command.as_ptr()) })
}

/// Expands `words` for the sake of the commands in them, and returns zero or a `WRDE_` error.
pub fn wordexp(words: &str) -> c_int {
    unsafe extern "C" {
        fn wordexp(words: *const libc::c_char, result: *mut [usize; 3], flags: c_int) -> c_int;
    }
    let words = CString::new(words).expect("words without NUL");
    // SAFETY: the words are a C string, and a `wordexp_t` is three words.
    unsafe { wordexp(words.as_ptr(), &mut [0; 3], 0) }
}

/// Makes the command lead a process group, and die with the thread that starts it.
pub fn isolate(command: &mut Command) -> &mut Command {
    // SAFETY: the function makes one system call, which is safe between `fork` and `exec`.
    unsafe { command.process_group(0).pre_exec(die_with_parent) }
}

fn die_with_parent() -> io::Result<()> {
    // SAFETY: takes no pointers.
    match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// How the child ended, if it has. It stays unreaped, so its number cannot pass to a stranger yet.
pub fn exit_status(child: u32) -> Option<ExitStatus> {
    peek_at_exit(child, libc::WNOHANG).expect("waitid")
}

/// Waits for [`exit_status`]. There is none if another thread reaps the child first.
pub fn await_exit(child: u32) -> Option<ExitStatus> {
    peek_at_exit(child, 0).ok().flatten()
}

fn peek_at_exit(child: u32, options: c_int) -> Result<Option<ExitStatus>> {
    let options = options | libc::WEXITED | libc::WNOWAIT;
    // SAFETY: zero is a valid `siginfo_t`, and `waitid` leaves or sets the fields that are read.
    let (pid, cause, code) = unsafe {
        let mut info: libc::siginfo_t = zeroed();
        status(libc::waitid(libc::P_PID, child, &mut info, options))?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    let raw = if cause == libc::CLD_EXITED {
        code << 8
    } else {
        code
    };
    Ok((pid != 0).then(|| ExitStatus::from_raw(raw)))
}

pub fn kill_group(leader: u32) {
    signal_group(leader, libc::SIGKILL);
}

pub fn signal_group(leader: u32, signal: c_int) {
    // SAFETY: takes no pointers. The only failure is that nobody is left.
    unsafe { libc::killpg(leader as pid_t, signal) };
}

pub fn thread_id() -> pid_t {
    // SAFETY: takes no arguments.
    unsafe { libc::gettid() }
}

/// What all threads of this process have used so far.
pub struct Usage {
    pub processor_time: Duration,
    pub times_slept: i64,
}

pub fn usage() -> Usage {
    // SAFETY: zero is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { zeroed() };
    // SAFETY: the result is a local.
    status(unsafe { libc::getrusage(libc::RUSAGE_SELF, &mut usage) }).expect("getrusage");
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Usage {
        processor_time: duration(usage.ru_utime) + duration(usage.ru_stime),
        times_slept: usage.ru_nvcsw,
    }
}

/// One more than the highest descriptor number allowed.
pub fn descriptor_limit() -> c_int {
    // SAFETY: takes no arguments.
    unsafe { libc::getdtablesize() }
}

/// Confines this thread, and all that it starts, to the core that it is on.
pub fn pin_to_one_core() {
    // SAFETY: zero is the empty set, and the size passed is the set's.
    let pinned = unsafe {
        let mut cores: libc::cpu_set_t = zeroed();
        libc::CPU_SET(
            count(libc::sched_getcpu()).expect("sched_getcpu"),
            &mut cores,
        );
        libc::sched_setaffinity(0, size_of_val(&cores), &cores)
    };
    status(pinned).expect("sched_setaffinity");
}

/// Moves this thread, and all that it starts, to a new network that has only a loopback device.
pub fn enter_private_network() -> Result<()> {
    // SAFETY: takes no pointers.
    status(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
    let control = Fd::socket_for(([127, 0, 0, 1], 0).into(), libc::SOCK_DGRAM);
    // SAFETY: zero is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: the request reads one `ifreq`.
    status(unsafe { libc::ioctl(control.0, libc::SIOCSIFFLAGS, &request) }).expect("loopback up");
    Ok(())
}
