//! One thread's wait for some sockets and descriptors, which keeps nothing from call to call.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};

use once_cell::race::OnceRef;
use rsocket_providers::Process;
use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, Deadline, MILLISECOND, Nanos};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Result;

use super::readiness::MAPPED_OUT;
use super::{Key, Socket};
use crate::engine::wait::bell::Bell;
use crate::engine::wait::spin::{self, History, Memory};

/// A thread that has no descriptor to be woken by looks this often.
const NAP: Nanos = 5 * MILLISECOND;

pub type KernelPoll = fn(&mut [PollFd<'_>], Option<&Timespec>) -> Result<usize>;

/// Set once, and never blocks.
static SLEEP: OnceRef<'static, KernelPoll> = OnceRef::new();

/// Has waits sleep in `poll`, which may unwind, since no lock is held. Only the first call counts.
#[inline]
pub fn sleep_with(poll: &'static KernelPoll) {
    SLEEP.get_or_init(|| poll);
}

pub(super) fn chosen_sleep() -> Option<KernelPoll> {
    SLEEP.get().copied()
}

pub type Spin = spin::Spin<ThisThread>;

pub enum ThisThread {}

// After a fork the child has the one thread's values, and `Sleeper::of_this_thread` sees to that.
thread_local! {
    static HISTORY: History = History::default();
    static SLEEPER: RefCell<Own> = const { RefCell::new(Own(None)) };
}

impl Memory for ThisThread {
    #[inline]
    fn with<T>(work: impl FnOnce(&History) -> T) -> T {
        HISTORY.with(work)
    }
}

/// How other threads wake this one.
struct Sleeper {
    bell: Bell,
    process: Process,
}

struct Own(Option<Arc<Sleeper>>);

/// A forked child leaves its parent's bell alone: it may have given that number to another file.
impl Drop for Own {
    fn drop(&mut self) {
        std::mem::forget(self.0.take_if(|sleeper| !sleeper.process.is_current()));
    }
}

impl Sleeper {
    fn of_this_thread() -> Option<Arc<Self>> {
        let find = |place: &RefCell<Own>| {
            let mut place = place.try_borrow_mut().ok()?;
            if !place.0.as_ref().is_some_and(|own| own.process.is_current()) {
                let (bell, process) = (Bell::new().ok()?, Process::current().ok()?);
                *place = Own(Some(Arc::new(Self { bell, process })));
            }
            place.0.clone()
        };
        SLEEPER.try_with(find).ok()?
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.bell.ring();
    }
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Socket(&'a Socket),
    Descriptor(BorrowedFd<'a>),
}

pub struct Entry<'a> {
    source: Source<'a>,
    interest: PollFlags,
    pub ready: PollFlags,
}

impl<'a> Entry<'a> {
    pub fn new(source: Source<'a>, interest: PollFlags) -> Self {
        Self {
            source,
            interest,
            ready: PollFlags::empty(),
        }
    }

    fn socket(&self) -> Option<&'a Socket> {
        match self.source {
            Source::Socket(socket) => Some(socket),
            Source::Descriptor(_) => None,
        }
    }

    fn for_kernel(&self) -> Option<PollFd<'a>> {
        match self.source {
            Source::Descriptor(fd) => Some(PollFd::from_borrowed_fd(fd, self.interest)),
            Source::Socket(_) => None,
        }
    }
}

/// A program's interest in a socket, in the flags that a socket gives.
pub fn to_socket_flags(interest: PollFlags) -> PollFlags {
    let mut flags = interest - MAPPED_OUT;
    flags.set(
        PollFlags::IN,
        interest.intersects(PollFlags::IN | PollFlags::RDNORM),
    );
    flags.set(
        PollFlags::OUT,
        interest.intersects(PollFlags::OUT | PollFlags::WRNORM),
    );
    flags
}

/// What a socket has, in the flags that the program asked with.
pub fn from_socket_flags(mut ready: PollFlags, interest: PollFlags) -> PollFlags {
    ready.set(PollFlags::RDNORM, ready.contains(PollFlags::IN));
    ready.set(PollFlags::WRNORM, ready.contains(PollFlags::OUT));
    ready & (interest | PollFlags::HUP | PollFlags::ERR)
}

/// As `poll` does. Returns how many entries are ready.
pub fn poll(entries: &mut [Entry<'_>], mut deadline: Deadline) -> Result<usize> {
    let sockets = entries.iter().filter_map(Entry::socket).count();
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
            rings += usize::from(state.open_stream().is_some());
        }
        if sockets < entries.len() {
            ask_kernel(entries)?;
        }
        let ready = entries
            .iter()
            .filter(|entry| !entry.ready.is_empty())
            .count();
        if ready > 0 {
            spin.inspect(Spin::paid);
            return Ok(ready);
        }
        let left = deadline.left();
        if left == Some(0) {
            return Ok(0);
        }
        let spin = spin.get_or_insert_with(|| Spin::with_limit(limit));
        if rings == 0 || !spin.again_over(rings) {
            let narrow = |entry: &Entry<'_>| match entry.source {
                Source::Socket(_) => to_socket_flags(entry.interest),
                Source::Descriptor(_) => entry.interest,
            };
            let narrowed = entries
                .iter()
                .map(|entry| Entry::new(entry.source, narrow(entry)));
            sleep(&narrowed.collect::<Vec<_>>(), left)?;
        }
    }
}

