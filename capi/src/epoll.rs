//! The `repoll_` calls: epoll for rsockets and ordinary fds together.

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, c_int, epoll_event};
use rsocket_core::engine::api::{PollSet, Registration};
use rsocket_core::engine::native::Result;
use rsocket_sys::clock::Deadline;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::arguments::items_mut;
use crate::boundary::{call, checked, waiting_call};
use crate::poll::source;
use crate::table::{self, Object};

#[inline]
fn with_set<T>(fd: c_int, work: impl FnOnce(&PollSet) -> Result<T>) -> Result<T> {
    match table::find(fd).object() {
        Some(Object::Set(set)) => work(set),
        _ => {
            // SAFETY: the call only asks whether the fd is open.
            checked(unsafe { libc::fcntl(fd, libc::F_GETFD) })?;
            Err(Errno::INVAL.into())
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn repoll_create(flags: c_int) -> c_int {
    call("repoll_create", || {
        // librdmacm allows this flag, to no effect.
        let flags = match flags & !libc::O_NONBLOCK {
            0 => SocketFlags::empty(),
            libc::EPOLL_CLOEXEC => SocketFlags::CLOEXEC,
            _ => return Err(Errno::INVAL.into()),
        };
        // The table tells placeholders apart by inode, which a socket has and an epoll set has not.
        let placeholder = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        table::add(placeholder, Object::Set(Box::new(PollSet::new()?)))
    })
}

fn to_registration(event: &epoll_event) -> Registration {
    let has = |flag: c_int| event.events & flag as u32 != 0;
    Registration {
        token: event.u64,
        interest: PollFlags::from_bits_truncate(event.events as u16),
        is_edge: has(libc::EPOLLET),
        is_one_shot: has(libc::EPOLLONESHOT),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn repoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: the caller's promise.
    let registration = || unsafe { event.as_ref() }.map(to_registration);
    let control = |set: &PollSet| {
        if fd < 0 {
            return Err(Errno::BADF.into());
        }
        let found = table::find(fd);
        let source = source(fd, &found)?;
        match operation {
            EPOLL_CTL_ADD => set.add(source, registration().ok_or(Errno::FAULT)?),
            EPOLL_CTL_MOD => set.modify(source, registration().ok_or(Errno::FAULT)?),
            EPOLL_CTL_DEL => set.remove(source),
            _ => Err(Errno::INVAL.into()),
        }
    };
    call("repoll_ctl", || with_set(set, control).map(|()| 0))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn repoll_wait(
    set: c_int,
    events: *mut epoll_event,
    most: c_int,
    milliseconds: c_int,
) -> c_int {
    let wait = |set: &PollSet| {
        let most = (usize::try_from(most).ok().filter(|&most| most > 0)).ok_or(Errno::INVAL)?;
        // SAFETY: the caller's promise.
        let mut places = unsafe { items_mut(events, most) }?.iter_mut();
        let report = |token, ready: PollFlags| {
            if let Some(place) = places.next() {
                (place.events, place.u64) = (ready.bits().into(), token);
            }
        };
        Ok(set.wait(most, Deadline::from_millis(milliseconds), report)? as c_int)
    };
    waiting_call("repoll_wait", || with_set(set, wait))
}
