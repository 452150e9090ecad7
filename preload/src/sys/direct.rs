//! libc's own versions of the functions that the library hooks, called by address so that no hook runs.
//!
//! Each address is taken from libc's symbol table at start-up, just before the hook's replaces it. The
//! functions are `C-unwind`, so that `pthread_cancel` can unwind through a hook. A hook makes a call that
//! can sleep through `runtime::real` instead, where a deferred signal ends the sleep.

use std::sync::atomic::Ordering::Relaxed;

use libc::{
    FILE, aiocb, c_char, c_int, c_long, c_uint, c_ulong, c_void, epoll_event, fd_set, gid_t, iovec,
    mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd, posix_spawn_file_actions_t, posix_spawnattr_t,
    sigevent, sighandler_t, sigset_t, size_t, sockaddr, socklen_t, ssize_t, timespec, timeval,
    uid_t,
};
use rsocket_intercept::redirect::LoadedLibrary;

/// A null-terminated list, such as `argv`.
pub type Strings = *const *const c_char;

/// A function followed by `as` is variadic, with that type.
macro_rules! functions {
    (@type $($parameter:ty),* => $result:ty) => { unsafe extern "C-unwind" fn($($parameter),*) -> $result };
    (@type $($parameter:ty),* => $result:ty as $variadic:ty) => { $variadic };
    ($(fn $name:ident($($argument:ident: $parameter:ty),*) -> $result:ty $(as $variadic:ty)?;)*) => {
        #[allow(non_upper_case_globals)]
        mod addresses {
            use std::sync::atomic::AtomicUsize;
            $(pub static $name: AtomicUsize = AtomicUsize::new(0);)*
        }

        /// Finds every function. One that this libc lacks is not redirected, so nothing calls it.
        pub fn resolve(libc: &LoadedLibrary) {
            for (name, address) in [$((stringify!($name), &addresses::$name)),*] {
                address.store(libc.function(name.as_bytes()).unwrap_or(0), Relaxed);
            }
        }

        $(
            #[inline(always)]
            #[allow(non_snake_case, dead_code)]
            pub unsafe fn $name($($argument: $parameter),*) -> $result {
                type Function = functions!(@type $($parameter),* => $result $(as $variadic)?);
                // SAFETY: libc's function of this name has this type, and the caller keeps its contract.
                unsafe { std::mem::transmute::<usize, Function>(addresses::$name.load(Relaxed))($($argument),*) }
            }
        )*
    };
}

pub fn vfork_address() -> usize {
    addresses::vfork.load(Relaxed)
}

pub fn dlmopen_address() -> usize {
    addresses::dlmopen.load(Relaxed)
}

/// Unit tests leave the library's own constructor out.
#[cfg(test)]
#[unsafe(link_section = ".init_array")]
#[used]
static RESOLVE: extern "C" fn() = {
    extern "C" fn construct() {
        // SAFETY: this is start-up.
        resolve(&unsafe { LoadedLibrary::find(rsocket_intercept::redirect::LIBC) }.unwrap());
    }
    construct
};

pub type CloneStart = unsafe extern "C" fn(*mut c_void) -> c_int;
type Clone =
    unsafe extern "C-unwind" fn(Option<CloneStart>, *mut c_void, c_int, *mut c_void, ...) -> c_int;
type Fcntl = unsafe extern "C-unwind" fn(c_int, c_int, ...) -> c_int;
type Ioctl = unsafe extern "C-unwind" fn(c_int, c_ulong, ...) -> c_int;
type Prctl = unsafe extern "C-unwind" fn(c_int, ...) -> c_int;
type Syscall = unsafe extern "C-unwind" fn(c_long, ...) -> c_long;

