//! The APIs' service thread, which exists while the process has a socket that listens, connects or is connected.
//!
//! The thread takes each socket's [step](NativeSocket::step), and blocks every signal. A forked child
//! starts with no sockets and no thread. This file also ends the open sockets as the process exits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rsocket_sys::clock::{self, MILLISECOND, Nanos};
use rsocket_sys::per_process::PerProcess;
use rsocket_sys::thread::without_signals;
use rustix::io::Errno;

use super::process::{self, lock};
use crate::engine::native::{Error, NativeSocket, Result};
use crate::engine::schedule::{Reactor, Schedule, TaskContext, TaskId};
use crate::engine::wait::retry::retry_until;

/// Every socket takes a step this often. On shared memory that makes no system call.
const TICK: Nanos = 250 * MILLISECOND;
/// How long an exit waits for a lock that its own thread may hold, as in a signal handler.
const EXIT_LOCK_TIMEOUT: Nanos = 200 * MILLISECOND;

/// A socket, as the service thread sees it.
pub trait SocketTask: Send + Sync {
    /// Returns whether the socket needs another step. If not, it has called [`unregister`].
    fn step(&self, context: &mut TaskContext<'_>) -> bool;

    /// Runs `work` on the socket, or gives `None` if the socket is locked.
    fn try_with(&self, work: fn(&mut NativeSocket) -> bool) -> Option<bool>;
}

/// This lock comes after a socket's.
static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

#[derive(Default)]
struct Registry {
    /// There is one while the thread runs.
    reactor: Option<Arc<Reactor>>,
    sockets: HashMap<TaskId, Arc<dyn SocketTask>>,
    /// The sockets that have asked for a step since the thread's last turn.
    woken: Vec<TaskId>,
}

/// Has the socket take a step soon, and from then on. Starts the thread if there is none.
pub fn register(id: TaskId, socket: Arc<dyn SocketTask>) -> Result<()> {
    let shared = REGISTRY.get();
    let mut registry = lock(shared);
    if registry.reactor.is_none() {
        registry.reactor = Some(start_thread(shared)?);
    }
    registry.woken.push(id);
    registry.sockets.insert(id, socket);
    (registry.reactor.iter()).for_each(|reactor| reactor.waker.signal());
    Ok(())
}

pub fn unregister(id: TaskId) {
    lock(REGISTRY.get()).sockets.remove(&id);
}

fn start_thread(registry: &'static Mutex<Registry>) -> Result<Arc<Reactor>> {
    let reactor = Arc::new(Reactor::new()?);
    let own = Arc::clone(&reactor);
    process::at_exit(&(finish_at_exit as fn()));
    let builder = std::thread::Builder::new().name("rsocket".into());
    without_signals(|| builder.spawn(move || serve(registry, &own))).map_err(|error| {
        let errno = Errno::from_io_error(&error).filter(|&errno| errno != Errno::AGAIN);
        let cause = format_args!("no thread can be started ({error})");
        Error::caused(errno.unwrap_or(Errno::NOMEM), cause)
    })?;
    Ok(reactor)
}

fn serve(shared: &Mutex<Registry>, reactor: &Reactor) {
    let mut schedule = Schedule::new(TICK);
    let mut was_idle = false;
    loop {
        let mut registry = lock(shared);
        if was_idle && registry.woken.is_empty() {
            *registry = Registry::default();
            return;
        }
        for id in std::mem::take(&mut registry.woken) {
            if let Some(socket) = registry.sockets.get(&id) {
                schedule.insert(id, Arc::clone(socket));
            }
        }
        drop(registry);
        let due = schedule.run(reactor, |socket, context| socket.step(context));
        // The thread outlasts its last socket by a tick, to spare a program that reconnects a new one.
        let woken = reactor.sleep_until(due.unwrap_or(clock::now() + TICK));
        was_idle = due.is_none() && woken.is_empty();
        woken.into_iter().for_each(|id| schedule.wake(id));
    }
}

/// Delivers the last bytes of each socket that is still open, and ends its stream, as TCP's kernel would.
fn finish_at_exit() {
    let registry = REGISTRY.get();
    let deadline = clock::now() + EXIT_LOCK_TIMEOUT;
    let mut sockets = Vec::new();
    retry_until(|| {
        let registry = registry.try_lock();
        let copied = registry.map(|registry| sockets.extend(registry.sockets.values().cloned()));
        copied.is_ok() || clock::now() > deadline
    });
    let finish_all = |work: fn(&mut NativeSocket) -> bool| {
        let mut left = sockets.clone();
        retry_until(|| {
            left.retain(|socket| !socket.try_with(work).unwrap_or(clock::now() > deadline));
            left.is_empty()
        });
    };
    // Every socket is told first, since one may be the peer of another.
    finish_all(|socket| {
        socket.note_exit();
        true
    });
    finish_all(NativeSocket::shut_down_for_exit);
}
