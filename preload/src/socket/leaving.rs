//! Endings that need a round trip to the peer's NIC, which the program's call does not wait for.
//!
//! `close`, `shutdown` and a fall-back post their message and return. The service thread, or any
//! later call on the socket, takes the remaining steps. Meanwhile the ring is read as before, and
//! neither a byte nor FIN goes to TCP until that message has landed.

use std::os::fd::AsRawFd;

use libc::c_int;
use rsocket_core::engine::wait::settle::{LIMIT, pause_after, settle};
use rsocket_verbs::Freeze;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{Shutdown, shutdown};

use super::link::Link;
use super::{Path, State};
use crate::epoll;
use crate::fd::tags;
use crate::runtime::clock::{self, Nanos};
use crate::runtime::process;
use crate::stats::reason::Reason;
use crate::sys::{self, borrow, tcp};

#[derive(Default)]
pub struct Leaving {
    /// When the rings began to stop.
    started: Option<Nanos>,
    /// When the program shut down writing, while the kernel has yet to be told.
    fin_owed: Option<Nanos>,
    /// The kernel reports an end of file because of our own `SHUT_RD`.
    is_read_shut: bool,
    /// A native connection ends with no close message, which its peer takes for a reset.
    pub resets: bool,
}

impl Link {
    #[inline]
    pub fn is_leaving(&self) -> bool {
        self.leaving.started.is_some()
    }

    /// Takes the next step of leaving the rings. Returns whether they have stopped.
    pub(super) fn try_stop(&mut self) -> bool {
        let now = clock::now();
        let started = *self.leaving.started.get_or_insert(now);
        let is_done = match self.leaving.resets {
            true => self.stream.flush(),
            false => self.stream.stop() == Freeze::Done,
        };
        let has_stopped = is_done || now - started >= LIMIT;
        if has_stopped {
            self.stream.abort();
        }
        has_stopped
    }

    /// Spares other connections from falling back for the sake of these numbers.
    fn tag_fds_as_closing(&self) {
        let interests = self.stream.id().interests().into_iter().map(|(fd, _)| fd);
        for fd in interests.chain(self.doorbell().map(|doorbell| &**doorbell)) {
            tags::set(fd.as_raw_fd(), tags::PRIVATE | tags::CLOSING);
        }
    }

    /// When the service thread should take the next step, if there is one.
    pub(super) fn next_step(&self) -> Option<Nanos> {
        let since = self.leaving.started.max(self.leaving.fin_owed)?;
        let now = clock::now();
        Some(now + pause_after(now - since))
    }

    pub(super) fn owes_fin(&self) -> bool {
        self.leaving.fin_owed.is_some()
    }

    /// Whether a byte for TCP could overtake our `End`. On a connection that has ended, none can.
    pub(super) fn holds_back_tcp(&mut self) -> bool {
        let has_ended = self.kernel.contains(PollFlags::HUP) && !self.owes_fin();
        self.is_leaving() && !has_ended && !self.stream.has_landed()
    }

    /// Whether the end of file that the kernel reports says nothing of the peer.
    pub(super) fn is_only_read_shut(&self) -> bool {
        self.leaving.is_read_shut && !self.kernel.contains(PollFlags::ERR)
    }

    /// The kernel's events, as they will be once it has been told of a deferred shutdown.
    pub(super) fn with_owed_fin(&self, events: PollFlags) -> PollFlags {
        match (self.leaving.fin_owed, events.contains(PollFlags::RDHUP)) {
            (None, _) => events,
            (Some(_), false) => events | PollFlags::OUT,
            (Some(_), true) => events | PollFlags::OUT | PollFlags::HUP,
        }
    }
}

impl State {
    /// As [`Self::hand_back`], but on a NIC the connection may still be leaving when this returns.
    #[cold]
    pub fn start_hand_back(&mut self, reason: Reason) {
        if self.start_leaving() {
            self.explain(reason);
        } else {
            self.hand_back(reason);
        }
    }

