//! How a task waits for a socket: by yielding for a while, and then through the I/O driver.
//!
//! The driver watches the socket's *doorbell*, the fd of its completion channel.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::{fmt, io};

use rsocket_core::engine::api::{SharedSocket, SocketHandle, SocketState, WaiterId};
use rsocket_core::engine::native::Attempt;
use rsocket_sys::Descriptor;
use rsocket_sys::clock::Nanos;
use rustix::event::PollFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{coop, yield_now};

use super::spin::{self, Spin};

/// Defines methods that call their namesakes of the blocking socket in `self.io`, which is a `$blocking`.
macro_rules! forward {
    ($blocking:ident: $($name:ident($($argument:ident: $type:ty)?) -> $result:ty;)+) => {$(
        #[doc = concat!("As [`crate::", stringify!($blocking), "::", stringify!($name), "`].")]
        pub fn $name(&self $(, $argument: $type)?) -> $result {
            self.io.blocking.$name($($argument)?)
        }
    )+};
}
pub(super) use forward;

/// A [`crate::Stream`] or a [`crate::Listener`] whose doorbell is registered with a runtime's I/O driver.
pub struct Registered<P> {
    /// A socket that is not connected has no doorbell, and the service thread wakes its tasks.
    doorbell: Option<AsyncFd<Doorbell>>,
    /// The driver keeps one waker for a descriptor, and several tasks may be waiting.
    wakes_all: Waker,
    pub blocking: P,
    /// The socket inside `blocking`.
    socket: Arc<SharedSocket>,
}

// As tokio's own sockets are, whatever the runtime's handle holds.
impl<P> UnwindSafe for Registered<P> {}
impl<P> RefUnwindSafe for Registered<P> {}

/// Wakes every task that is parked on a socket.
struct WakeAll(Weak<SharedSocket>);

impl Wake for WakeAll {
    fn wake(self: Arc<Self>) {
        if let Some(socket) = self.0.upgrade()
            && let Ok(mut state) = socket.lock()
        {
            state.wake_all();
        }
    }
}

impl<P> Registered<P> {
    /// `wrap` makes the blocking stream or listener. Dropping that will not wait for the close.
    pub fn new(handle: SocketHandle, wrap: fn(SocketHandle) -> P) -> io::Result<Self> {
        let mut registered = Self::without_doorbell(handle, wrap);
        registered.find_doorbell()?;
        Ok(registered)
    }

    pub fn without_doorbell(handle: SocketHandle, wrap: fn(SocketHandle) -> P) -> Self {
        handle.drop_without_waiting();
        Self {
            doorbell: None,
            wakes_all: Arc::new(WakeAll(Arc::downgrade(handle.socket()))).into(),
            socket: Arc::clone(handle.socket()),
            blocking: wrap(handle),
        }
    }

    pub fn find_doorbell(&mut self) -> io::Result<()> {
        let doorbell = self.socket.lock()?.doorbell().cloned();
        self.doorbell = doorbell.map(register).transpose()?;
        Ok(())
    }

    /// Repeats `attempt`, which is blocked only while the socket lacks `interest`.
    pub async fn retry<T>(
        &self,
        interest: PollFlags,
        mut attempt: impl FnMut(&mut SocketState) -> Attempt<T>,
    ) -> io::Result<T> {
        struct UnparkOnDrop<'a, P>(Wait, &'a Registered<P>);
        impl<P> Drop for UnparkOnDrop<'_, P> {
            fn drop(&mut self) {
                self.0.leave(self.1);
            }
        }
        let mut wait = UnparkOnDrop(Wait::new(), self);
        poll_fn(|cx| wait.0.poll(self, cx, interest, &mut attempt)).await
    }

    /// Returns whether the doorbell had rung. If not, it will wake every task that is parked.
    fn answer_doorbell(&self) -> io::Result<bool> {
        let mut all = Context::from_waker(&self.wakes_all);
        let Some(Poll::Ready(rung)) =
            (self.doorbell.as_ref()).map(|fd| fd.poll_read_ready(&mut all))
        else {
            return Ok(false);
        };
        rung?.clear_ready();
        self.socket.lock()?.answer_doorbell();
        Ok(true)
    }
}

