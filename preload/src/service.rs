//! The library's one thread, which exists only while an RDMA card or native mode is in use.
//!
//! It does what cannot wait for the program's next call, or would hold that call up: handshakes
//! between hosts, native listening and connecting, the round trips of a `close`, a `shutdown` or a
//! fall-back, and watching for a dead link, peer or device.
//! It blocks every signal. A fork waits for its current step, and the child starts with no tasks.

use std::collections::BTreeMap;
use std::mem::{self, MaybeUninit};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rsocket_cm::Id;
use rsocket_core::engine::wait::bell::Bell;
use rsocket_core::engine::wait::settle::settle;
use rsocket_sys::Descriptor;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};

use crate::fd::Handle;
use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::runtime::local::local;
use crate::runtime::lock::{Guard, Lock};
use crate::runtime::{config, process};
use crate::socket::Socket;
use crate::sys;

/// Every task takes a step at least this often.
const TICK: Nanos = SECOND;
const WAKER: Key = 0;

/// Names a task: the address of something that the task keeps allocated.
pub type Key = usize;

pub trait Task: Send {
    /// Does what it can without waiting. Returns false once it has nothing more to do.
    fn step(&mut self, agenda: &mut Agenda<'_>) -> bool;
}

/// What a task wants to be woken by.
pub struct Agenda<'a> {
    epoll: &'a Descriptor,
    key: Key,
    due: Nanos,
}

impl Agenda<'_> {
    pub fn watch(&mut self, id: &Id) {
        if let Some(deadline) = id.deadline() {
            let left = deadline.saturating_duration_since(Instant::now());
            self.wake_at(clock::now() + left.as_nanos().min(TICK.into()) as Nanos);
        }
        // If it fails, the next tick serves.
        let _ = id.watch(self.epoll, self.key as u64);
    }

    pub fn wake_at(&mut self, time: Nanos) {
        self.due = self.due.min(time);
    }
}

/// The descriptors of one thread.
struct Station {
    epoll: Descriptor,
    waker: Bell,
}

/// What other threads leave for the service. Its lock comes after the sockets'.
pub struct Desk {
    /// A thread that finds another's station here, or none, ends.
    station: Option<Arc<Station>>,
    orders: Vec<(Key, Option<Box<dyn Task>>)>,
    /// The sockets that have a task. Those that the program has closed can be found only here.
    pub sockets: BTreeMap<Key, Handle<Socket>>,
    /// During a fork, what has been disposed of. No thread is started then either.
    put_off: Option<Vec<Box<dyn Send>>>,
}

/// Each task, and when its next step is due. Its lock comes before every other.
struct Tasks(BTreeMap<Key, (Box<dyn Task>, Nanos)>);

static TASKS: Lock<Tasks> = Lock::new(Tasks(BTreeMap::new()));
/// Held for each step, inside `TASKS`. Unlike that, a fork takes it only after every other handler,
/// so a thread may wait for it while it holds a lock of the program's.
pub static STEP: Lock<()> = Lock::new(());
/// The kernel's id of the last thread that served, or zero. In a forked child it names no thread.
static THREAD_ID: AtomicI32 = AtomicI32::new(0);
static DESK: Lock<Desk> = Lock::new(Desk {
    station: None,
    orders: Vec::new(),
    sockets: BTreeMap::new(),
    put_off: None,
});

impl Desk {
    fn start_thread(&mut self) -> Result<()> {
        let station = Arc::new(Station {
            epoll: sys::keep(epoll::create(epoll::CreateFlags::CLOEXEC)?)?,
            waker: Bell::new()?,
        });
        let (data, flags) = (
            EventData::new_u64(WAKER as u64),
            EventFlags::IN | EventFlags::ET,
        );
        epoll::add(&station.epoll, station.waker.descriptor(), data, flags)?;
        let own = Arc::clone(&station);
        rsocket_sys::thread::spawn(Box::new(move || serve(&own)))?;
        self.station
            .replace(station)
            .inspect(|old| old.waker.ring());
        Ok(())
    }

    fn order(&mut self, key: Key, task: Option<Box<dyn Task>>) {
        if self.station.is_some() || task.is_some() {
            self.orders.push((key, task));
        }
        self.station.iter().for_each(|station| station.waker.ring());
    }
}

/// Has `task` take its first step soon, in place of any other with that key.
pub fn submit(key: Key, task: Box<dyn Task>) -> Result<()> {
    let mut desk = DESK.lock();
    if desk.station.is_none() && desk.put_off.is_none() {
        desk.start_thread()?;
    }
    desk.order(key, Some(task));
    Ok(())
}

/// Has the task take a step soon, if it exists.
pub fn nudge(key: Key) {
    DESK.lock().order(key, None);
}

/// Hands the tasks to a new thread, which shares the caller's credentials as the kernel requires.
pub fn replace_thread() {
    let mut desk = DESK.lock();
    if desk.station.is_some() && desk.put_off.is_none() {
        // The old thread goes on if there can be no new one.
        let _ = desk.start_thread();
    }
}

/// Waits for the thread to run out of tasks, and for the kernel to remove it from the process.
pub fn await_end() {
    let is_gone = || !sys::thread::exists(THREAD_ID.load(Relaxed));
    settle(|| DESK.lock().station.is_none() && is_gone());
}

