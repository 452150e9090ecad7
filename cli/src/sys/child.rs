//! A child that gets the signals which are sent to us, and whose ending becomes ours.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{mem, ptr};

use libc::{SIG_DFL, SIGCHLD, c_int, sigset_t};
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};

/// The shell must see us stop with the program.
const STOPS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

pub struct Child {
    pid: Pid,
    pub has_started: bool,
}

fn relayed_signals() -> sigset_t {
    // SAFETY: the set is ours.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&mut set);
        STOPS
            .iter()
            .for_each(|&stop| _ = libc::sigdelset(&mut set, stop));
        set
    }
}

impl Child {
    /// `execute` runs in the child, with the signals as we found them, and returns only if it fails.
    /// We keep only standard error and `kept`: a pipe must close when the program closes it.
    pub fn start(execute: impl FnOnce() -> u8, kept: c_int) -> io::Result<Self> {
        let (mut failure, mut report) = io::pipe()?;
        // SAFETY: the process has one thread, so its child may do anything. The sets are ours.
        let pid = unsafe {
            let mut mask = mem::zeroed();
            libc::sigprocmask(libc::SIG_BLOCK, &relayed_signals(), &mut mask);
            // If it were ignored, the child's status would be lost.
            let on_child = libc::signal(SIGCHLD, SIG_DFL);
            let pid = libc::fork();
            if pid == 0 {
                // The one signal that cannot be passed on.
                let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
                libc::signal(SIGCHLD, on_child);
                libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
                let status = execute();
                let _ = report.write_all(&[status]);
                libc::_exit(status.into());
            }
            Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?
        };
        drop(report);
        let has_started = failure.read_exact(&mut [0]).is_err();
        drop(failure);
        let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
        let open: Vec<c_int> = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        for fd in open
            .into_iter()
            .filter(|&fd| fd != libc::STDERR_FILENO && fd != kept)
        {
            // SAFETY: the caller gave them to the program, and nothing here owns them.
            unsafe { libc::close(fd) };
        }
        Ok(Self { pid, has_started })
    }

    /// Passes on a signal, if one comes in time. `None` while the child lives.
    pub fn wait(&self, time: Duration) -> io::Result<Option<ExitStatus>> {
        let time = libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos().into(),
        };
        let pid = self.pid.as_raw_pid();
        // SAFETY: the set and the details are ours, and those of a user's signal have its sender.
        unsafe {
            let mut details: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigtimedwait(&relayed_signals(), &mut details, &time);
            // A terminal signals its whole group, but for a hang-up to a session's leader.
            let is_from_user = details.si_code <= 0 && details.si_pid() != pid;
            let is_hang_up = signal == libc::SIGHUP && libc::getsid(0) == libc::getpid();
            if signal > 0 && (is_from_user || is_hang_up) {
                libc::kill(pid, signal);
            }
        }
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        let Some((_, status)) = process::waitpid(Some(self.pid), options)? else {
            return Ok(None);
        };
        // An editor stops itself, and the shell gives its prompt back only when we stop too.
        if status.stopped() && has_the_terminal() {
            process::kill_process(process::getpid(), Signal::STOP)?;
        }
        Ok((!status.stopped()).then(|| ExitStatus::from_raw(status.as_raw())))
    }
}

fn has_the_terminal() -> bool {
    // SAFETY: neither call takes a pointer.
    File::open("/dev/tty")
        .is_ok_and(|tty| unsafe { libc::tcgetpgrp(tty.as_raw_fd()) == libc::getpgrp() })
}

/// Dies of the signal that ended the child, or returns its exit status.
pub fn end_like(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else {
        return status.code().unwrap_or(1) as u8;
    };
    // A core of ours would replace the program's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // SAFETY: the set is ours.
    unsafe {
        let mut only = mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::raise(signal);
    }
    128 + signal as u8
}
