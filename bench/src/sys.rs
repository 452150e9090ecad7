//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{io, mem};

use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Pins the child to `cpu`, and has the kernel kill it when the thread that spawns it ends.
pub fn confine(command: &mut Command, cpu: usize) {
    let parent = getpid();
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    let in_child = move || {
        sched_setaffinity(None, &cpus)?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // A parent that died before the request sends no signal.
        if getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}

/// With an inherited, ignored `SIGCHLD` the kernel discards children's statuses and times.
pub fn keep_child_statuses() {
    // SAFETY: the default disposition runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// User and system time of all the children reaped so far.
pub fn reaped_cpu_time() -> io::Result<Duration> {
    // SAFETY: `rusage` holds only integers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: `usage` is valid for writes.
    if unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    Ok(duration(usage.ru_utime) + duration(usage.ru_stime))
}

/// The bytes of the socket's `struct tcp_info`, as many as this kernel fills.
pub fn tcp_info(socket: &TcpStream) -> io::Result<Vec<u8>> {
    let mut info = vec![0; size_of::<libc::tcp_info>()];
    let mut length = info.len() as libc::socklen_t;
    // SAFETY: `info` is valid for writes of `length` bytes.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut length,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    info.truncate(length as usize);
    Ok(info)
}
