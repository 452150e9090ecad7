//! A native socket behind a lock, which any thread may use. Unlocking it acts on the socket's events,
//! and wakes the waiters whose turn has come.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;

use rsocket_sys::generation::ForkGeneration;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::process::{inherited_error, lock};
use super::service::{self, SocketTask};
use super::waiters::{WaitFilter, WaiterId, Waiters};
use crate::engine::native::{Attempt, NativeSocket, Options, Result, SocketEvent, UnreadBytes};
use crate::engine::schedule::{TaskContext, TaskId};
use crate::engine::wait::retry::retry_until;

pub struct SharedSocket {
    /// A forked child never waits for the lock, which may have been held at the fork.
    process: ForkGeneration,
    handles: AtomicUsize,
    /// The standard library's lock has no global table for a fork to catch half-changed.
    state: Mutex<SocketState>,
}

/// All that a socket's lock guards. It dereferences to the native socket.
pub struct SocketState {
    socket: NativeSocket,
    waiters: Waiters,
    pub(super) owner: Weak<SharedSocket>,
}

/// A socket's state while it is locked.
pub struct SocketGuard<'a>(Option<MutexGuard<'a, SocketState>>);

/// Keeps a socket open. Dropping the last handle closes it.
pub struct SocketHandle {
    socket: Arc<SharedSocket>,
    waits_to_close: AtomicBool,
}

impl SocketHandle {
    pub fn new(options: Options) -> Result<Self> {
        Self::wrap(NativeSocket::new(options))
    }

    fn wrap(socket: NativeSocket) -> Result<Self> {
        let process = ForkGeneration::current();
        let handle = Self::to(Arc::new_cyclic(|owner| SharedSocket {
            process,
            handles: AtomicUsize::new(1),
            state: Mutex::new(SocketState {
                socket,
                waiters: Waiters::default(),
                owner: owner.clone(),
            }),
        }));
        handle.lock()?.handle_events()?;
        Ok(handle)
    }

    fn to(socket: Arc<SharedSocket>) -> Self {
        Self {
            socket,
            waits_to_close: AtomicBool::new(true),
        }
    }

    /// If this turns out to be the last handle, dropping it leaves the close to the service thread.
    pub fn drop_without_waiting(&self) {
        self.waits_to_close.store(false, Relaxed);
    }

    /// A clone of this keeps the socket's memory, but does not keep the socket open.
    pub fn socket(&self) -> &Arc<SharedSocket> {
        &self.socket
    }
}

impl Clone for SocketHandle {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self::to(Arc::clone(&self.socket))
    }
}

impl Deref for SocketHandle {
    type Target = SharedSocket;

    #[inline]
    fn deref(&self) -> &SharedSocket {
        &self.socket
    }
}

impl Drop for SocketHandle {
    fn drop(&mut self) {
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            self.close(UnreadBytes::Reset, self.waits_to_close.load(Relaxed));
        }
    }
}

impl SharedSocket {
    /// Differs from that of every other socket that is still in memory.
    pub(super) fn id(&self) -> TaskId {
        std::ptr::from_ref(self).addr()
    }

    /// Fails only in a forked child.
    #[inline]
    pub fn lock(&self) -> Result<SocketGuard<'_>> {
        if !self.process.is_current() {
            return Err(inherited_error());
        }
        Ok(SocketGuard(Some(lock(&self.state))))
    }

    /// Takes back a waiter's waker. A forked child has none to take.
    pub fn unpark(&self, id: WaiterId) {
        if let Ok(mut state) = self.lock() {
            state.unpark(id);
        }
    }

    /// Closes the socket for every handle. If it `waits`, this returns once the peer's NIC has all that was sent.
    pub fn close(&self, unread: UnreadBytes, waits: bool) {
        let Ok(mut state) = self.lock() else {
            if let Ok(mut state) = self.state.try_lock() {
                state.detach_from_parent();
            }
            return;
        };
        let is_first = !state.is_closed();
        state.socket.close(unread);
        state.wake_all();
        drop(state);
        if waits && is_first {
            retry_until(|| self.lock().map_or(true, |mut state| state.advance_close()));
        }
    }
}

impl SocketTask for SharedSocket {
    fn step(&self, context: &mut TaskContext<'_>) -> bool {
        self.lock().is_ok_and(|mut state| {
            let needs_more = state.socket.step(context);
            if !needs_more {
                // Under the socket's lock, so that no request for service comes in between.
                service::unregister(self.id());
            }
            needs_more
        })
    }

