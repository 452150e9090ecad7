//! The library's *service thread*, which exists only while an RDMA NIC or native mode is in use.
//!
//! It does what cannot wait for the program's next call, or would hold that call up: handshakes
//! between hosts, native listening and connecting, the round trips of a `close`, a `shutdown` or a
//! fall-back, and watching for a dead link, peer or device.
//! It blocks every signal. A fork waits for its current step, and the child starts with no tasks.

use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rsocket_core::engine::schedule::{Reactor, Schedule};
pub use rsocket_core::engine::schedule::{TaskContext, TaskId};
use rsocket_core::engine::wait::retry::retry_until;
use rustix::io::Result;

use super::clock::{self, Nanos, SECOND};
use super::local::local;
use super::lock::{Lock, LockGuard};
use super::{config, process};
use crate::sys;

/// Every task takes a step at least this often.
const TICK: Nanos = SECOND;

/// Work for the thread. Its [`TaskId`] is the address of something that the task keeps allocated.
pub trait Task: Send {
    /// Does what it can without waiting. Returns false once it has nothing more to do.
    fn step(&mut self, context: &mut TaskContext<'_>) -> bool;
}

/// Dropping this cancels the task that has its [ticket](Self::ticket).
#[derive(Default)]
pub struct TaskHandle(Arc<()>);

pub struct TaskTicket(Weak<()>);

impl TaskHandle {
    pub fn id(&self) -> TaskId {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn ticket(&self) -> TaskTicket {
        TaskTicket(Arc::downgrade(&self.0))
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        let id = self.id();
        // The task must find itself cancelled when it wakes.
        self.0 = Arc::default();
        wake(id);
    }
}

impl TaskTicket {
    pub fn id(&self) -> TaskId {
        self.0.as_ptr().addr()
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// What other threads leave for the service thread. Its lock comes after the sockets'.
pub struct TaskQueue {
    /// A thread that finds another's reactor here, or none, ends.
    reactor: Option<Arc<Reactor>>,
    /// New tasks, and with `None` the tasks to wake.
    requests: Vec<(TaskId, Option<Box<dyn Task>>)>,
    /// During a fork, what has been disposed of. No thread is started then either.
    deferred_drops: Option<Vec<Box<dyn Send>>>,
}

/// This lock comes before every other.
static TASKS: Lock<Schedule<Box<dyn Task>>> = Lock::new(Schedule::new(TICK));
/// Held for each step, inside `TASKS`. Unlike `TASKS`, a fork takes this only after every other handler,
/// so a thread may wait for it while it holds a lock of the program's.
pub static STEP: Lock<()> = Lock::new(());
/// The kernel's id of the last thread that served, or zero. In a forked child it names no thread.
static THREAD_ID: AtomicI32 = AtomicI32::new(0);
pub static QUEUE: Lock<TaskQueue> = Lock::new(TaskQueue {
    reactor: None,
    requests: Vec::new(),
    deferred_drops: None,
});

impl TaskQueue {
    fn start_thread(&mut self) -> Result<()> {
        let reactor = Arc::new(Reactor::new()?);
        let own = Arc::clone(&reactor);
        rsocket_sys::thread::spawn(Box::new(move || serve(&own)))?;
        if let Some(old) = self.reactor.replace(reactor) {
            old.waker.signal();
        }
        Ok(())
    }

    fn is_served_by(&self, reactor: &Arc<Reactor>) -> bool {
        self.reactor.as_ref().map(Arc::as_ptr) == Some(Arc::as_ptr(reactor))
    }

    fn request(&mut self, id: TaskId, task: Option<Box<dyn Task>>) {
        if let Some(reactor) = &self.reactor {
            self.requests.push((id, task));
            reactor.waker.signal();
        } else if task.is_some() {
            self.requests.push((id, task));
        }
    }
}

/// Has `task` take its first step soon, in place of any other with that id.
pub fn submit(id: TaskId, task: Box<dyn Task>) -> Result<()> {
    let mut queue = QUEUE.lock();
    if queue.reactor.is_none() && queue.deferred_drops.is_none() {
        queue.start_thread()?;
    }
    queue.request(id, Some(task));
    Ok(())
}

/// Has the task take a step soon, if it exists.
pub fn wake(id: TaskId) {
    QUEUE.lock().request(id, None);
}

/// Hands the tasks to a new thread, which shares the caller's credentials as the kernel requires.
pub fn replace_thread() {
    let mut queue = QUEUE.lock();
    if queue.reactor.is_some() && queue.deferred_drops.is_none() {
        // The old thread goes on if there can be no new one.
        let _ = queue.start_thread();
    }
}

/// Waits for the thread to run out of tasks, and for the kernel to remove it from the process.
pub fn await_end() {
    let is_gone = || !sys::thread::exists(THREAD_ID.load(Relaxed));
    retry_until(|| QUEUE.lock().reactor.is_none() && is_gone());
}

/// Drops something that holds a NIC's objects, which enters the program's allocator. During a fork
/// that is put off, since the allocator may be locked.
pub fn dispose(thing: impl Send + 'static) {
    if let Some(deferred_drops) = &mut QUEUE.lock().deferred_drops {
        deferred_drops.push(Box::new(thing));
    }
}

/// False if there can be no thread, or it is the caller's already, or the caller is a `vfork` child.
fn may_interfere() -> bool {
    config::may_use_service() && !local().holds_service.get() && process::check_is_owner()
}

/// Pauses the thread between two steps, where it holds no fd of the program's range.
pub fn between_steps() -> Option<LockGuard<'static, ()>> {
    may_interfere().then(|| STEP.lock())
}

/// Keeps the service thread paused, holding no lock, for the whole of a fork.
pub struct PauseGuard(LockGuard<'static, Schedule<Box<dyn Task>>>);

pub fn pause() -> Option<PauseGuard> {
    if !may_interfere() {
        return None;
    }
    let pause_guard = PauseGuard(TASKS.lock());
    local().holds_service.set(true);
    Some(pause_guard)
}

impl PauseGuard {
    /// Until this is dropped, [`dispose`] and [`submit`] put off what would enter the program's allocator.
    pub fn defer_allocations(&mut self) {
        QUEUE.lock().deferred_drops = Some(Vec::new());
    }

    /// Drops the parent's tasks in a forked child, which has no service thread. `close` closes an fd of ours.
    pub fn forget_parents(&mut self, close: fn(RawFd)) {
        let mut queue = QUEUE.lock();
        let (reactor, requests) = (queue.reactor.take(), mem::take(&mut queue.requests));
        drop(queue);
        // The thread's reference to its reactor is never dropped here, so those fds are closed by hand.
        if let Some(reactor) = reactor {
            close(reactor.epoll.as_raw_fd());
            close(reactor.waker.descriptor().as_raw_fd());
            mem::forget(reactor);
        }
        drop(requests);
        *self.0 = Schedule::new(TICK);
    }
}

impl Drop for PauseGuard {
    fn drop(&mut self) {
        let mut queue = QUEUE.lock();
        let deferred_drops = queue.deferred_drops.take();
        if queue.reactor.is_none() && !queue.requests.is_empty() {
            // If this fails, the next task that is submitted tries again.
            let _ = queue.start_thread();
        }
        drop(queue);
        drop(deferred_drops);
        local().holds_service.set(false);
    }
}

fn serve(reactor: &Arc<Reactor>) {
    local().holds_service.set(true);
    THREAD_ID.store(rustix::thread::gettid().as_raw_pid(), Relaxed);
    // The tasks may have been another thread's, and have yet to watch through this one.
    let mut woken = TASKS.lock().ids();
    while let Some(due) = take_steps(reactor, woken) {
        woken = reactor.sleep_until(due);
    }
}

/// Returns when the next step is due, or `None` if the thread should end.
fn take_steps(reactor: &Arc<Reactor>, woken: Vec<TaskId>) -> Option<Nanos> {
    let mut tasks = TASKS.lock();
    let mut queue = Some(QUEUE.lock()).filter(|queue| queue.is_served_by(reactor))?;
    let requests = mem::take(&mut queue.requests);
    drop(queue);
    for (id, task) in requests {
        match task {
            Some(task) => tasks.insert(id, task),
            None => tasks.wake(id),
        }
    }
    woken.into_iter().for_each(|id| tasks.wake(id));
    let due = tasks.run(reactor, |task, context| {
        let _step = STEP.lock();
        task.step(context)
    });
    if due.is_some() {
        return due;
    }
    let mut queue = QUEUE.lock();
    if queue.is_served_by(reactor) && queue.requests.is_empty() {
        queue.reactor = None;
    }
    queue.is_served_by(reactor).then(clock::now)
}
