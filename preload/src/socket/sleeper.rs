//! How a thread sleeps on a socket and on its *doorbell*, the fd by which the peer says that it has
//! written to the shared ring. Cancellation drops the guards here as it unwinds.

use rustix::event::PollFlags;

use super::sweep;
use crate::connection::{Waiter, closing};
use crate::registry::{LockedSocket, SocketRef, TcpSocket};
use crate::runtime::clock::Nanos;
use crate::runtime::kernel_poll::{events_of, poll_entry, sleep};
use crate::runtime::signals::SignalGuard;
use crate::sys;

/// Counts a thread as asleep on a socket's doorbell. Drop it with the socket unlocked.
pub struct Sleeper<'a> {
    socket: SocketRef<'a>,
    pub waiter: Waiter,
}

impl<'a> Sleeper<'a> {
    /// Arms `socket`, whose lock is `locked`. `None` means that the caller should yield and try again.
    pub fn new(socket: SocketRef<'a>, locked: &mut LockedSocket, for_input: bool) -> Option<Self> {
        let waiter = locked.begin_sleep(for_input)?;
        Some(Self { socket, waiter })
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.socket.lock_and_take_proxy().end_sleep(&self.waiter);
    }
}

/// Sleeps until the kernel's socket has one of `interest` or the ring has a message, unless `is_ready`
/// finds, once the ring is armed, that there is no need. Returns the kernel's events.
pub(super) fn sleep_on(
    socket: SocketRef<'_>,
    signal_guard: &SignalGuard,
    interest: PollFlags,
    timeout: Option<Nanos>,
    is_ready: impl FnOnce(&mut LockedSocket<'_>) -> bool,
) -> PollFlags {
    let mut locked = socket.lock_and_take_proxy();
    let sleeper = Sleeper::new(socket, &mut locked, interest.contains(PollFlags::IN));
    let (is_ready, fd) = (is_ready(&mut locked), locked.file().fd());
    let kernel_fd = if locked.has_kernel_events() { fd } else { -1 };
    drop(locked);
    let Some(mut sleeper) = sleeper else {
        rustix::thread::sched_yield();
        return PollFlags::empty();
    };
    let doorbell = sleeper.waiter.doorbell_entry();
    let mut fds = [poll_entry(kernel_fd, interest), doorbell];
    sleeper.waiter.watch_alarm(&mut fds[0]);
    if !is_ready && (fd >= 0 || matches!(socket, SocketRef::Native(_))) {
        // The caller checks for signals and polls the socket again, whatever ended the sleep.
        let _ = sleep(signal_guard, &mut fds, sweep::before_wait(timeout), None);
        sleeper.waiter.note_wake(&fds[0], &fds[1]);
    }
    events_of(&fds[0])
}

/// Keeps a socket open if another thread closes it, as Linux does a file that a system call waits on.
pub struct OpenGuard<'a>(&'a TcpSocket);

impl<'a> OpenGuard<'a> {
    /// `None` if there is no other thread.
    pub fn new(socket: &'a TcpSocket) -> Option<Self> {
        (!sys::is_single_threaded()).then(|| {
            socket.lock().calls.waiters += 1;
            Self(socket)
        })
    }
}

impl Drop for OpenGuard<'_> {
    fn drop(&mut self) {
        let mut connection = self.0.lock();
        connection.calls.waiters -= 1;
        closing::close_if_unused(&mut connection);
    }
}