    fn try_with(&self, work: fn(&mut NativeSocket) -> bool) -> Option<bool> {
        let mut state = SocketGuard(Some(self.state.try_lock().ok()?));
        Some(work(&mut state))
    }
}

impl SocketState {
    /// Fails if the socket needs the service thread, and none can be started.
    fn handle_events(&mut self) -> Result<()> {
        let mut served = Ok(());
        for event in self.socket.take_events() {
            match event {
                // The waiters have yet to learn of the doorbell.
                SocketEvent::Connected => self.wake_all(),
                SocketEvent::NeedsService => {
                    let owner = self.owner.upgrade().ok_or(Errno::BADF)?;
                    served = service::register(owner.id(), owner);
                }
                _ => {}
            }
        }
        self.socket.restore_binding();
        served
    }

    /// Undoes a `listen` or `connect` if there can be no service thread to carry it on.
    fn start_service(&mut self) -> Result<()> {
        (self.handle_events()).inspect_err(|_| self.socket.disconnect())
    }

    /// See [`NativeSocket::listen`].
    pub fn listen(&mut self, backlog: i32) -> Result<()> {
        self.socket.listen(backlog)?;
        self.start_service()
    }

    /// See [`NativeSocket::start_connect`].
    pub fn start_connect(&mut self, to: SocketAddr) -> Result<bool> {
        let is_first = self.socket.start_connect(to)?;
        self.start_service().map(|()| is_first)
    }

    /// See [`NativeSocket::try_accept`].
    pub fn try_accept(&mut self) -> Attempt<SocketHandle> {
        (self.socket.try_accept()).and_then(|socket| Attempt::Done(SocketHandle::wrap(socket)))
    }

    /// Polls, and gives the events that pass `filter`.
    #[inline]
    pub fn readiness(&mut self, filter: impl Into<WaitFilter>) -> PollFlags {
        self.socket.poll();
        filter.into().events_of(&self.socket)
    }

    /// Arms the doorbell and leaves `waker`, or returns false if an event passes `filter` already.
    /// A caller that is parked must watch [`NativeSocket::doorbell`] too.
    pub fn park(&mut self, id: WaiterId, filter: impl Into<WaitFilter>, waker: &Waker) -> bool {
        let filter = filter.into();
        self.socket.arm();
        let must_wait = filter.events_of(&self.socket).is_empty();
        if must_wait {
            self.waiters.insert(id, filter, waker);
            self.socket.counters.sleeps += 1;
        }
        must_wait
    }

    #[inline]
    pub fn unpark(&mut self, id: WaiterId) {
        self.waiters.remove(id);
    }

    /// Has every waiter poll the socket for itself.
    pub fn wake_all(&mut self) {
        self.waiters.wake_all();
    }

    /// For a waiter that has found the doorbell readable. Others may be watching that too, so it is
    /// armed again for them.
    pub fn answer_doorbell(&mut self) {
        self.socket.silence_doorbell();
        if self.waiters.has_parked() || self.socket.is_staging() {
            self.socket.arm();
        } else {
            self.socket.poll();
        }
    }
}

impl Deref for SocketState {
    type Target = NativeSocket;

    #[inline]
    fn deref(&self) -> &NativeSocket {
        &self.socket
    }
}

impl DerefMut for SocketState {
    #[inline]
    fn deref_mut(&mut self) -> &mut NativeSocket {
        &mut self.socket
    }
}

impl Deref for SocketGuard<'_> {
    type Target = SocketState;

    #[inline]
    fn deref(&self) -> &SocketState {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl DerefMut for SocketGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut SocketState {
        self.0.as_mut().expect("it is taken only when dropped")
    }
}

impl SocketGuard<'_> {
    /// A waker may own a task that owns this socket, so none is woken or dropped under the lock.
    #[inline(never)]
    fn unlock_and_wake(&mut self) {
        let state = &mut **self;
        if state.has_events() {
            // Only a socket that is new to the service thread can fail to get it.
            let _ = state.handle_events();
        }
        let (due, spent) = state.waiters.take_wakers(&state.socket);
        self.0 = None;
        drop(spent);
        due.into_iter().for_each(Waker::wake);
    }
}

impl Drop for SocketGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waiters.has_wakers() || self.has_events() {
            self.unlock_and_wake();
        }
    }
}
