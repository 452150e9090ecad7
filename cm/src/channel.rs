//! The event channel: one descriptor and one stream of events for many [`Id`]s.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rsocket_sys::Descriptor;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use slab::Slab;

use crate::deadlines::Deadlines;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::id::Id;
use crate::wait::sleep;

/// Names an id in its channel. It is never given to another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    index: usize,
    generation: u64,
}

/// Owns ids and merges their events. Before sleeping on its descriptor, call
/// [`Self::next_event`] until that returns `None`. The descriptor wakes for time-outs too.
#[derive(Debug)]
pub struct EventChannel {
    epoll: Descriptor,
    ids: Slab<(Key, Id)>,
    generation: u64,
    /// Ids that may have an event, or new descriptors to watch.
    pending: VecDeque<usize>,
    deadlines: Deadlines,
}

impl EventChannel {
    pub fn new() -> Result<Self> {
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::from_call("epoll_create"))?;
        Ok(Self {
            epoll: Descriptor::transient(epoll)
                .into_long_lived()
                .map_err(Error::from_call("dup"))?,
            ids: Slab::new(),
            generation: 0,
            pending: VecDeque::new(),
            deadlines: Deadlines::default(),
        })
    }

    pub fn insert(&mut self, id: Id) -> Key {
        self.generation += 1;
        let (index, generation) = (self.ids.vacant_key(), self.generation);
        let key = Key { index, generation };
        self.pending.push_back(self.ids.insert((key, id)));
        key
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Id> {
        let (_, id) = self.ids.get_mut(key.index).filter(|(own, _)| *own == key)?;
        if self.pending.back() != Some(&key.index) {
            self.pending.push_back(key.index);
        }
        Some(id)
    }

    /// Takes the id out, with the events that it has not given yet.
    pub fn remove(&mut self, key: Key) -> Option<Id> {
        self.ids.get(key.index).filter(|(own, _)| *own == key)?;
        let (_, id) = self.ids.remove(key.index);
        self.deadlines.set(key.index, None);
        for (descriptor, _) in id.interests() {
            // This fails, harmlessly, for a descriptor that was not in the set yet.
            let _ = epoll::delete(&self.epoll, descriptor);
        }
        Some(id)
    }

    /// Takes one event without blocking.
    pub fn next_event(&mut self) -> Result<Option<(Key, Event)>> {
        let mut space = [MaybeUninit::uninit(); 64];
        let (ready, _) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
            .map_err(Error::from_call("epoll_wait"))?;
        self.pending
            .extend(ready.iter().map(|event| event.data.u64() as usize));
        self.pending.extend(self.deadlines.take_expired());
        while let Some(index) = self.pending.pop_front() {
            let Some((key, id)) = self.ids.get_mut(index) else {
                continue;
            };
            if let Some(event) = id.next_event() {
                self.pending.push_back(index);
                return Ok(Some((*key, event)));
            }
            id.watch(&self.epoll, index as u64)?;
            self.deadlines.set(index, id.deadline());
        }
        self.deadlines.arm_timer(&self.epoll)?;
        Ok(None)
    }

    /// Sleeps until there is an event, or returns `None` after `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<(Key, Event)>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            if let Some(event) = self.next_event()? {
                return Ok(Some(event));
            }
            if !sleep(&mut [PollFd::new(&self.epoll, PollFlags::IN)], deadline)? {
                return Ok(None);
            }
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
