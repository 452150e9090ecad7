//! What a set has adopted, and the kernel's sets that hold those entries.

use std::os::fd::{AsRawFd, RawFd};

use rsocket_core::engine::wait::bell::Bell;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use slab::Slab;

use super::Set;
use super::nesting::Side;
use super::token::{MAX_KEY, Token};
use crate::fd::Handle;
use crate::socket::Socket;
use crate::sys::borrow;

/// Names one adoption of a registration. The key is reused, and the serial number is not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Adoption {
    pub key: usize,
    serial: u64,
}

#[derive(Default)]
pub(super) struct Membership {
    pub fds: Vec<RawFd>,
    /// Each with the serial number of its adoption.
    pub sockets: Slab<(Handle<Socket>, u64)>,
    serial: u64,
    /// Adoptions that have ended since the hot registrations were last pruned.
    pub dismissed: usize,
    /// An eventfd beside our other entries, for waking sleepers from inside this process.
    pub waker: Option<Bell>,
    pub side: Option<Side>,
    /// The sets that it is in, each with the number that it has there.
    pub outers: Vec<(Handle<Set>, RawFd)>,
    /// The sets in it that have a side.
    pub inners: Slab<Handle<Set>>,
    /// For the kernel's events, while no wait has them.
    pub buffers: Vec<Vec<libc::epoll_event>>,
}

/// Which of the kernel's sets holds an entry: the program's, or the side of a nested one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Home {
    Main,
    Side,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Add,
    Modify,
    Delete,
}

impl Membership {
    pub fn admit(&mut self, socket: &Handle<Socket>) -> Result<Adoption> {
        if self.sockets.vacant_key() > MAX_KEY {
            return Err(Errno::NOSPC);
        }
        self.serial += 1;
        Ok(Adoption {
            key: self.sockets.insert((socket.clone(), self.serial)),
            serial: self.serial,
        })
    }

    pub fn has(&self, adoption: Adoption) -> bool {
        (self.sockets.get(adoption.key)).is_some_and(|&(_, serial)| serial == adoption.serial)
    }

    pub fn descriptor(&self, home: Home) -> Result<RawFd> {
        match home {
            Home::Main => self.fds.first().copied(),
            Home::Side => self.side.as_ref().map(|side| side.set.as_raw_fd()),
        }
        .ok_or(Errno::NOENT)
    }

    pub fn control(
        &self,
        home: Home,
        operation: Operation,
        fd: RawFd,
        events: u32,
        data: u64,
    ) -> Result<()> {
        let set = borrow(self.descriptor(home)?);
        let (events, data) = (
            EventFlags::from_bits_retain(events),
            EventData::new_u64(data),
        );
        match operation {
            Operation::Add => epoll::add(set, borrow(fd), data, events),
            Operation::Modify => epoll::modify(set, borrow(fd), data, events),
            Operation::Delete => epoll::delete(set, borrow(fd)),
        }
    }

    pub fn waker(&mut self, home: Home) -> Result<&Bell> {
        let waker = match self.waker.take() {
            Some(waker) => waker,
            None => {
                let waker = Bell::new()?;
                let fd = waker.descriptor().as_raw_fd();
                let events = (EventFlags::IN | EventFlags::ET).bits();
                self.control(home, Operation::Add, fd, events, Token::Waker.encode())?;
                waker
            }
        };
        Ok(self.waker.insert(waker))
    }
}
