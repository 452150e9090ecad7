//! The one thread, which exists while the process has a socket that listens, connects or is connected.
//!
//! It makes handshakes, finishes closes, notices a dead peer, link or device, grants credits that
//! the program is not granting, and copies staged writes. It blocks every signal. A forked child
//! starts with no sockets and no thread.

use std::collections::{BTreeSet, HashMap};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rsocket_cm::Id;
use rsocket_providers::PerProcess;
use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, MILLISECOND, Nanos, SECOND};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::thread::gettid;

use super::state::Stage;
use super::{Error, Key, Result, Socket, State, lock, sys};
use crate::engine::wait::bell::Bell;
use crate::engine::wait::settle::settle;

/// Every socket is looked at this often. On shared memory that makes no system call.
const TICK: Nanos = 250 * MILLISECOND;
const PROBE_PERIOD: Nanos = SECOND;
/// How long an exit waits for a lock that its own thread may hold, as in a signal handler.
const EXIT_PATIENCE: Nanos = 200 * MILLISECOND;
/// No socket has this key.
const BELL: u64 = 0;

/// Its lock comes after a socket's.
static DESK: PerProcess<Mutex<Desk>> = PerProcess::new();
/// The thread that has begun to end the process, or zero.
static EXITING: AtomicI32 = AtomicI32::new(0);

#[derive(Default)]
struct Desk {
    /// There is one while the thread runs.
    bell: Option<Arc<Bell>>,
    sockets: HashMap<Key, Arc<Socket>>,
    nudged: Vec<Key>,
}

/// What the service remembers of one socket.
#[derive(Default)]
pub struct Care {
    probed_at: Nanos,
    /// How soon it comes back to grant credits, if sooner than a tick.
    credit_pause: Option<Nanos>,
}

/// What one socket wants to be woken by.
pub struct Agenda<'a> {
    epoll: &'a Descriptor,
    timers: &'a mut BTreeSet<(Nanos, Key)>,
    key: Key,
    now: Nanos,
    /// It was woken by a descriptor or by the program, and not merely by time.
    has_news: bool,
}

impl Agenda<'_> {
    pub fn watch(&mut self, id: &Id) {
        if let Some(deadline) = id.deadline() {
            let left = deadline.saturating_duration_since(Instant::now());
            self.wake_after(left.as_nanos().min(TICK.into()) as Nanos);
        }
        // If it fails, the next tick serves.
        let _ = id.watch(self.epoll, self.key.0);
    }

    pub fn wake_after(&mut self, pause: Nanos) {
        if pause < TICK {
            // Timers fall together, so that a socket never has more than a few.
            let time = (self.now + pause) / MILLISECOND * MILLISECOND;
            self.timers.insert((time, self.key));
        }
    }

    /// On shared memory, where the doorbell is the id's descriptor, this takes the place of `watch`.
    fn listen_to(&self, doorbell: &Descriptor) {
        let (data, flags) = (
            EventData::new_u64(self.key.0),
            EventFlags::IN | EventFlags::ONESHOT,
        );
        if epoll::modify(self.epoll, doorbell, data, flags).is_err() {
            let _ = epoll::add(self.epoll, doorbell, data, flags);
        }
    }
}

impl State {
    /// Has the service look at the socket soon, and from then on.
    pub(super) fn call_service(&mut self) -> Result<()> {
        let socket = self.socket.upgrade().ok_or(Errno::BADF)?;
        let place = DESK.get()?;
        let mut desk = lock(place);
        if desk.bell.is_none() {
            desk.bell = Some(start(place)?);
        }
        desk.nudged.push(socket.key);
        desk.sockets.insert(socket.key, socket);
        desk.bell.iter().for_each(|bell| bell.ring());
        Ok(())
    }

    /// As [`Self::call_service`], for a socket that it serves already, which cannot fail.
    pub(super) fn nudge_service(&mut self) {
        let _ = self.call_service();
    }

    /// Returns whether the service is still needed.
    fn tend(&mut self, agenda: &mut Agenda<'_>) -> bool {
        if matches!(self.stage, Stage::Connecting(_)) {
            self.advance_dial();
            agenda.has_news = true;
        }
        self.tend_open(agenda);
        if !self.go_on_leaving() {
            agenda.wake_after(MILLISECOND);
            return true;
        }
        match (&mut self.stage, &mut self.stream) {
            (Stage::Listening(backlog), _) => backlog.tend(agenda, &self.options),
            (Stage::Connecting(dial), _) => dial.id().into_iter().for_each(|id| agenda.watch(id)),
            (Stage::Open, _) => {}
            (Stage::Over, Some(stream)) if stream.is_on_nic() => {
                stream.attend();
                self.release_stream();
            }
            _ => return false,
        }
        true
    }

