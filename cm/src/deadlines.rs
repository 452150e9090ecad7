//! The deadlines of an event channel's ids, and the timerfd that fires at the earliest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rsocket_sys::Descriptor;
use rustix::event::{Timespec, epoll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::error::{Error, Result};

/// The timer's data in the channel's epoll set, which is no id's index.
const NO_INDEX: u64 = u64::MAX;

#[derive(Debug, Default)]
pub struct Deadlines {
    in_order: BTreeSet<(Instant, usize)>,
    by_index: BTreeMap<usize, Instant>,
    /// Made for the first deadline, so that a channel without time-outs has none.
    timer: Option<Descriptor>,
    armed_for: Option<Instant>,
}

impl Deadlines {
    pub fn set(&mut self, index: usize, deadline: Option<Instant>) {
        if let Some(old) = self.by_index.remove(&index) {
            self.in_order.remove(&(old, index));
        }
        if let Some(new) = deadline {
            self.by_index.insert(index, new);
            self.in_order.insert((new, index));
        }
    }

    /// Removes and yields the indices of the ids whose deadlines have passed.
    pub fn take_expired(&mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(|| {
            let first = self.in_order.first();
            let &(_, index) = first.filter(|(deadline, _)| *deadline <= Instant::now())?;
            self.set(index, None);
            Some(index)
        })
    }

    /// Sets the timer, which is in `epoll`, to fire at the earliest deadline.
    pub fn arm_timer(&mut self, epoll: &Descriptor) -> Result<()> {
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
    let timer = Descriptor::transient(timer)
        .into_long_lived()
        .map_err(Error::from_call("dup"))?;
    let data = epoll::EventData::new_u64(NO_INDEX);
    epoll::add(epoll, &timer, data, epoll::EventFlags::IN)
        .map_err(Error::from_call("epoll_ctl"))?;
    Ok(timer)
}
