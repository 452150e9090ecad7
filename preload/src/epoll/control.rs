//! `epoll_ctl` on a socket.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLEXCLUSIVE, c_int, epoll_event};
use rustix::io::{Errno, Result};

use super::watch::Interest;
use super::{Set, Watch};
use crate::descriptors::{Handle, tags};
use crate::reason::Reason;
use crate::socket::{Socket, State};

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
    if set.has_crossed_fork.load(Relaxed) {
        state.note_shared_registration();
    }
    let target = Target {
        set,
        socket,
        fd,
        kernel,
    };
    match (operation, interest) {
        (EPOLL_CTL_ADD, Some(interest)) => {
            if is_exclusive {
                // The kernel does not let such a registration be changed.
                state.hand_back(Reason::Feature("EPOLLEXCLUSIVE"));
            }
            add(&mut state, target, interest)
        }
        (EPOLL_CTL_MOD, Some(interest)) if !is_exclusive => modify(&mut state, target, interest),
        (EPOLL_CTL_DEL, _) => delete(&mut state, target),
        // It is wrong in a way that the kernel finds before it looks at the set.
        _ => kernel(operation),
    }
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
    if set.is_nested.load(SeqCst) {
        state.hand_back(Reason::NESTED_EPOLL);
    }
    if let Some(index) = find(state, set, fd) {
        let watch = &mut state.watches[index];
        if watch.is_the_programs() {
            // Another process that shares the set may have deleted it.
            kernel(EPOLL_CTL_ADD)?;
        } else if watch.is_registered() {
            return Err(Errno::EXIST);
        }
        watch.change(Some(interest));
        return Ok(0);
    }
    state.watches.retain(Watch::is_live);
    if state.reads_ring() {
        let mut watch = Watch::parked(set.clone(), fd, interest);
        match watch.adopt(socket, state.doorbell()) {
            Ok(()) => {
                watch.change(Some(interest));
                state.watches.push(watch);
                return Ok(0);
            }
            Err(errno) => {
                state.hand_back(Reason::Budget("epoll registrations"));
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
    }
    let Some(index) = find_registered(state, set, fd)? else {
        return kernel(EPOLL_CTL_MOD);
    };
    let watch = &mut state.watches[index];
    if watch.adoption().is_some() {
        watch.change(Some(interest));
    } else {
        kernel(if watch.is_the_programs() {
            EPOLL_CTL_MOD
        } else {
            EPOLL_CTL_ADD
        })?;
        *watch = Watch::recorded(set.clone(), fd, interest);
    }
    Ok(0)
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
    if set.is_waited_on.load(Relaxed) {
        tags::set(fd, tags::POLLED);
    }
    let is_in_kernel = state.watches.swap_remove(index).is_the_programs();
    if is_in_kernel {
        kernel(EPOLL_CTL_DEL)
    } else {
        Ok(0)
    }
}