/// The doorbell's fd, or a copy of it. A copy is closed first, since only the original is checked for what the peer has left in it.
struct Doorbell {
    copy: Option<Descriptor>,
    original: Arc<Descriptor>,
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.copy.as_ref().unwrap_or(&self.original).as_raw_fd()
    }
}

/// A runtime takes a descriptor once, and a clone of the stream may have given it this one.
fn register(doorbell: Arc<Descriptor>) -> io::Result<AsyncFd<Doorbell>> {
    let attempt = |copy| {
        let original = Arc::clone(&doorbell);
        // SAFETY: a `Descriptor` owns its fd, and closes it only when dropped.
        Ok(unsafe {
            AsyncFd::register_with_interest(Doorbell { copy, original }, Interest::READABLE)
        }?)
    };
    let first: io::Result<_> = attempt(None);
    match first {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt(Some(
            Descriptor::transient(doorbell.as_fd().try_clone_to_owned()?),
        )),
        other => other,
    }
}

impl<P: fmt::Debug> fmt::Debug for Registered<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.blocking.fmt(f)
    }
}

#[derive(Clone, Copy, Debug)]
enum WaitPhase {
    Idle,
    Spinning(Spin),
    Parked,
}

/// One task's place among a socket's waiters.
#[derive(Debug)]
pub struct Wait {
    id: WaiterId,
    phase: WaitPhase,
}

impl Wait {
    pub fn new() -> Self {
        Self {
            id: WaiterId::unique(),
            phase: WaitPhase::Idle,
        }
    }

    /// An attempt's bytes move only in a poll that is ready, which is what makes this cancel-safe.
    #[inline]
    pub fn poll<P, T>(
        &mut self,
        on: &Registered<P>,
        cx: &mut Context<'_>,
        interest: PollFlags,
        mut attempt: impl FnMut(&mut SocketState) -> Attempt<T>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        loop {
            let mut state = on.socket.lock()?;
            if let WaitPhase::Parked = self.phase {
                state.unpark(self.id);
            }
            if let Attempt::Done(result) = attempt(&mut state) {
                if let WaitPhase::Spinning(spin) =
                    std::mem::replace(&mut self.phase, WaitPhase::Idle)
                {
                    spin.record_success();
                }
                spin::count_call();
                budget.made_progress();
                return Poll::Ready(Ok(result?));
            }
            if on.doorbell.is_some() && self.spins(state.options.spin_nanos()) {
                drop(state);
                // The task is woken once the runtime has run its others and asked its driver.
                let _ = pin!(yield_now()).poll(cx);
                return Poll::Pending;
            }
            self.phase = WaitPhase::Parked;
            let is_parked = state.park(self.id, interest, cx.waker());
            let listens = state.doorbell().is_some();
            drop(state);
            if is_parked && !(listens && on.answer_doorbell()?) {
                return Poll::Pending;
            }
        }
    }

    #[inline]
    fn spins(&mut self, chosen: Option<Nanos>) -> bool {
        match &mut self.phase {
            WaitPhase::Idle => {
                self.phase = Spin::start(chosen).map_or(WaitPhase::Idle, WaitPhase::Spinning);
                matches!(self.phase, WaitPhase::Spinning(_))
            }
            WaitPhase::Spinning(spin) => spin.should_continue(chosen),
            WaitPhase::Parked => false,
        }
    }

    /// Takes the waker back, so that the socket does not keep the task's memory.
    pub fn leave<P>(&mut self, on: &Registered<P>) {
        if let WaitPhase::Parked = std::mem::replace(&mut self.phase, WaitPhase::Idle) {
            on.socket.unpark(self.id);
        }
    }
}
