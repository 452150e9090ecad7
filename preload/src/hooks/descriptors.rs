//! `close`, `dup` and `fcntl`. To the program, our own descriptors are not open.

use libc::{c_int, c_uint};
use rustix::io::Errno;

use super::{processes, records};
use crate::epoll::sets;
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

/// For a call that closes numbers which the program takes to be free. The service thread may have
/// just been given one, and would go on to use or close the program's file.
fn unopposed<T>(kernel: impl FnOnce() -> T) -> T {
    let pause = errno::kept(service::between_steps);
    let result = kernel();
    errno::kept(|| drop(pause));
    result
}

pub fn close_with(fd: c_int, kernel: impl Fn() -> c_int) -> c_int {
    if fds::is_private(fd) {
        return not_open();
    }
    to_c(|| fds::close_with(fd, || from_c(kernel())).inspect(|_| private::extend_program_table(fd)))
        as c_int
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
        unopposed(|| {
            // The service thread may have moved a descriptor there while we waited.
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
pub fn take(fd: c_int, kernel: impl Fn() -> c_int) -> c_int {
    let copy = to_c(|| fd_room::with_room(|| from_c(kernel())).map(|fd| fd as usize)) as c_int;
    if copy >= 0 {
        errno::kept(|| crate::share::relay::addresses::note_new_fd(copy));
    }
    if copy >= 0 && tags::get(fd) != 0 {
        errno::kept(|| match sys::inode(copy) {
            inode @ Some(_) if inode == sys::inode(fd) => fds::track_copy(fd, copy),
            // Epoll sets all have one inode, so the copy may be this one.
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
    if tags::get(fd) == 0 {
        if records::is_lock(command) && argument != 0 && records::is_inherited_socket(fd) {
            // SAFETY: each of these commands takes a pointer to a lock.
            return unsafe { records::lock(fd, command, argument as _) };
        }
        if matches!(command, libc::F_SETLK | libc::F_SETLKW) {
            eligibility::note_record_lock(fd);
        }
        return kernel();
    }
    match (command, table::socket(fd)) {
        _ if fds::is_private(fd) => not_open(),

        (_, Some(_)) if records::is_lock(command) && argument != 0 => {
            // SAFETY: each of these commands takes a pointer to a lock.
            unsafe { records::lock(fd, command, argument as _) }
        }
        (libc::F_SETFL, Some(socket)) => {
            let is_async = argument as c_int & libc::O_ASYNC != 0;
            to_c(|| socket.set_flags(is_async, || from_c(kernel()))) as c_int
        }
        (libc::F_SETFD, None)
            if argument as c_int & libc::FD_CLOEXEC == 0 && process::is_vfork_child() =>
        {
            // A `vfork` child may close the set's sockets before its `exec`.
            errno::kept(|| {
                table::set_in_table(fd).inspect(|set| sets::prepare_for_exec(&set.kernel, fd))
            });
            kernel()
        }
        (libc::F_GETFD | libc::F_SETFD, _) | (_, None) => kernel(),
        (_, Some(socket)) => {
            errno::kept(|| socket.take_proxy());
            kernel()
        }
    }
}

/// Whether a `close` of a number with no tag has anything to tell us.
#[inline(always)]
fn is_noted(fd: c_int) -> bool {
    private::is_beyond_program_table(fd) || inherited::may_have_record()
}

system_calls! {
    fn close(fd: c_int) -> c_int where (tags::get(fd) != 0 || is_noted(fd)) cancels (true) {
        if tags::get(fd) == 0 {
            inherited::before_close(fd);
        }
        close_with(fd, || blocking::close(fd) as c_int)
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        let kernel = |first: c_uint, last: c_uint| {
            from_c(real::syscall(libc::SYS_close_range, first as usize, last as usize, flags as usize, 0, 0, 0))
        };
        let closes = first <= last && flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 && !process::is_forking();
        to_c(|| {
            if flags as c_uint & libc::CLOSE_RANGE_UNSHARE != 0 {
                processes::before_unsharing_files("close_range");
            }
            if !closes {
                return kernel(first, last);
            }
            // An empty range shows whether the call can work, before we forget any socket.
            kernel(c_uint::MAX, c_uint::MAX)?;
            unopposed(|| fd_room::close_range(first, last, kernel))
        }) as c_int
    }

    fn dup(fd: c_int) -> c_int {
        duplicate(fd, 0, || real::dup(fd))
    }

    fn dup2(fd: c_int, target: c_int) -> c_int {
        duplicate_onto(fd, target, || real::dup2(fd, target))
    }

    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int {
        let kernel = || real::dup3(fd, target, flags);
        if flags & !libc::O_CLOEXEC == 0 { duplicate_onto(fd, target, kernel) } else { kernel() }
    }

    /// A variadic argument arrives in the register that a fixed one would.
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int
        where (tags::get(fd) != 0 || is_copy(command) || records::is_lock(command))
        cancels (matches!(command, libc::F_SETLKW | libc::F_OFD_SETLKW))
    {
        control(fd, command, argument, || real::fcntl(fd, command, argument))
    }

    fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int {
        take(fd, || real::pidfd_getfd(process, fd, flags))
    }
}

hooks! {
    fn closefrom(first: c_int) {
        errno::kept(|| {
            let first = first.max(0) as c_uint;
            if close_range(first, c_uint::MAX, 0) != 0 {
                // libc falls back on closing each one that it finds, and ours must not be among them.
                crate::runtime::stack::run(|| {
                    let _ = fd_room::close_range(first, c_uint::MAX, |_, _| Ok(0));
                    fd_room::release_all();
                });
                real::closefrom(first as c_int);
            }
        });
    }
}
