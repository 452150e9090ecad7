//! The system calls that need `unsafe` or libc: confining children, CPU clocks, and calls that
//! must reach the kernel past any preloaded library.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{io, mem};

use elf::ElfStream;
use elf::endian::AnyEndian;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{
    Resource, Signal, getpid, getppid, getrlimit, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Pins the child to `cpu`, and has the kernel send it `stop` when the thread that spawns it ends.
pub fn confine(command: &mut Command, cpu: usize, stop: Signal) {
    let parent = getpid();
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    let in_child = move || {
        sched_setaffinity(None, &cpus)?;
        set_parent_process_death_signal(Some(stop))?;
        // A parent that died before the request sends no signal.
        if getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}

/// Raises the fd limit and resets `SIGCHLD`. Call it before the first child is started.
pub fn prepare_for_children() {
    // Children inherit the limit, and some hold thousands of connections. A child that still runs
    // out reports that itself.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    // With an inherited, ignored `SIGCHLD` the kernel discards children's statuses and times.
    // SAFETY: the default disposition runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// User and system time of all the children reaped so far.
pub fn reaped_cpu_time() -> io::Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let micros = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok(Duration::from_micros(micros as u64))
}

/// The CPU time so far of a process that has not been reaped.
pub fn cpu_time_of(pid: u32) -> io::Result<Duration> {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32))?;
    Ok(clock.now()?.into())
}

/// A socket's own address and its peer's, from the kernel, whatever is preloaded. `None` for all
/// but connected IP sockets.
pub fn kernel_addresses(fd: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    // SAFETY: the borrow lasts for two calls that change nothing, and fail on a closed fd.
    let borrowed = unsafe { BorrowedFd::borrow_raw(fd) };
    let peer = rustix::net::getpeername(borrowed).ok()??.try_into().ok()?;
    let own = rustix::net::getsockname(borrowed).ok()?.try_into().ok()?;
    Some((own, peer))
}

/// The bytes of the socket's `struct tcp_info`, as many as this kernel fills. Calls libc's own
/// `getsockopt`, so that no preloaded library can answer in the kernel's place.
pub fn tcp_info(socket: RawFd) -> io::Result<Vec<u8>> {
    type GetOption =
        unsafe extern "C" fn(c_int, c_int, c_int, *mut c_void, *mut libc::socklen_t) -> c_int;
    // SAFETY: the function has this signature, and null becomes `None`.
    static GET_OPTION: LazyLock<Option<GetOption>> =
        LazyLock::new(|| unsafe { mem::transmute::<*mut c_void, _>(libc_symbol("getsockopt")) });
    let get_option = GET_OPTION.ok_or_else(|| io::Error::other("libc has no getsockopt"))?;
    let mut info = vec![0; size_of::<libc::tcp_info>()];
    let mut length = info.len() as libc::socklen_t;
    let into = info.as_mut_ptr().cast();
    // SAFETY: `info` is valid for writes of `length` bytes.
    if unsafe { get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut length) } < 0 {
        return Err(io::Error::last_os_error());
    }
    info.truncate(length as usize);
    Ok(info)
}

/// The address of libc's own function `name`, or null. The lookup reads libc's file, because the
/// preloaded library changes the symbol table in memory.
fn libc_symbol(name: &str) -> *mut c_void {
    let find = || {
        // SAFETY: zeros are a valid record, which libc fills with the path that it was loaded from.
        let (libc, path) = unsafe {
            let mut libc: libc::Dl_info = mem::zeroed();
            let found = libc::dladdr(libc::gnu_get_libc_version().cast(), &mut libc);
            (libc, (found != 0).then(|| CStr::from_ptr(libc.dli_fname))?)
        };
        let file = File::open(OsStr::from_bytes(path.to_bytes())).ok()?;
        let mut file = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
        let (symbols, names) = file.dynamic_symbol_table().ok()??;
        let mut symbols = symbols.iter();
        let symbol = symbols.find(|each| names.get(each.st_name as usize).ok() == Some(name))?;
        Some(libc.dli_fbase.wrapping_byte_add(symbol.st_value as usize))
    };
    find().unwrap_or_default()
}

/// A `read` and a `write` function: either a preloaded library's hooks, or libc's own.
#[derive(Clone, Copy)]
pub struct IoFunctions {
    read: unsafe extern "C" fn(c_int, *mut c_void, usize) -> isize,
    write: unsafe extern "C" fn(c_int, *const c_void, usize) -> isize,
}

impl IoFunctions {
    /// The functions that a program links to, which a preloaded library replaces.
    pub const AS_LINKED: Self = Self {
        read: libc::read,
        write: libc::write,
    };

    pub fn of_libc() -> Option<Self> {
        // SAFETY: libc is never unloaded, and its functions of these names have these types.
        unsafe {
            let [read, write] = ["read", "write"].map(libc_symbol);
            Some(Self {
                read: mem::transmute::<*mut c_void, Option<_>>(read)?,
                write: mem::transmute::<*mut c_void, Option<_>>(write)?,
            })
        }
    }

    /// Returns whether a byte was read.
    pub fn read_byte(self, from: BorrowedFd<'_>) -> bool {
        // SAFETY: the buffer holds one byte.
        unsafe { (self.read)(from.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1) == 1 }
    }

    pub fn write_byte(self, to: BorrowedFd<'_>) -> bool {
        // SAFETY: the buffer holds one byte.
        unsafe { (self.write)(to.as_raw_fd(), [0u8].as_ptr().cast(), 1) == 1 }
    }
}