    /// Posts `End` if the connection is on a NIC. Returns whether the service thread has the rest to do.
    pub fn start_leaving(&mut self) -> bool {
        let is_pending = self.is_on_nic()
            && process::owns_memory()
            && self.link().is_some_and(|link| !link.try_stop());
        if is_pending {
            self.link().inspect(|link| link.tag_fds_as_closing());
            self.nudge_service();
        }
        is_pending
    }

    pub fn is_leaving(&self) -> bool {
        matches!(&self.path, Path::Rings(link) if link.is_leaving())
    }

    /// Takes the next step, for a connection that is leaving.
    pub(super) fn go_on_leaving(&mut self) {
        if process::owns_memory() && self.link().is_some_and(Link::try_stop) {
            self.retire(false);
        } else {
            self.send_fin_if_landed();
        }
    }

    /// Waits until bytes may go to TCP, and sends any FIN that comes before them.
    pub(super) fn let_end_land(&mut self) {
        let is_free = |state: &mut Self| !state.link().is_some_and(Link::holds_back_tcp);
        let has_landed = is_free(self)
            || settle(|| {
                self.go_on_leaving();
                is_free(self)
            });
        if !has_landed {
            self.hand_back(Reason::PeerLeft);
        }
        self.send_fin_if_landed();
    }

    /// Takes over a `shutdown` whose FIN could overtake the ring. Returns false if the kernel can have the call.
    pub(super) fn defer_shutdown(&mut self, how: c_int) -> bool {
        let Some(link) = self.link() else {
            return false;
        };
        link.leaving.is_read_shut |= matches!(how, libc::SHUT_RD | libc::SHUT_RDWR);
        if !matches!(how, libc::SHUT_WR | libc::SHUT_RDWR)
            || link.stream.has_landed()
            || !self.is_connected()
        {
            return false;
        }
        if how == libc::SHUT_RDWR {
            let _ = shutdown(borrow(self.fd()), Shutdown::Read);
        }
        if let Some(link) = self.link() {
            link.leaving.fin_owed.get_or_insert_with(clock::now);
        }
        self.nudge_service();
        epoll::note_events(&mut self.watches, PollFlags::OUT);
        true
    }

    /// For a `close` that is deferred. Linux sends FIN unless bytes are unread at that moment, and
    /// the reset for any that come later follows it.
    pub(super) fn owe_fin_for_close(&mut self) {
        let fd = self.fd();
        if self.unread() == 0
            && tcp::queued(fd) == 0
            && !tcp::resets_on_close(fd)
            && let Some(link) = self.link()
        {
            link.leaving.fin_owed.get_or_insert_with(clock::now);
        }
    }

    pub(super) fn send_fin_if_landed(&mut self) {
        let Some(link) = self.link() else { return };
        let Some(since) = link.leaving.fin_owed else {
            return;
        };
        // A stream that is over may have refused the message, so its `End` must land instead.
        if link.stream.has_landed() && (link.is_leaving() || !link.stream.is_over()) {
            self.send_owed_fin();
        } else if !link.is_leaving() && clock::now() - since >= LIMIT {
            link.stream.abort();
            self.hand_back(Reason::PeerLeft);
        }
    }

    pub(super) fn send_owed_fin(&mut self) {
        if (self.link()).is_some_and(|link| link.leaving.fin_owed.take().is_some()) {
            // It fails only if the connection has ended meanwhile.
            let _ = shutdown(borrow(self.fd()), Shutdown::Write);
            self.expect_news();
        }
    }

    /// Fails a write as the kernel will once it has been told of a deferred shutdown.
    #[inline]
    pub(super) fn check_not_shut(&mut self, flags: c_int) -> Result<()> {
        if (self.link()).is_none_or(|link| !link.owes_fin()) {
            return Ok(());
        }
        if flags & libc::MSG_NOSIGNAL == 0 {
            sys::thread::raise(libc::SIGPIPE);
        }
        Err(Errno::PIPE)
    }
}
