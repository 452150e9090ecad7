//! `close`, `dup` and `fcntl`. These keep the fd table in step with the kernel's, and make the library's own
//! *private* fds look closed to the program.

use libc::{CLOSE_RANGE_UNSHARE, SYS_close_range, c_int, c_uint};
use rustix::io::Errno;

use super::{processes, record_locks};
use crate::fd::{private, tags};
use crate::lifecycle::{fd_room, fds, inherited};
use crate::registry::table;
use crate::runtime::{blocking, process, real, service};
use crate::stats::reason::Reason;
use crate::sys::errno;
use crate::sys::errno::{from_c, to_c};
use crate::{eligibility, sys};

fn not_open() -> c_int {
    to_c(|| Err(Errno::BADF)) as c_int
}

/// Runs a call that closes fds which the program takes to be free. The service thread may have just opened
/// one of them, and would go on to use or close the program's file.
fn with_service_paused<T>(kernel: impl FnOnce() -> T) -> T {
    let pause = errno::kept(service::between_steps);
    let result = kernel();
    errno::kept(|| drop(pause));
    result
}

fn duplicate(fd: c_int, lowest: c_int, kernel: impl Fn() -> c_int) -> c_int {
    if fds::is_private(fd) {
        return not_open();
    }
    to_c(|| {
        let copy = fd_room::with_room_from(lowest, || from_c(kernel()))?;
        fds::track_copy(fd, copy);
        Ok(copy as usize)
    }) as c_int
}

fn duplicate_onto(fd: c_int, target: c_int, kernel: impl Fn() -> c_int) -> c_int {
    if fds::is_private(fd) {
        return not_open();
    }
    to_c(|| {
        let is_plain = fd == target || tags::get(fd) | tags::get(target) == 0;
        if !is_plain {
            // The target stays open if the call fails.
            rustix::io::fcntl_getfd(sys::borrow(fd))?;
            fd_room::vacate(target)?;
        }
        with_service_paused(|| {
            // The service thread may have moved an fd there while we waited.
            if fds::is_private(target) && process::check_is_owner() {
                Err(Errno::BUSY)
            } else if is_plain {
                from_c(kernel())
            } else {
                fds::copy_with(fd, target, || from_c(kernel()))
            }
        })
        .inspect(|_| fd_room::note_placed(target))
    }) as c_int
}

/// Runs `pidfd_getfd`, which is a `dup` if the process is this one.
pub fn copy_from_process(fd: c_int, kernel: impl Fn() -> c_int) -> c_int {
    let copy = to_c(|| fd_room::with_room(|| from_c(kernel())).map(|fd| fd as usize)) as c_int;
    if copy >= 0 {
        errno::kept(|| crate::share::relay::addresses::note_new_fd(copy));
    }
    if copy >= 0 && tags::get(fd) != 0 {
        errno::kept(|| match sys::inode(copy) {
            inode @ Some(_) if inode == sys::inode(fd) => fds::track_copy(fd, copy),
            // All epoll sets share one inode, so the copy may be of this set.
            None if table::set(fd).is_some() => fds::leave_hooks(fd, Reason::Passed),
            _ => {}
        });
    }
    copy
}

pub fn is_copy(command: c_int) -> bool {
    matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC)
}

fn control(fd: c_int, command: c_int, argument: usize, kernel: impl Fn() -> c_int) -> c_int {
    if is_copy(command) {
        return duplicate(fd, argument as c_int, kernel);
    }
    let is_lock = || record_locks::is_lock(command) && argument != 0;
    // SAFETY: each lock command takes a pointer to a lock.
    let lock = || unsafe { record_locks::lock(fd, command, argument as _) };
    if tags::get(fd) == 0 {
        if is_lock() && record_locks::is_inherited_socket(fd) {
            return lock();
        }
        if matches!(command, libc::F_SETLK | libc::F_SETLKW) {
            eligibility::note_record_lock(fd);
        }
        return kernel();
    }
    let clears_cloexec = argument as c_int & libc::FD_CLOEXEC == 0;
    match (command, table::socket(fd)) {
        _ if fds::is_private(fd) => not_open(),
        (_, Some(_)) if is_lock() => lock(),
        (libc::F_SETFL, Some(socket)) => {
            let is_async = argument as c_int & libc::O_ASYNC != 0;
            to_c(|| socket.set_flags(is_async, || from_c(kernel()))) as c_int
        }
        (libc::F_SETFD, None) if clears_cloexec && process::is_vfork_child() => {
            // A `vfork` child may close an epoll set's sockets before its `exec`.
            errno::kept(|| fds::prepare_set_for_exec(fd, fd));
            kernel()
        }
        (libc::F_GETFD | libc::F_SETFD, _) | (_, None) => kernel(),
        (_, Some(socket)) => {
            errno::kept(|| socket.take_proxy());
            kernel()
        }
    }
}

/// Whether closing `fd` changes anything that the library records.
#[inline(always)]
fn close_concerns_us(fd: c_int) -> bool {
    tags::get(fd) != 0 || private::is_beyond_program_table(fd) || inherited::may_have_record()
}

system_calls!(
    #[hook(only_if(close_concerns_us(fd)), cancels(true))]
    fn close(fd: c_int) -> c_int {
        if tags::get(fd) == 0 {
            inherited::before_close(fd);
        }
        if fds::is_private(fd) {
            return not_open();
        }
        let close = || fds::close_with(fd, || from_c(blocking::close(fd) as c_int));
        to_c(|| close().inspect(|_| private::extend_program_table(fd))) as c_int
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        let kernel = |first: c_uint, last: c_uint| {
            let (first, last, flags) = (first as usize, last as usize, flags as usize);
            from_c(real::syscall(SYS_close_range, first, last, flags, 0, 0, 0))
        };
        let closes = first <= last && flags as c_uint & !CLOSE_RANGE_UNSHARE == 0;
        to_c(|| {
            if flags as c_uint & CLOSE_RANGE_UNSHARE != 0 {
                processes::before_unsharing_files("close_range");
            }
            if !closes || process::is_forking() {
                return kernel(first, last);
            }
            // An empty range shows whether the call can work, before we forget any socket.
            kernel(c_uint::MAX, c_uint::MAX)?;
            with_service_paused(|| fd_room::close_range(first, last, kernel))
        }) as c_int
    }

    fn dup(fd: c_int) -> c_int {
        duplicate(fd, 0, || forward!())
    }

    fn dup2(fd: c_int, target: c_int) -> c_int {
        duplicate_onto(fd, target, || forward!())
    }

    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int {
        match flags & !libc::O_CLOEXEC {
            0 => duplicate_onto(fd, target, || forward!()),
            _ => forward!(),
        }
    }

    /// A variadic argument arrives in the register that a fixed one would.
    #[hook(only_if(tags::get(fd) != 0 || is_copy(command) || record_locks::is_lock(command)),
        cancels(matches!(command, libc::F_SETLKW | libc::F_OFD_SETLKW)))]
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        control(fd, command, argument, || forward!())
    }

    fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int {
        copy_from_process(fd, || forward!())
    }
);

hooks!(
    fn closefrom(first: c_int) {
        errno::kept(|| {
            let first = first.max(0) as c_uint;
            if close_range(first, c_uint::MAX, 0) != 0 {
                // libc then closes each fd that it finds in `/proc`, so the private ones must be gone first.
                crate::runtime::stack::run(|| {
                    let _ = fd_room::close_range(first, c_uint::MAX, |_, _| Ok(0));
                    fd_room::release_all();
                });
                real::closefrom(first as c_int);
            }
        });
    }
);
