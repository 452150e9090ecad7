//! `poll` for native sockets and ordinary fds together. It keeps nothing from call to call.
//!
//! A thread that sleeps watches each socket's doorbell, and an eventfd by which other threads wake it.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};

use once_cell::race::OnceRef;
use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, Deadline, MILLISECOND, Nanos};
use rsocket_sys::generation::ForkGeneration;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Result;

use super::socket::SharedSocket;
use super::waiters::WaiterId;
use crate::engine::native::{MAPPED_ROOM, SEND_ROOM};
use crate::engine::wait::event_fd::EventFd;
use crate::engine::wait::spin::{self, HistoryStore, SpinHistory};

/// A thread that cannot get an eventfd to be woken by polls this often.
const FALLBACK_POLL_PERIOD: Nanos = 5 * MILLISECOND;

/// The pairs of flags that mean the same on a stream socket.
const TWINS: [(PollFlags, PollFlags); 2] = [
    (PollFlags::IN, PollFlags::RDNORM),
    (PollFlags::OUT, PollFlags::WRNORM),
];

/// A function that sleeps as `poll` does.
pub type KernelPoll = fn(&mut [PollFd<'_>], Option<&Timespec>) -> Result<usize>;

/// What [`set_sleep_function`] has set. Setting it never blocks.
static SLEEP: OnceRef<'static, KernelPoll> = OnceRef::new();

/// Has every wait sleep in `poll`. That may unwind, as cancellation does, since no lock is held.
/// Only the first call counts.
#[inline]
pub fn set_sleep_function(poll: &'static KernelPoll) {
    SLEEP.get_or_init(|| poll);
}

pub(super) fn sleep_function() -> Option<KernelPoll> {
    SLEEP.get().copied()
}

pub type Spin = spin::Spin<ThisThread>;

/// Keeps the history of spinning in a thread-local.
pub enum ThisThread {}

// A forked child inherits these, so `ThreadWaker::of_this_thread` replaces a waker that is its parent's.
thread_local! {
    static HISTORY: SpinHistory = SpinHistory::default();
    static WAKER: RefCell<ThreadWakerSlot> = const { RefCell::new(ThreadWakerSlot(None)) };
}

impl HistoryStore for ThisThread {
    #[inline]
    fn with<T>(work: impl FnOnce(&SpinHistory) -> T) -> T {
        HISTORY.with(work)
    }
}

/// How other threads wake this one.
struct ThreadWaker {
    event_fd: EventFd,
    process: ForkGeneration,
}

struct ThreadWakerSlot(Option<Arc<ThreadWaker>>);

/// A forked child leaves its parent's eventfd alone: the child may have given that fd to another file.
impl Drop for ThreadWakerSlot {
    fn drop(&mut self) {
        std::mem::forget(self.0.take_if(|own| !own.process.is_current()));
    }
}

impl ThreadWaker {
    fn of_this_thread() -> Option<Arc<Self>> {
        let find = |place: &RefCell<ThreadWakerSlot>| {
            let mut place = place.try_borrow_mut().ok()?;
            if !place.0.as_ref().is_some_and(|own| own.process.is_current()) {
                let (event_fd, process) = (EventFd::new().ok()?, ForkGeneration::current());
                *place = ThreadWakerSlot(Some(Arc::new(Self { event_fd, process })));
            }
            place.0.clone()
        };
        WAKER.try_with(find).ok()?
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.event_fd.signal();
    }
}

/// What a wait can watch.
#[derive(Clone, Copy)]
pub enum PollSource<'a> {
    Socket(&'a SharedSocket),
    Descriptor(BorrowedFd<'a>),
}

/// One socket or fd of a [`poll_entries`], as a `pollfd` is.
#[derive(Clone)]
pub struct PollEntry<'a> {
    source: PollSource<'a>,
    interest: PollFlags,
    pub ready: PollFlags,
}

impl<'a> PollEntry<'a> {
    pub fn new(source: PollSource<'a>, interest: PollFlags) -> Self {
        Self {
            source,
            interest,
            ready: PollFlags::empty(),
        }
    }

    fn socket(&self) -> Option<&'a SharedSocket> {
        match self.source {
            PollSource::Socket(socket) => Some(socket),
            PollSource::Descriptor(_) => None,
        }
    }

    fn for_kernel(&self) -> Option<PollFd<'a>> {
        match self.source {
            PollSource::Descriptor(fd) => Some(PollFd::from_borrowed_fd(fd, self.interest)),
            PollSource::Socket(_) => None,
        }
    }
}

/// A program's interest in a socket, in the flags that a socket gives.
pub fn to_socket_flags(interest: PollFlags) -> PollFlags {
    let mut flags = interest - MAPPED_ROOM - SEND_ROOM;
    for (event, twin) in TWINS {
        flags.set(event, interest.intersects(event | twin));
    }
    flags
}

