//! The deadlines of a channel's ids, and the timer that wakes the channel for the earliest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rsocket_sys::Descriptor;
use rustix::event::{Timespec, epoll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::{Error, Result};

/// The timer's place in the channel's epoll set, which no id has.
const NO_INDEX: u64 = u64::MAX;

#[derive(Debug, Default)]
pub struct Alarm {
    in_order: BTreeSet<(Instant, usize)>,
    by_index: BTreeMap<usize, Instant>,
    /// Made for the first deadline, so that a channel without time-outs has none.
    timer: Option<Descriptor>,
    wound_for: Option<Instant>,
}

impl Alarm {
    pub fn set(&mut self, index: usize, deadline: Option<Instant>) {
        if let Some(old) = self.by_index.remove(&index) {
            self.in_order.remove(&(old, index));
        }
        if let Some(new) = deadline {
            self.by_index.insert(index, new);
            self.in_order.insert((new, index));
        }
    }

    /// Takes out the ids whose time has come.
    pub fn due(&mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(|| {
            let first = self.in_order.first();
            let &(_, index) = first.filter(|(deadline, _)| *deadline <= Instant::now())?;
            self.set(index, None);
            Some(index)
        })
    }

    /// Leaves `epoll` quiet until the earliest deadline.
    pub fn wind(&mut self, epoll: &Descriptor) -> Result<()> {
        let earliest = self.in_order.first().map(|&(deadline, _)| deadline);
        if earliest == self.wound_for {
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
        self.wound_for = earliest;
        Ok(())
    }
}

fn new_timer(epoll: &Descriptor) -> Result<Descriptor> {
    let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
        .map_err(Error::from_call("timerfd_create"))?;
    let timer = Descriptor::transient(timer)
        .keep()
        .map_err(Error::from_call("dup"))?;
    let data = epoll::EventData::new_u64(NO_INDEX);
    epoll::add(epoll, &timer, data, epoll::EventFlags::IN)
        .map_err(Error::from_call("epoll_ctl"))?;
    Ok(timer)
}