functions! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn listen(fd: c_int, backlog: c_int) -> c_int;
    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int;

    fn read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t;
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t;
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t;
    fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> ssize_t;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;
    fn write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t;
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> ssize_t;
    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> ssize_t;
    fn send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t;
    fn sendto(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> ssize_t;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, len: size_t) -> ssize_t;
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: size_t, flags: c_uint) -> ssize_t;

    fn close(fd: c_int) -> c_int;
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int;
    fn closefrom(first: c_int) -> ();
    fn lockf(fd: c_int, command: c_int, len: off_t) -> c_int;
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, target: c_int) -> c_int;
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int as Fcntl;
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int as Ioctl;

    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_create(size: c_int) -> c_int;
    fn epoll_create1(flags: c_int) -> c_int;
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int;
    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;

    fn sigaction(signal: c_int, action: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn __libc_sigaction(signal: c_int, action: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn pthread_cancel(thread: libc::pthread_t) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;

    fn fork() -> pid_t;
    fn daemon(keeps_folder: c_int, keeps_streams: c_int) -> c_int;
    fn forkpty(master: *mut c_int, name: *mut c_char, modes: *const c_void, size: *const c_void) -> pid_t;
    fn vfork() -> pid_t;
    fn _Fork() -> pid_t;
    fn clone(start: Option<CloneStart>, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, tls: *mut c_void, child_id: *mut pid_t) -> c_int as Clone;
    fn unshare(flags: c_int) -> c_int;
    fn setns(fd: c_int, kinds: c_int) -> c_int;
    fn _exit(status: c_int) -> ();
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int;
    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int;
    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn posix_spawn__old(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn posix_spawnp__old(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn pidfd_spawn(pidfd: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn pidfd_spawnp(pidfd: *mut c_int, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int;
    fn wordexp(words: *const c_char, result: *mut c_void, flags: c_int) -> c_int;
    fn system(command: *const c_char) -> c_int;
    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE;

    fn pthread_create(thread: *mut libc::pthread_t, attributes: *const libc::pthread_attr_t, start: *const c_void, argument: *mut c_void) -> c_int;
    fn wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut libc::rusage) -> pid_t;
    fn waitid(kind: libc::idtype_t, id: libc::id_t, info: *mut libc::siginfo_t, options: c_int) -> c_int;
    fn sigtimedwait(set: *const sigset_t, info: *mut libc::siginfo_t, timeout: *const timespec) -> c_int;
    fn setrlimit(resource: c_uint, new: *const libc::rlimit) -> c_int;
    fn prlimit(pid: pid_t, resource: c_uint, new: *const libc::rlimit, old: *mut libc::rlimit) -> c_int;

    fn setuid(user: uid_t) -> c_int;
    fn seteuid(user: uid_t) -> c_int;
    fn setreuid(real: uid_t, effective: uid_t) -> c_int;
    fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int;
    fn setgid(group: gid_t) -> c_int;
    fn setegid(group: gid_t) -> c_int;
    fn setregid(real: gid_t, effective: gid_t) -> c_int;
    fn setresgid(real: gid_t, effective: gid_t, saved: gid_t) -> c_int;
    fn setgroups(count: size_t, groups: *const gid_t) -> c_int;
    fn initgroups(user: *const c_char, group: gid_t) -> c_int;

    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE;
    fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE;
    fn setmntent(path: *const c_char, mode: *const c_char) -> *mut FILE;
    fn tmpfile() -> *mut FILE;
    fn _IO_file_attach(stream: *mut FILE, fd: c_int) -> *mut FILE;
    fn pclose(stream: *mut FILE) -> c_int;
    fn endmntent(stream: *mut FILE) -> c_int;
    fn fclose(stream: *mut FILE) -> c_int;
    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE;
    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int;
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, arguments: *mut c_void) -> c_int;
    fn aio_read(request: *mut aiocb) -> c_int;
    fn aio_write(request: *mut aiocb) -> c_int;
    fn lio_listio(mode: c_int, requests: *const *mut aiocb, count: c_int, notice: *mut sigevent) -> c_int;
    fn lio_listio__old(mode: c_int, requests: *const *mut aiocb, count: c_int, notice: *mut sigevent) -> c_int;

    fn mq_close(fd: c_int) -> c_int;
    fn closedir(folder: *mut libc::DIR) -> c_int;
    fn readdir(directory: *mut libc::DIR) -> *mut libc::dirent64;
    fn readdir_r(directory: *mut libc::DIR, entry: *mut libc::dirent64, result: *mut *mut libc::dirent64) -> c_int;
    fn getdents64(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t;
    fn getdirentries(fd: c_int, buffer: *mut c_void, len: size_t, position: *mut off_t) -> ssize_t;
    fn backtrace_symbols_fd(frames: *const *mut c_void, count: c_int, fd: c_int) -> ();
    fn clnttcp_create(address: *mut c_void, program: usize, version: usize, fd: *mut c_int, send_size: c_uint, receive_size: c_uint) -> *mut c_void;
    fn svcfd_create(fd: c_int, send_size: c_uint, receive_size: c_uint) -> *mut c_void;
    fn dlmopen(namespace: libc::Lmid_t, path: *const c_char, flags: c_int) -> *mut c_void;
    fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int;

    fn mlockall(flags: c_int) -> c_int;
    fn pause() -> c_int;
    fn sigsuspend(mask: *const sigset_t) -> c_int;
    fn sleep(seconds: c_uint) -> c_uint;
    fn usleep(microseconds: libc::useconds_t) -> c_int;
    fn nanosleep(span: *const timespec, left: *mut timespec) -> c_int;
    fn clock_nanosleep(clock: libc::clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int;

    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int as Prctl;
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long as Syscall;
}
