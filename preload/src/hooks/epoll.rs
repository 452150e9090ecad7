//! The `epoll` hooks. The kernel cannot see data on a ring, so [`crate::epoll`] handles the sets that the
//! library tracks.

use std::slice;

use libc::{c_int, epoll_event, sigset_t, timespec};

use super::polling::with_timespec;
use crate::epoll;
use crate::fd::tags;
use crate::lifecycle::{fd_room, fds};
use crate::registry::table;
use crate::runtime::clock::{Deadline, MILLISECOND, Nanos};
use crate::runtime::real;
use crate::runtime::signals::call::WaitMask;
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
    let millis = |timeout: Nanos| timeout.div_ceil(MILLISECOND).min(c_int::MAX as Nanos);
    timeout.map_or(-1, |timeout| millis(timeout) as c_int)
}

#[inline(always)]
fn is_set(fd: c_int) -> bool {
    tags::get(fd) & tags::EPOLL_SET != 0
}

/// Waits on a tracked set. `kernel` makes the program's call with another fd, array and timeout. `None`
/// leaves the call to libc.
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

system_calls!(
    fn epoll_create(size: c_int) -> c_int {
        create(|| forward!())
    }

    fn epoll_create1(flags: c_int) -> c_int {
        create(|| forward!())
    }

    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
        let kernel = |operation| real::epoll_ctl(set, operation, fd, event);
        let Some(socket) = table::socket(fd) else {
            if operation == libc::EPOLL_CTL_ADD && fd != set {
                errno::kept(|| table::set(fd).map(|inner| epoll::sets::nest(&inner.kernel)));
            }
            return kernel(operation);
        };
        let has_event = operation != libc::EPOLL_CTL_DEL && !event.is_null();
        let event = has_event.then(|| event.read_unaligned());
        let kernel = |operation| from_c(kernel(operation));
        to_c(|| match table::set(set) {
            Some(set) => epoll::control(&set.kernel, &socket, (operation, fd), event, &kernel),
            // No hook saw this set being made, so none may see its waits either.
            None => kernel(operation).inspect(|_| {
                let mut socket = socket.lock_and_take_proxy();
                socket.leave_hooks(Reason::UnseenCalls);
            }),
        }) as c_int
    }

    #[hook(only_if(is_set(set)), cancels(true))]
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
        let kernel = |set, events, room, left| real::epoll_wait(set, events, room, to_millis(left));
        let deadline = Deadline::from_millis(timeout);
        wait(set, (events, room), deadline, kernel).unwrap_or_else(|| forward!())
    }

    #[hook(only_if(is_set(set)), cancels(true))]
    fn epoll_pwait(
        set: c_int,
        events: *mut epoll_event,
        room: c_int,
        timeout: c_int,
        mask: *const sigset_t,
    ) -> c_int {
        let _mask = WaitMask::apply(mask.as_ref());
        let kernel = |fd, to, room, left| real::epoll_pwait(fd, to, room, to_millis(left), mask);
        let deadline = Deadline::from_millis(timeout);
        wait(set, (events, room), deadline, kernel).unwrap_or_else(|| forward!())
    }

    #[hook(only_if(is_set(set)), cancels(true))]
    fn epoll_pwait2(
        set: c_int,
        events: *mut epoll_event,
        room: c_int,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int {
        let _mask = WaitMask::apply(mask.as_ref());
        let kernel = |fd, to, room, left| {
            with_timespec(left, |left| real::epoll_pwait2(fd, to, room, left, mask))
        };
        Deadline::from_timespec(timeout.as_ref())
            .and_then(|deadline| wait(set, (events, room), deadline, kernel))
            .unwrap_or_else(|| forward!())
    }
);