pub fn lock_desk() -> Guard<'static, Desk> {
    DESK.lock()
}

/// Drops something that holds a card's objects, which enters the program's allocator.
pub fn dispose(thing: impl Send + 'static) {
    if let Some(put_off) = &mut DESK.lock().put_off {
        put_off.push(Box::new(thing));
    }
}

/// False if there can be no thread, or it is the caller's already, or the caller is a `vfork` child.
fn may_interfere() -> bool {
    config::may_use_service() && !local().holds_service.get() && process::owns_memory()
}

/// Keeps the thread between two steps, where it holds no descriptor of the program's range.
pub fn between_steps() -> Option<Guard<'static, ()>> {
    may_interfere().then(|| STEP.lock())
}

/// Keeps the thread, for the whole of a fork, where it holds no lock.
pub struct Stillness(Guard<'static, Tasks>);

pub fn hold_still() -> Option<Stillness> {
    if !may_interfere() {
        return None;
    }
    let stillness = Stillness(TASKS.lock());
    local().holds_service.set(true);
    Some(stillness)
}

impl Stillness {
    /// Until this is dropped, [`dispose`] and [`submit`] put off what would enter the program's allocator.
    pub fn shun_allocator(&mut self) {
        DESK.lock().put_off = Some(Vec::new());
    }

    /// For a forked child, which has the thread's work but not the thread.
    pub fn forget_parents(&mut self) {
        let mut desk = DESK.lock();
        let (station, orders) = (desk.station.take(), mem::take(&mut desk.orders));
        let sockets = mem::take(&mut desk.sockets);
        drop(desk);
        // The thread's count of its station is never given up here, so its descriptors are closed by hand.
        if let Some(station) = station {
            sys::thread::close_orphan(station.epoll.as_raw_fd());
            sys::thread::close_orphan(station.waker.descriptor().as_raw_fd());
            mem::forget(station);
        }
        drop((orders, sockets));
        self.0.0.clear();
    }
}

impl Drop for Stillness {
    fn drop(&mut self) {
        let mut desk = DESK.lock();
        let put_off = desk.put_off.take();
        if desk.station.is_none() && !desk.orders.is_empty() {
            // If this fails, the next task that is submitted tries again.
            let _ = desk.start_thread();
        }
        drop(desk);
        drop(put_off);
        local().holds_service.set(false);
    }
}

fn serve(station: &Arc<Station>) {
    local().holds_service.set(true);
    THREAD_ID.store(rustix::thread::gettid().as_raw_pid(), Relaxed);
    // The tasks may have been another thread's, and have yet to watch through this one.
    let mut woken: Vec<Key> = TASKS.lock().0.keys().copied().collect();
    while let Some(due) = take_steps(station, &mut woken) {
        let mut space = [MaybeUninit::uninit(); 64];
        let left = due.saturating_sub(clock::now());
        let mut timeout = clock::to_timespec(left);
        // `epoll_wait` rounds up to a millisecond, which is many round trips.
        let mut set = [PollFd::new(&station.epoll, PollFlags::IN)];
        if (1..MILLISECOND).contains(&left) && poll(&mut set, Some(&timeout)).is_ok() {
            timeout = clock::to_timespec(0);
        }
        match epoll::wait(&station.epoll, &mut space, Some(&timeout)) {
            Ok((ready, _)) => woken.extend(ready.iter().map(|event| event.data.u64() as Key)),
            Err(Errno::INTR) => {}
            // The program has closed the descriptor by a call that no hook saw.
            Err(_) => _ = rustix::thread::nanosleep(&timeout),
        }
    }
}

/// Returns when the next step is due, or `None` if the thread should end.
fn take_steps(station: &Arc<Station>, woken: &mut Vec<Key>) -> Option<Nanos> {
    let is_ours = |desk: &Desk| {
        desk.station
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, station))
    };
    let (mut tasks, now) = (TASKS.lock(), clock::now());
    let mut desk = Some(DESK.lock()).filter(|desk| is_ours(desk))?;
    let orders = mem::take(&mut desk.orders);
    drop(desk);
    for (key, task) in orders {
        tasks.0.extend(task.map(|task| (key, (task, now))));
        woken.push(key);
    }
    for key in woken.drain(..) {
        tasks.0.entry(key).and_modify(|(_, due)| *due = now);
    }
    // Ticks fall together, so that many idle connections cost one waking.
    let tick = (now / TICK + 1) * TICK;
    tasks.0.retain(|&key, (task, due)| {
        if *due > now {
            return true;
        }
        let (_step, epoll) = (STEP.lock(), &station.epoll);
        let mut agenda = Agenda {
            epoll,
            key,
            due: tick,
        };
        let goes_on = task.step(&mut agenda);
        *due = agenda.due;
        goes_on
    });
    if let Some(due) = tasks.0.values().map(|&(_, due)| due).min() {
        return Some(due);
    }
    let mut desk = DESK.lock();
    if is_ours(&desk) && desk.orders.is_empty() {
        desk.station = None;
    }
    is_ours(&desk).then_some(now)
}
