//! The timer queue and the epoll set of a *service thread*, which does what cannot wait for the
//! program's next call. The APIs and the preloaded library each run such a thread, under their own locks.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{self, MaybeUninit};
use std::time::Instant;

use rsocket_cm::Id;
use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, MILLISECOND, Nanos, SECOND};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};

use super::wait::event_fd::EventFd;

/// Names a task. Zero names none.
pub type TaskId = usize;

/// The due time of a task that an fd or another thread has woken.
const WOKEN: Nanos = 0;

/// The fds that one service thread sleeps on.
pub struct Reactor {
    pub epoll: Descriptor,
    /// Other threads end the sleep with this.
    pub waker: EventFd,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let epoll = Descriptor::long_lived(epoll).map_err(|_| Errno::MFILE)?;
        let waker = EventFd::new()?;
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, waker.descriptor(), EventData::new_u64(0), flags)?;
        Ok(Self { epoll, waker })
    }

    /// Sleeps until `deadline` at most, and returns the tasks whose fds are ready.
    pub fn sleep_until(&self, deadline: Nanos) -> Vec<TaskId> {
        let left = deadline.saturating_sub(clock::now());
        let mut timeout = clock::to_timespec(left);
        // `epoll_wait` rounds up to a millisecond, which is many round trips.
        let mut set = [PollFd::new(&self.epoll, PollFlags::IN)];
        if (1..MILLISECOND).contains(&left) && poll(&mut set, Some(&timeout)).is_ok() {
            timeout = clock::to_timespec(0);
        }
        let mut space = [MaybeUninit::uninit(); 64];
        match epoll::wait(&self.epoll, &mut space, Some(&timeout)) {
            Ok((ready, _)) => return ready.iter().map(|e| e.data.u64() as TaskId).collect(),
            Err(Errno::INTR) => {}
            // The program has closed our epoll fd, so only the timers are left.
            Err(_) => _ = rustix::thread::nanosleep(&timeout),
        }
        Vec::new()
    }
}

/// Lets a task say, during its step, what should bring about the next.
pub struct TaskContext<'a> {
    epoll: &'a Descriptor,
    task: TaskId,
    due: Nanos,
    /// An fd or another thread has asked for this step, and not only a timer.
    pub is_woken: bool,
}

impl TaskContext<'_> {
    /// Asks for a step at the next event of `id`. Returns false if only the timers will bring one.
    pub fn watch(&mut self, id: &Id) -> bool {
        if let Some(deadline) = id.deadline() {
            let left = deadline.saturating_duration_since(Instant::now());
            self.wake_after(left.as_nanos().min(SECOND.into()) as Nanos);
        }
        id.watch(self.epoll, self.task as u64).is_ok()
    }

    /// Asks for a step once `fd` is readable. If that fails, the next tick serves.
    pub fn watch_readable(&self, fd: &Descriptor) {
        let data = EventData::new_u64(self.task as u64);
        let flags = EventFlags::IN | EventFlags::ONESHOT;
        if epoll::modify(self.epoll, fd, data, flags).is_err() {
            let _ = epoll::add(self.epoll, fd, data, flags);
        }
    }

    pub fn wake_at(&mut self, time: Nanos) {
        self.due = self.due.min(time);
    }

    pub fn wake_after(&mut self, delay: Nanos) {
        self.wake_at(clock::now() + delay);
    }
}

/// A service thread's tasks, and when the next step of each is due.
pub struct Schedule<T> {
    /// Every task takes a step at least this often.
    tick: Nanos,
    tasks: BTreeMap<TaskId, (T, Nanos)>,
    timers: BTreeSet<(Nanos, TaskId)>,
}

impl<T> Schedule<T> {
    pub const fn new(tick: Nanos) -> Self {
        Self {
            tick,
            tasks: BTreeMap::new(),
            timers: BTreeSet::new(),
        }
    }

    /// Adds a task, in place of any other with that id. Its first step is due at once.
    pub fn insert(&mut self, id: TaskId, task: T) {
        self.wake(id);
        self.tasks.insert(id, (task, WOKEN));
        self.timers.insert((WOKEN, id));
    }

    /// Makes the task's next step due at once, if the task exists.
    pub fn wake(&mut self, id: TaskId) {
        if let Some((_, due)) = self.tasks.get_mut(&id) {
            self.timers.remove(&(mem::replace(due, WOKEN), id));
            self.timers.insert((WOKEN, id));
        }
    }

    pub fn ids(&self) -> Vec<TaskId> {
        self.tasks.keys().copied().collect()
    }

    /// Takes the steps that are due, and drops each task whose `step` returns false. Returns when
    /// the next step is due, if any task is left.
    pub fn run(
        &mut self,
        reactor: &Reactor,
        mut step: impl FnMut(&mut T, &mut TaskContext<'_>) -> bool,
    ) -> Option<Nanos> {
        let now = clock::now();
        let later = self.timers.split_off(&(now + 1, 0));
        for (_, id) in mem::replace(&mut self.timers, later) {
            let Some((task, due)) = self.tasks.get_mut(&id) else {
                continue;
            };
            let mut context = TaskContext {
                epoll: &reactor.epoll,
                task: id,
                // Ticks fall together, so that many idle connections cost one wake-up.
                due: (now / self.tick + 1) * self.tick,
                is_woken: *due == WOKEN,
            };
            if step(task, &mut context) {
                *due = context.due;
                self.timers.insert((context.due, id));
            } else {
                self.tasks.remove(&id);
            }
        }
        self.timers.first().map(|&(due, _)| due)
    }
}