fn ask_kernel(entries: &mut [Entry<'_>]) -> Result<()> {
    let mut watched: Vec<_> = entries.iter().filter_map(Entry::for_kernel).collect();
    rustix::event::poll(&mut watched, Some(&clock::to_timespec(0)))?;
    let descriptors = entries.iter_mut().filter(|entry| entry.socket().is_none());
    descriptors
        .zip(watched)
        .for_each(|(entry, answer)| entry.ready = answer.revents());
    Ok(())
}

/// The sockets that have a thread's waker, and their doorbells.
struct Parked<'a> {
    key: Key,
    sockets: Vec<(&'a Socket, Option<Arc<Descriptor>>)>,
}

/// Some are left only if the thread was cancelled in its sleep.
impl Drop for Parked<'_> {
    fn drop(&mut self) {
        for (socket, _) in &self.sockets {
            if let Ok(mut state) = socket.lock() {
                state.unpark(self.key);
            }
        }
    }
}

/// Sleeps unless an entry is ready. It may wake for no reason, and does not say which is.
pub(super) fn sleep(entries: &[Entry<'_>], timeout: Option<Nanos>) -> Result<()> {
    let (key, sleeper) = (Key::unique(), Sleeper::of_this_thread());
    let (waker, timeout) = match &sleeper {
        Some(sleeper) => (Waker::from(Arc::clone(sleeper)), timeout),
        None => (
            Waker::noop().clone(),
            Some(timeout.map_or(NAP, |left| left.min(NAP))),
        ),
    };
    let sockets = Vec::new();
    let mut parked = Parked { key, sockets };
    let may_sleep = entries.iter().all(|entry| {
        let Some(socket) = entry.socket() else {
            return true;
        };
        socket.lock().is_ok_and(|mut state| {
            parked.sockets.push((socket, state.doorbell()));
            state.park(key, entry.interest, &waker)
        })
    });

    let doorbells = parked
        .sockets
        .iter()
        .filter_map(|(_, doorbell)| doorbell.as_ref());
    let bells = doorbells.chain(sleeper.as_ref().map(|sleeper| sleeper.bell.descriptor()));
    let mut watched: Vec<_> = (bells.map(|bell| PollFd::new(bell, PollFlags::IN)))
        .chain(entries.iter().filter_map(Entry::for_kernel))
        .collect();
    let poll = chosen_sleep().unwrap_or(rustix::event::poll);
    let slept = match may_sleep {
        true => poll(&mut watched, timeout.map(clock::to_timespec).as_ref()),
        false => Ok(0),
    };

    let mut rung = watched.iter().map(|bell| !bell.revents().is_empty());
    for (socket, doorbell) in &parked.sockets {
        let has_rung = doorbell.is_some() && rung.next() == Some(true);
        if let Ok(mut state) = socket.lock() {
            state.unpark(key);
            if has_rung {
                state.answer_doorbell();
            }
        }
    }
    if let Some(sleeper) = sleeper.as_ref().filter(|_| rung.next() == Some(true)) {
        sleeper.bell.silence();
    }
    parked.sockets.clear();
    slept.map(drop)
}
