//! `epoll_ctl` on a socket.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP,
    EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLWAKEUP, c_int, epoll_event,
};
use rustix::io::{Errno, Result};

use super::watch::Interest;
use super::{Set, Watch};
use crate::fd::Handle;
use crate::socket::{Socket, State};
use crate::stats::reason::Reason;

/// All that Linux allows in a registration with `EPOLLEXCLUSIVE`.
const EXCLUSIVE_EVENTS: u32 =
    (EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE) as u32;

/// The program's `epoll_ctl`, with the operation given.
type Kernel<'a> = &'a dyn Fn(c_int) -> Result<usize>;

/// The registration that a call is about.
struct Target<'a> {
    set: &'a Handle<Set>,
    socket: &'a Handle<Socket>,
    fd: RawFd,
    kernel: Kernel<'a>,
}

pub fn control(
    set: &Handle<Set>,
    socket: &Handle<Socket>,
    (operation, fd): (c_int, RawFd),
    event: Option<epoll_event>,
    kernel: Kernel<'_>,
) -> Result<usize> {
    let interest = event.map(|event| Interest {
        events: event.events,
        data: event.u64,
    });
    let is_exclusive =
        interest.is_some_and(|interest| interest.events & EPOLLEXCLUSIVE as u32 != 0);
    set.is_inherited.store(false, Relaxed);
    let mut state = socket.lock();
    super::sharing::before_change(&mut state, set);
    let target = Target {
        set,
        socket,
        fd,
        kernel,
    };
    let result = match (operation, interest) {
        (EPOLL_CTL_ADD, Some(interest))
            if !is_exclusive || interest.events & !EXCLUSIVE_EVENTS == 0 =>
        {
            add(&mut state, target, interest)
        }
        (EPOLL_CTL_MOD, Some(interest)) if !is_exclusive => modify(&mut state, target, interest),
        (EPOLL_CTL_DEL, _) => delete(&mut state, target),
        // It is wrong in a way that the kernel finds before it looks at the set.
        _ => kernel(operation),
    };
    // Last, because the socket may have changed to a stand-in.
    if set.sharing.has_crossed_fork() {
        state.note_shared_registration();
    }
    result
}

#[inline]
fn find(state: &State, set: &Handle<Set>, fd: RawFd) -> Option<usize> {
    state
        .watches
        .iter()
        .position(|watch| watch.fd() == fd && watch.is_in(set))
}

/// Fails for an adopted entry that the program has deleted, which the kernel would still find.
#[inline]
fn find_registered(state: &State, set: &Handle<Set>, fd: RawFd) -> Result<Option<usize>> {
    match find(state, set, fd) {
        Some(index) if !state.watches[index].is_registered() => Err(Errno::NOENT),
        found => Ok(found),
    }
}

fn add(state: &mut State, target: Target<'_>, interest: Interest) -> Result<usize> {
    let Target {
        set,
        socket,
        fd,
        kernel,
    } = target;
    let read = state.ring_received().saturating_sub(state.unread() as u64);
    if let Some(index) = find(state, set, fd) {
        let watch = &mut state.watches[index];
        if watch.is_the_programs() {
            // Another process that shares the set may have deleted it.
            kernel(EPOLL_CTL_ADD)?;
        } else if watch.is_registered() {
            return Err(Errno::EXIST);
        }
        watch.register(interest, read);
        return Ok(0);
    }
    state.watches.retain(Watch::is_live);
    if state.reads_ring() && set.is_out_of_reach() {
        state.leave_hooks(super::SHARED_SET);
    }
    if state.reads_ring() {
        let mut watch = Watch::parked(set.clone(), fd, interest);
        match watch.adopt(socket, state.doorbell()) {
            Ok(()) => {
                watch.register(interest, read);
                state.watches.push(watch);
                return Ok(0);
            }
            Err(errno) => {
                state.hand_back(Reason::NO_REGISTRATIONS);
                if errno == Errno::MFILE && state.reads_ring() && !socket.is_native {
                    // A nested set has no room for its beacon, so only the kernel can report unread bytes.
                    state.leave_hooks(Reason::NO_REGISTRATIONS);
                }
                if state.reads_ring() {
                    // The kernel's own registration would never report what is left over.
                    return Err(if errno == Errno::MFILE {
                        Errno::NOMEM
                    } else {
                        errno
                    });
                }
            }
        }
    }
    kernel(EPOLL_CTL_ADD)?;
    state
        .watches
        .push(Watch::recorded(set.clone(), fd, interest));
    Ok(0)
}

