//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{io, mem, ptr};

use elf::ElfStream;
use elf::endian::AnyEndian;
use rustix::io::Errno;
use rustix::net::SocketAddrAny;
use rustix::process::{
    Resource, Rlimit, Signal, getpid, getppid, getrlimit, set_parent_process_death_signal,
    setrlimit,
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

pub fn prepare_to_be_a_parent() {
    // Children inherit the limit, and some hold thousands of connections. One that lacks
    // descriptors says so.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    // With an inherited, ignored `SIGCHLD` the kernel discards children's statuses and times.
    // SAFETY: the default disposition runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// User and system time of all the children reaped so far.
pub fn reaped_cpu_time() -> io::Result<Duration> {
    // SAFETY: `rusage` holds only integers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: `usage` is valid for writes.
    check(unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage) })?;
    let duration = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
    };
    Ok(duration(usage.ru_utime) + duration(usage.ru_stime))
}

/// The processor time so far of a child that has not been reaped.
pub fn cpu_time_of(pid: u32) -> io::Result<Duration> {
    let mut clock = 0;
    // SAFETY: `clock` is valid for writes.
    match unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) } {
        0 => {}
        errno => return Err(io::Error::from_raw_os_error(errno)),
    }
    // SAFETY: `timespec` holds only integers, for which zero is valid.
    let mut time: libc::timespec = unsafe { mem::zeroed() };
    // SAFETY: `time` is valid for writes.
    check(unsafe { libc::clock_gettime(clock, &mut time) })?;
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

// std asks for `SOCK_CLOEXEC`, with which librspreload silently makes a TCP socket, and calls
// `accept4`, which it does not always hook. So the endpoints' sockets are made here.

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let (socket, raw) = (new_socket(address)?, SocketAddrAny::from(address));
    // SAFETY: `raw` is valid for reads of its length.
    check(unsafe { libc::bind(socket.as_raw_fd(), raw.as_ptr().cast(), raw.addr_len()) })?;
    // SAFETY: it takes no pointer.
    check(unsafe { libc::listen(socket.as_raw_fd(), libc::SOMAXCONN) })?;
    Ok(socket.into())
}

pub fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let (no_address, no_length) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: null pointers ask for no address.
    let socket = check(unsafe { libc::accept(listener.as_raw_fd(), no_address, no_length) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { TcpStream::from_raw_fd(socket) })
}

pub fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let (socket, raw) = (new_socket(address)?, SocketAddrAny::from(address));
    // SAFETY: `raw` is valid for reads of its length.
    check(unsafe { libc::connect(socket.as_raw_fd(), raw.as_ptr().cast(), raw.addr_len()) })?;
    Ok(socket.into())
}

fn new_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = match address {
        SocketAddr::V4(_) => libc::AF_INET,
        SocketAddr::V6(_) => libc::AF_INET6,
    };
    // SAFETY: it takes no pointer.
    let socket = check(unsafe { libc::socket(family, libc::SOCK_STREAM, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(socket) })
}

/// A socket's own address and its peer's, from the kernel, whatever is preloaded. `None` for all
/// but connected IP sockets.
pub fn kernel_addresses(descriptor: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    // SAFETY: the borrow lasts for two calls that change nothing, and fail on a closed number.
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let peer = rustix::net::getpeername(borrowed).ok()??.try_into().ok()?;
    let own = rustix::net::getsockname(borrowed).ok()?.try_into().ok()?;
    Some((own, peer))
}

/// The bytes of the socket's `struct tcp_info`, as many as this kernel fills. It calls libc's own
/// `getsockopt`, so that no preloaded library can answer in the kernel's place.
pub fn tcp_info(socket: RawFd) -> io::Result<Vec<u8>> {
    type GetOption =
        unsafe extern "C" fn(c_int, c_int, c_int, *mut c_void, *mut libc::socklen_t) -> c_int;
    // SAFETY: the function has this signature, and null becomes `None`.
    static GET_OPTION: LazyLock<Option<GetOption>> =
        LazyLock::new(|| unsafe { mem::transmute::<*mut c_void, _>(libcs_own("getsockopt")) });
    let get_option = GET_OPTION.ok_or_else(|| io::Error::other("libc has no getsockopt"))?;
    let mut info = vec![0; size_of::<libc::tcp_info>()];
    let mut length = info.len() as libc::socklen_t;
    let into = info.as_mut_ptr().cast();
    // SAFETY: `info` is valid for writes of `length` bytes.
    check(unsafe { get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut length) })?;
    info.truncate(length as usize);
    Ok(info)
}

/// Null if libc has no such function. It is looked up in libc's file, because the preloaded library
/// changes the symbol table in memory.
fn libcs_own(name: &str) -> *mut c_void {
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

fn check(result: c_int) -> io::Result<c_int> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

/// One of the two pairs of `read` and `write` that a process may have.
#[derive(Clone, Copy)]
pub struct Calls {
    read: unsafe extern "C" fn(c_int, *mut c_void, usize) -> isize,
    write: unsafe extern "C" fn(c_int, *const c_void, usize) -> isize,
}

impl Calls {
    /// Those that a program gets, which a preloaded library replaces.
    pub fn usual() -> Self {
        Self {
            read: libc::read,
            write: libc::write,
        }
    }

    pub fn of_libc() -> Option<Self> {
        // SAFETY: libc is loaded for good, and its functions of these names have these types.
        unsafe {
            let [read, write] = ["read", "write"].map(libcs_own);
            Some(Self {
                read: mem::transmute::<*mut c_void, Option<_>>(read)?,
                write: mem::transmute::<*mut c_void, Option<_>>(write)?,
            })
        }
    }

    /// Returns whether there was one.
    pub fn read_byte(self, from: BorrowedFd<'_>) -> bool {
        // SAFETY: the buffer holds one byte.
        unsafe { (self.read)(from.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1) == 1 }
    }

    pub fn write_byte(self, to: BorrowedFd<'_>) -> bool {
        // SAFETY: the buffer holds one byte.
        unsafe { (self.write)(to.as_raw_fd(), [0u8].as_ptr().cast(), 1) == 1 }
    }
}