/// What a socket has, in the flags that the program asked with.
pub fn from_socket_flags(mut ready: PollFlags, interest: PollFlags) -> PollFlags {
    for (event, twin) in TWINS {
        ready.set(twin, ready.contains(event));
    }
    ready & (interest | PollFlags::HUP | PollFlags::ERR)
}

/// As `poll` does. Returns how many entries are ready.
pub fn poll_entries(entries: &mut [PollEntry<'_>], mut deadline: Deadline) -> Result<usize> {
    let sockets = entries.iter().filter_map(PollEntry::socket).count();
    let mut spin: Option<Spin> = None;
    loop {
        let (mut limit, mut rings) = (None, 0);
        for entry in entries.iter_mut() {
            let Some(socket) = entry.socket() else {
                continue;
            };
            let Ok(mut state) = socket.lock() else {
                entry.ready = PollFlags::ERR | PollFlags::HUP;
                continue;
            };
            let ready = state.readiness(to_socket_flags(entry.interest));
            entry.ready = from_socket_flags(ready, entry.interest);
            limit = limit.max(state.options.spin_nanos());
            rings += usize::from(state.is_open());
        }
        if sockets < entries.len() {
            poll_fds(entries)?;
        }
        let is_ready = |entry: &&PollEntry<'_>| !entry.ready.is_empty();
        let ready = entries.iter().filter(is_ready).count();
        if ready > 0 {
            spin.inspect(Spin::record_success);
            return Ok(ready);
        }
        let left = deadline.left();
        if left == Some(0) {
            return Ok(0);
        }
        let spin = spin.get_or_insert_with(|| Spin::with_limit(limit));
        if rings == 0 || !spin.spin_once_over(rings) {
            let mut narrowed = entries.to_vec();
            for entry in narrowed.iter_mut().filter(|entry| entry.socket().is_some()) {
                entry.interest = to_socket_flags(entry.interest);
            }
            sleep(&narrowed, left)?;
        }
    }
}

fn poll_fds(entries: &mut [PollEntry<'_>]) -> Result<()> {
    let mut watched: Vec<_> = entries.iter().filter_map(PollEntry::for_kernel).collect();
    rustix::event::poll(&mut watched, Some(&clock::to_timespec(0)))?;
    let descriptors = entries.iter_mut().filter(|entry| entry.socket().is_none());
    descriptors
        .zip(watched)
        .for_each(|(entry, answer)| entry.ready = answer.revents());
    Ok(())
}

/// The sockets that have a thread's waker, and their doorbells.
struct Parked<'a> {
    waiter: WaiterId,
    sockets: Vec<(&'a SharedSocket, Option<Arc<Descriptor>>)>,
}

/// Sockets are left to unpark only if the thread was cancelled in its sleep.
impl Drop for Parked<'_> {
    fn drop(&mut self) {
        for (socket, _) in &self.sockets {
            socket.unpark(self.waiter);
        }
    }
}

/// Sleeps unless an entry is ready. The sleep may end for no reason, and does not say which entry is ready.
pub(super) fn sleep(entries: &[PollEntry<'_>], timeout: Option<Nanos>) -> Result<()> {
    let (waiter, own_waker) = (WaiterId::unique(), ThreadWaker::of_this_thread());
    let waker = (own_waker.clone()).map_or_else(|| Waker::noop().clone(), Waker::from);
    let period = own_waker.is_none().then_some(FALLBACK_POLL_PERIOD);
    let timeout = timeout.into_iter().chain(period).min();
    let sockets = Vec::new();
    let mut parked = Parked { waiter, sockets };
    let may_sleep = entries.iter().all(|entry| {
        let Some(socket) = entry.socket() else {
            return true;
        };
        socket.lock().is_ok_and(|mut state| {
            parked.sockets.push((socket, state.doorbell().cloned()));
            state.park(waiter, entry.interest, &waker)
        })
    });

    let doorbells = parked.sockets.iter().flat_map(|(_, doorbell)| doorbell);
    let wakers = doorbells.chain(own_waker.iter().map(|own| own.event_fd.descriptor()));
    let mut watched: Vec<_> = (wakers.map(|fd| PollFd::new(fd, PollFlags::IN)))
        .chain(entries.iter().filter_map(PollEntry::for_kernel))
        .collect();
    let poll = sleep_function().unwrap_or(rustix::event::poll);
    let slept = match may_sleep {
        true => poll(&mut watched, timeout.map(clock::to_timespec).as_ref()),
        false => Ok(0),
    };

    let mut rung = watched.iter().map(|entry| !entry.revents().is_empty());
    for (socket, doorbell) in &parked.sockets {
        let has_rung = doorbell.is_some() && rung.next() == Some(true);
        if let Ok(mut state) = socket.lock() {
            state.unpark(waiter);
            if has_rung {
                state.answer_doorbell();
            }
        }
    }
    if let Some(own) = own_waker.as_ref().filter(|_| rung.next() == Some(true)) {
        own.event_fd.clear();
    }
    parked.sockets.clear();
    slept.map(drop)
}
