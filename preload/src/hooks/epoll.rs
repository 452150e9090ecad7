//! The `epoll` family.

use std::{ptr, slice};

use libc::{c_int, epoll_event, sigset_t, timespec};

use crate::epoll;
use crate::fd::tags;
use crate::lifecycle::{fd_room, fds};
use crate::registry::table;
use crate::runtime::clock::{Deadline, MILLISECOND, Nanos};
use crate::runtime::signals::call::WaitMask;
use crate::runtime::{clock, real};
use crate::stats::reason::Reason;
use crate::sys::errno;
use crate::sys::errno::{from_c, to_c};

/// Linux refuses a longer array.
const MOST_EVENTS: c_int = c_int::MAX / size_of::<epoll_event>() as c_int;

fn create(kernel: impl Fn() -> c_int) -> c_int {
    to_c(|| {
        let fd = fd_room::with_room(|| from_c(kernel()))?;
        fds::track_set(fd);
        Ok(fd as usize)
    }) as c_int
}

/// Rounds up, so that a wait never ends early.
fn to_millis(timeout: Option<Nanos>) -> c_int {
    timeout.map_or(-1, |timeout| {
        timeout.div_ceil(MILLISECOND).min(c_int::MAX as Nanos) as c_int
    })
}

/// `kernel` is the program's call, with another number, array and time-out. `None` if the call is not ours.
#[inline]
unsafe fn wait(
    fd: c_int,
    (events, room): (*mut epoll_event, c_int),
    deadline: Deadline,
    kernel: impl Fn(c_int, *mut epoll_event, c_int, Option<Nanos>) -> c_int,
) -> Option<c_int> {
    let set = table::set(fd).filter(|_| !events.is_null() && (1..=MOST_EVENTS).contains(&room))?;
    // SAFETY: the program gave this array to be filled.
    let events = unsafe { slice::from_raw_parts_mut(events, room as usize) };
    let kernel = |fd, events, room, timeout| from_c(kernel(fd, events, room as c_int, timeout));
    Some(to_c(|| epoll::wait(&set, fd, events, deadline, &kernel)) as c_int)
}

system_calls! {
    fn epoll_create(size: c_int) -> c_int {
        create(|| real::epoll_create(size))
    }

    fn epoll_create1(flags: c_int) -> c_int {
        create(|| real::epoll_create1(flags))
    }

    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
        let kernel = |operation| real::epoll_ctl(set, operation, fd, event);
        let Some(socket) = table::socket(fd) else {
            if operation == libc::EPOLL_CTL_ADD && fd != set {
                errno::kept(|| table::set(fd).inspect(|inner| epoll::sets::nest(&inner.kernel)).map(drop));
            }
            return kernel(operation);
        };
        let event = if operation == libc::EPOLL_CTL_DEL || event.is_null() { None } else { Some(event.read_unaligned()) };
        to_c(|| match table::set(set) {
            Some(set) => epoll::control(&set.kernel, &socket, (operation, fd), event, &|operation| from_c(kernel(operation))),
            // The set was made where we could not see, and so its waits may be too.
            None => from_c(kernel(operation)).inspect(|_| socket.lock_and_take_proxy().leave_hooks(Reason::UnseenCalls)),
        }) as c_int
    }

    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int
        where (tags::get(set) & tags::EPOLL_SET != 0) cancels (true)
    {
        let kernel = |set, events, room, timeout| real::epoll_wait(set, events, room, to_millis(timeout));
        wait(set, (events, room), Deadline::from_millis(timeout), kernel)
            .unwrap_or_else(|| real::epoll_wait(set, events, room, timeout))
    }

    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int
        where (tags::get(set) & tags::EPOLL_SET != 0) cancels (true)
    {
        let _mask = WaitMask::apply(mask.as_ref());
        let kernel = |set, events, room, timeout| real::epoll_pwait(set, events, room, to_millis(timeout), mask);
        wait(set, (events, room), Deadline::from_millis(timeout), kernel)
            .unwrap_or_else(|| real::epoll_pwait(set, events, room, timeout, mask))
    }

    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int
        where (tags::get(set) & tags::EPOLL_SET != 0) cancels (true)
    {
        let _mask = WaitMask::apply(mask.as_ref());
        let kernel = |set, events, room, timeout: Option<Nanos>| {
            let timeout = timeout.map(clock::to_c_timespec);
            real::epoll_pwait2(set, events, room, timeout.as_ref().map_or(ptr::null(), ptr::from_ref), mask)
        };
        Deadline::from_timespec(timeout.as_ref())
            .and_then(|deadline| wait(set, (events, room), deadline, kernel))
            .unwrap_or_else(|| real::epoll_pwait2(set, events, room, timeout, mask))
    }
}
