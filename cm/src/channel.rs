//! The event channel: one descriptor and one stream of events for many [`Id`]s.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rsocket_sys::Descriptor;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use slab::Slab;

use crate::error::{Error, Result};
use crate::event::{Event, sleep};
use crate::id::Id;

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
            epoll: Descriptor::long_lived(epoll).map_err(Error::from_call("dup"))?,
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

/// The timer's data in the channel's epoll set, which is no id's index.
const NO_INDEX: u64 = u64::MAX;

/// The deadlines of a channel's ids, and the timerfd that fires at the earliest.
#[derive(Debug, Default)]
struct Deadlines {
    in_order: BTreeSet<(Instant, usize)>,
    by_index: BTreeMap<usize, Instant>,
    /// Made for the first deadline, so that a channel without time-outs has none.
    timer: Option<Descriptor>,
    armed_for: Option<Instant>,
}

impl Deadlines {
    fn set(&mut self, index: usize, deadline: Option<Instant>) {
        if let Some(old) = self.by_index.remove(&index) {
            self.in_order.remove(&(old, index));
        }
        if let Some(new) = deadline {
            self.by_index.insert(index, new);
            self.in_order.insert((new, index));
        }
    }

    /// Removes and yields the indices of the ids whose deadlines have passed.
    fn take_expired(&mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(|| {
            let first = self.in_order.first();
            let &(_, index) = first.filter(|(deadline, _)| *deadline <= Instant::now())?;
            self.set(index, None);
            Some(index)
        })
    }

    /// Sets the timer, which is in `epoll`, to fire at the earliest deadline.
    fn arm_timer(&mut self, epoll: &Descriptor) -> Result<()> {
        let earliest = self.in_order.first().map(|&(deadline, _)| deadline);
        if earliest == self.armed_for {
            return Ok(());
        }
        let timer = match &self.timer {
            Some(timer) => timer,
            None => self.timer.insert(new_timer(epoll)?),
        };
        // Zero stops the timer, so a deadline that has just passed needs more.
        let left = earliest.map_or(Duration::ZERO, |deadline| {
            deadline.saturating_duration_since(Instant::now()) + Duration::from_nanos(1)
        });
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec::try_from(left).unwrap_or_default(),
        };
        time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting)
            .map_err(Error::from_call("timerfd_settime"))?;
        self.armed_for = earliest;
        Ok(())
    }
}

fn new_timer(epoll: &Descriptor) -> Result<Descriptor> {
    let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
        .map_err(Error::from_call("timerfd_create"))?;
    let timer = Descriptor::long_lived(timer).map_err(Error::from_call("dup"))?;
    let data = epoll::EventData::new_u64(NO_INDEX);
    epoll::add(epoll, &timer, data, epoll::EventFlags::IN)
        .map_err(Error::from_call("epoll_ctl"))?;
    Ok(timer)
}