    fn tend_open(&mut self, agenda: &mut Agenda<'_>) {
        let probes = agenda.now - self.care.probed_at >= PROBE_PERIOD;
        let Some(stream) = self.open_stream() else {
            return;
        };
        let (before, credits) = (stream.inbound().messages(), stream.plan().geometry.credits);
        stream.poll();
        // So many at once mean a sender that waits for credits, and a program that makes no call.
        let is_neglected = stream.inbound().messages().wrapping_sub(before) >= credits / 4;
        if stream.is_staging() {
            self.answer_doorbell();
            self.doorbell()
                .inspect(|doorbell| agenda.listen_to(doorbell));
        } else if agenda.has_news || probes && stream.is_on_nic() {
            stream.attend();
            agenda.watch(stream.id());
            if probes {
                stream.probe();
                self.care.probed_at = agenda.now;
            }
        }
        self.notice_end();
        let slower = self.care.credit_pause.map(|pause| 2 * pause);
        self.care.credit_pause = is_neglected
            .then_some(MILLISECOND)
            .or(slower)
            .filter(|&pause| pause < TICK);
        self.care
            .credit_pause
            .inspect(|&pause| agenda.wake_after(pause));
    }
}

fn start(desk: &'static Mutex<Desk>) -> Result<Arc<Bell>> {
    let epoll = Descriptor::transient(epoll::create(epoll::CreateFlags::CLOEXEC)?);
    let bell = Arc::new(Bell::new()?);
    let flags = EventFlags::IN | EventFlags::ET;
    epoll::add(&epoll, bell.descriptor(), EventData::new_u64(BELL), flags)?;
    sys::at_exit(&(finish_at_exit as fn()));
    sys::spawn_without_signals(move || serve(desk, &epoll)).map_err(|error| {
        let errno = Errno::from_io_error(&error).filter(|&errno| errno != Errno::AGAIN);
        Error::caused(
            errno.unwrap_or(Errno::NOMEM),
            format_args!("no thread can be started ({error})"),
        )
    })?;
    Ok(bell)
}

fn serve(desk: &Mutex<Desk>, epoll: &Descriptor) {
    let (mut timers, mut woken) = (BTreeSet::new(), Vec::new());
    let mut next_tick = clock::now() + TICK;
    loop {
        let now = clock::now();
        let mut due: Vec<Key> = (timers.extract_if(..(now + 1, Key(0)), |_| true))
            .map(|(_, key)| key)
            .collect();
        let mut place = lock(desk);
        if now >= next_tick {
            if place.sockets.is_empty() {
                *place = Desk::default();
                return;
            }
            (due, next_tick) = (place.sockets.keys().copied().collect(), now + TICK);
        }
        woken.append(&mut place.nudged);
        woken.sort_unstable();
        woken.dedup();
        let visits =
            (woken.drain(..).map(|key| (key, true))).chain(due.into_iter().map(|key| (key, false)));
        let visits: Vec<_> = visits
            .filter_map(|(key, has_news)| Some((Arc::clone(place.sockets.get(&key)?), has_news)))
            .collect();
        drop(place);

        for (socket, has_news) in visits {
            let (timers, key) = (&mut timers, socket.key);
            let mut agenda = Agenda {
                epoll,
                timers,
                key,
                now,
                has_news,
            };
            // It leaves under its own lock, so that no call for service comes in between.
            if let Ok(mut state) = socket.lock()
                && !state.tend(&mut agenda)
            {
                lock(desk).sockets.remove(&key);
            }
        }

        let until = timers
            .first()
            .map_or(next_tick, |&(time, _)| next_tick.min(time));
        let timeout = until
            .saturating_sub(clock::now())
            .next_multiple_of(MILLISECOND);
        let (mut space, timeout) = ([MaybeUninit::uninit(); 64], clock::to_timespec(timeout));
        match epoll::wait(epoll, &mut space, Some(&timeout)) {
            Ok((ready, _)) => woken.extend(ready.iter().map(|event| Key(event.data.u64()))),
            Err(Errno::INTR) => {}
            // The program has closed a descriptor that was not its own.
            Err(_) => _ = rustix::thread::nanosleep(&timeout),
        }
    }
}

/// To other threads, a socket that an exit has shut down must look idle until the process ends.
#[cold]
pub fn is_another_thread_exiting() -> bool {
    let exiting = EXITING.load(Relaxed);
    exiting != 0 && exiting != gettid().as_raw_nonzero().get()
}

/// The kernel would deliver the last bytes of a TCP socket that is still open, and end its stream.
fn finish_at_exit() {
    let Ok(desk) = DESK.get() else { return };
    EXITING.store(gettid().as_raw_nonzero().get(), Relaxed);
    let give_up = clock::now() + EXIT_PATIENCE;
    let mut sockets = Vec::new();
    settle(|| {
        let copied = desk
            .try_lock()
            .map(|desk| sockets.extend(desk.sockets.values().cloned()));
        copied.is_ok() || clock::now() > give_up
    });
    settle(|| {
        sockets.retain(|socket| match socket.try_lock() {
            Some(mut state) => !state.prepare_for_exit(),
            None => clock::now() <= give_up,
        });
        sockets.is_empty()
    });
}
