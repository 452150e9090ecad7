//! The command's `unsafe` system calls: changing the environment, `exec`, and a supervised child.
//!
//! The command has one thread whenever it changes the environment.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{env, mem, ptr};

use libc::{SIG_DFL, SIGCHLD, c_int};
use nix::sys::signal::Signal::{SIGTSTP, SIGTTIN, SIGTTOU};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{getpgrp, tcgetpgrp};
use procfs::process::Process;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};

pub fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::set_var(name, value) }
}

pub fn remove_variable(name: &str) {
    // SAFETY: no other thread exists to read the environment.
    unsafe { env::remove_var(name) }
}

pub fn libc_version() -> String {
    // SAFETY: glibc returns a constant string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    version.to_string_lossy().into()
}

/// Replaces this process, searching `PATH` as a shell does. Returns only on failure.
///
/// `std::process::Command` would reset `SIGPIPE` on the way.
pub fn exec(command: &[OsString]) -> io::Error {
    let c_string = |word: &OsString| CString::new(word.as_bytes());
    match command.iter().map(c_string).collect::<Result<Vec<_>, _>>() {
        Ok(words) if !words.is_empty() => {
            nix::unistd::execvp(&words[0], &words).unwrap_err().into()
        }
        _ => io::ErrorKind::InvalidInput.into(),
    }
}

/// The child of `rsocket run --summary`. Signals sent to this process are relayed to the child, and
/// this process ends as the child did, so that the caller cannot tell the two apart.
pub struct Child {
    pid: Pid,
    pub has_started: bool,
}

/// Every signal but those of job control: the shell must see this process stop with the program.
fn relayed_signals() -> SigSet {
    let mut set = SigSet::all();
    for stop in [SIGTSTP, SIGTTIN, SIGTTOU] {
        set.remove(stop);
    }
    set
}

impl Child {
    /// `execute` runs in the child, with the signals as we found them, and returns only if it
    /// fails. This process then closes every fd but standard error and `kept`, since a pipe must
    /// close when the program closes it.
    pub fn start(execute: impl FnOnce() -> u8, kept: c_int) -> io::Result<Self> {
        let (mut failure, mut report) = io::pipe()?;
        let mask = relayed_signals().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the process has one thread, so its child may do anything.
        let pid = unsafe {
            // If `SIGCHLD` were ignored, the child's status would be lost.
            let on_child = libc::signal(SIGCHLD, SIG_DFL);
            let pid = libc::fork();
            if pid == 0 {
                // `SIGKILL` cannot be relayed, so the kernel sends it when the parent dies.
                let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
                libc::signal(SIGCHLD, on_child);
                let _ = mask.thread_set_mask();
                let status = execute();
                let _ = report.write_all(&[status]);
                libc::_exit(status.into());
            }
            Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?
        };
        drop(report);
        let has_started = failure.read_exact(&mut [0]).is_err();
        drop(failure);
        let listing = Process::myself().and_then(|process| process.fd());
        let open = Vec::from_iter(listing.map_err(io::Error::other)?.flatten().map(|it| it.fd));
        for fd in open.into_iter().filter(|fd| ![2, kept].contains(fd)) {
            // SAFETY: the caller gave these fds to the program, and nothing here owns them.
            unsafe { libc::close(fd) };
        }
        Ok(Self { pid, has_started })
    }

    /// Waits up to `time` for a signal, and relays it. Returns `None` while the child lives.
    pub fn relay_signal_and_poll(&self, time: Duration) -> io::Result<Option<ExitStatus>> {
        let time = libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos().into(),
        };
        let pid = self.pid.as_raw_pid();
        // SAFETY: the set and the details are ours, and those of a user's signal have its sender.
        unsafe {
            let mut details: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigtimedwait(relayed_signals().as_ref(), &mut details, &time);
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
    File::open("/dev/tty").is_ok_and(|tty| tcgetpgrp(tty) == Ok(getpgrp()))
}

/// Dies of the signal that ended the child, or returns its exit status.
pub fn mirror_exit(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else {
        return status.code().unwrap_or(1) as u8;
    };
    // A core dump of this process would replace the program's.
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
