//! A native socket that any thread may use: what the Rust, tokio and C interfaces have in common.
//!
//! Each call is made of *attempts*, which hold the socket's lock and never wait. Between attempts a
//! caller spins, or leaves a waker with the socket and listens to its doorbell. One thread in the
//! process, the *service*, does what cannot wait for the program's next call.

mod backlog;
mod blocking;
mod counters;
mod ending;
mod error;
mod mapping;
mod options;
mod poll;
mod readiness;
mod service;
mod set;
mod setup;
mod state;
mod sys;
mod transfer;

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use blocking::{Attempt, Patience, Receive};
pub use counters::Counters;
pub use ending::Parting;
pub use error::{Error, Result};
pub use options::{MAPPING_SLOTS, Options};
pub use poll::{Entry, KernelPoll, Source, poll, sleep_with};
use rsocket_providers::Process;
use rustix::io::Errno;
pub use set::{Set, Trigger, Watch};
pub use state::State;

/// Names a socket, or something that waits for one. No two are alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

impl Key {
    pub fn unique() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }
}

pub struct Socket {
    key: Key,
    /// A forked child never takes the lock, which may have been held at the fork.
    process: Process,
    handles: AtomicUsize,
    /// The standard library's, which has no global table for a fork to catch half-changed.
    state: Mutex<State>,
}

/// Shares a socket. Dropping the last one closes it.
pub struct Handle {
    socket: Arc<Socket>,
    waits_to_close: AtomicBool,
}

/// A socket's state. Unlocking it wakes the waiters whose turn has come.
pub struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Handle {
    pub fn new(options: Options) -> Result<Self> {
        let process = Process::current()?;
        Ok(Self::of(Arc::new_cyclic(|socket| Socket {
            key: Key::unique(),
            process,
            handles: AtomicUsize::new(1),
            state: Mutex::new(State::new(options, socket.clone())),
        })))
    }

    fn of(socket: Arc<Socket>) -> Self {
        Self {
            socket,
            waits_to_close: AtomicBool::new(true),
        }
    }

    /// If this turns out to be the last handle, the service finishes the close.
    pub fn drop_without_waiting(&self) {
        self.waits_to_close.store(false, Relaxed);
    }

    /// Keeps the socket's memory, but does not keep it open.
    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self::of(Arc::clone(&self.socket))
    }
}

impl Deref for Handle {
    type Target = Socket;

    #[inline]
    fn deref(&self) -> &Socket {
        &self.socket
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            match self.waits_to_close.load(Relaxed) {
                true => self.close(Parting::AsTcp),
                false => self.start_closing(Parting::AsTcp),
            }
        }
    }
}

impl Socket {
    pub fn key(&self) -> Key {
        self.key
    }

    /// Fails only in a forked child.
    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>> {
        if !self.process.is_current() {
            return Err(Error::inherited());
        }
        Ok(Locked(Some(lock(&self.state))))
    }

    fn try_lock(&self) -> Option<Locked<'_>> {
        self.state.try_lock().ok().map(Some).map(Locked)
    }
}

/// Nothing that a user supplies runs under these locks, so poison tells nothing new.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Error {
    #[cold]
    fn inherited() -> Self {
        let cause = "it was made before a fork, and only the parent can use it";
        Self::caused(Errno::CONNABORTED, cause)
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("it is taken only when dropped")
    }
}

impl Locked<'_> {
    /// A waker may own a task that owns this socket, so none is woken or dropped under the lock.
    #[inline(never)]
    fn unlock_and_wake(&mut self) {
        let (due, spent) = self.take_wakers();
        self.0 = None;
        drop(spent);
        due.into_iter().for_each(std::task::Waker::wake);
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_wakers() {
            self.unlock_and_wake();
        }
    }
}