fn modify(state: &mut State, target: Target<'_>, interest: Interest) -> Result<usize> {
    let Target {
        set,
        socket,
        fd,
        kernel,
    } = target;
    if let Some(index) = find(state, set, fd)
        && !state.reads_ring()
    {
        state.try_offer(socket, Some(index));
        adopt_early(state, set, socket, fd);
    }
    let Some(index) = find_registered(state, set, fd)? else {
        return kernel(EPOLL_CTL_MOD);
    };
    let watch = &mut state.watches[index];
    if watch.has(EPOLLEXCLUSIVE) {
        return Err(Errno::INVAL);
    }
    if watch.adoption().is_some() {
        watch.change(Some(interest));
    } else {
        match kernel(EPOLL_CTL_MOD) {
            // We took it out of the kernel's set, and no other process has put it back.
            Err(Errno::NOENT) if !watch.is_the_programs() => kernel(EPOLL_CTL_ADD),
            result => result,
        }?;
        *watch = Watch::recorded(set.clone(), fd, interest);
    }
    Ok(0)
}

/// A one-shot is adopted as the program arms it. If the socket has another, the two are never armed
/// at once, so this one goes ahead of the upgrade.
fn adopt_early(state: &mut State, set: &Handle<Set>, socket: &Handle<Socket>, fd: RawFd) {
    let (Some(doorbell), Some(index)) = (state.doorbell(), find(state, set, fd)) else {
        return;
    };
    let uncertain = state.watches.iter().filter(|watch| watch.may_have_fired());
    let watch = &state.watches[index];
    if uncertain.count() > 1 && watch.has(EPOLLONESHOT) && watch.can_be_adopted(true) {
        // It stays the program's if this fails.
        let _ = state.watches[index].adopt(socket, Some(doorbell));
    }
}

fn delete(state: &mut State, target: Target<'_>) -> Result<usize> {
    let Target {
        set, fd, kernel, ..
    } = target;
    let Some(index) = find_registered(state, set, fd)? else {
        return kernel(EPOLL_CTL_DEL);
    };
    let watch = &mut state.watches[index];
    if watch.adoption().is_some() {
        watch.change(None);
        return Ok(0);
    }
    let is_in_kernel = state.watches.swap_remove(index).is_the_programs();
    kernel(EPOLL_CTL_DEL).or_else(|errno| if is_in_kernel { Err(errno) } else { Ok(0) })
}

/// Makes the kernel's set refuse a change to `fd` with `errno`, as [`control`] has just done. Only an
/// adopted entry can make the two disagree.
pub fn prepare_kernel_to_refuse(set: &Handle<Set>, socket: &Socket, fd: RawFd, errno: Errno) {
    let mut state = socket.lock();
    let watch = find(&state, set, fd).map(|index| &state.watches[index]);
    let Some(watch) = watch.filter(|watch| !watch.is_the_programs()) else {
        return;
    };
    if !watch.is_registered() {
        forget_deleted(&mut state, fd);
    } else if errno == Errno::EXIST && watch.is_aside()
        || errno == Errno::INVAL && watch.has(EPOLLEXCLUSIVE)
    {
        state.leave_hooks(Reason::Interrupted(
            "submitted a change to an epoll set that only the kernel can refuse",
        ));
    }
}

/// Drops the entries that were kept for `fd` after the program deleted them. The socket is about to
/// lose that number, and has others.
pub fn forget_deleted(state: &mut State, fd: RawFd) {
    let is_deleted = |watch: &Watch| watch.fd() == fd && !watch.is_registered();
    if !state.watches.iter().any(is_deleted) {
        return;
    }
    let doorbell = state.doorbell();
    for watch in state.watches.extract_if(.., |watch| is_deleted(watch)) {
        watch.forget_doorbell(doorbell);
        watch.close();
    }
    // Another number in the same set may have relied on that entry for the doorbell.
    if state
        .watches
        .iter()
        .any(|watch| watch.add_doorbell(doorbell).is_err())
    {
        state.hand_back(Reason::NO_REGISTRATIONS);
    }
    super::notify_all(&mut state.watches);
}
