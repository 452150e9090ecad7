//! Applies socket options, ioctls and file flags to a connection that may have rings or a proxy socket.

use std::os::fd::{AsRawFd, RawFd};

use libc::c_int;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{Timeout, socket_timeout};

use super::{Socket, State};
use crate::runtime::clock::Deadline;
use crate::stats::reason::Reason;
use crate::sys::option_table::{Home, OptionId, Policy};
use crate::sys::{self, borrow, has_flag, sandbox, settings, tcp};

const OOB_INLINE: OptionId = OptionId::new(libc::SOL_SOCKET, libc::SO_OOBINLINE);

/// The kernel's values, kept while the connection is on its rings and so has no other holder.
#[derive(Default)]
pub struct Cache {
    nonblocking: Option<bool>,
    receive_timeout: Option<Deadline>,
    send_timeout: Option<Deadline>,
    reports_inq: Option<bool>,
}

/// What may have been set before we saw the socket, or on the listener that it came from.
pub fn check(fd: RawFd) -> std::result::Result<(), Reason> {
    if !tcp::is_tcp(fd) {
        return Err(Reason::NotTcp);
    }
    if tcp::low_water_mark(fd) > 1 {
        return Err(Reason::LowWaterMark);
    }
    if has_flag(fd, OFlags::ASYNC) {
        return Err(Reason::Feature("signal-driven I/O"));
    }
    settings::find_fallback_option(fd).map_or(Ok(()), |id| Err(Reason::Option(id)))
}

fn timeout(fd: RawFd, direction: Timeout) -> Deadline {
    Deadline::from_duration(socket_timeout(borrow(fd), direction).ok().flatten())
}

impl Socket {
    /// `value` is the start of the program's value, and `kernel` makes its call on any socket.
    pub fn set_option(
        &self,
        fd: RawFd,
        id: OptionId,
        value: &[u8],
        kernel: impl Fn(RawFd) -> Result<usize>,
    ) -> Result<usize> {
        // The lock keeps the rings from being used between the change and our answer to it.
        let mut state = self.lock();
        let (policy, home) = id.rules();
        if self.is_native {
            settings::note_native_use(id);
        }
        if id == OOB_INLINE {
            // Urgent data that has arrived did so under the old value.
            state.hand_back_if_urgent();
        }
        if matches!(policy, Policy::ActsOnBytes(_) | Policy::Receives) && !policy.allows(value) {
            // Any other error may come only of the scratch socket's not being connected.
            let is_refused = |scratch| match kernel(scratch) {
                Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP | Errno::NOENT) => true,
                Err(Errno::PERM | Errno::FAULT) => true,
                result => result == Err(Errno::INVAL) && value.len() < size_of::<c_int>(),
            };
            let done = state.call_on_whole_stream(Reason::Option(id), is_refused, || kernel(fd));
            state.relaying.note_fallback_option();
            if done.is_err() {
                state.review_options();
            }
            return done;
        }
        let done = match (home, state.borrow_real_socket(home)) {
            (Home::Real, Some(real)) => kernel(real.as_raw_fd()),
            (_, Some(real)) => kernel(real.as_raw_fd()).inspect(|_| _ = kernel(fd)),
            (_, None) => kernel(fd),
        }?;
        match policy {
            Policy::Emulated => state.emulate(id),
            Policy::Harmless => {}
            _ if policy.allows(value) => state.review_options(),
            _ => state.start_hand_back(Reason::Option(id)),
        }
        Ok(done)
    }

    /// `kernel` makes the program's call on any socket, and `probe` makes it with no buffer.
    pub fn get_option(
        &self,
        fd: RawFd,
        id: OptionId,
        kernel: impl Fn(RawFd) -> Result<usize>,
        probe: impl FnOnce(RawFd) -> Result<usize>,
    ) -> Result<usize> {
        let mut state = self.lock();
        match id.rules() {
            (Policy::Receives, _) => {
                let is_refused =
                    |scratch| matches!(probe(scratch), Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP));
                state.call_on_whole_stream(Reason::Option(id), is_refused, || kernel(fd))
            }
            (_, home) if home == Home::Real || state.does_proxy_lack(id) => {
                let real = state.borrow_real_socket(Home::Real);
                kernel(real.as_ref().map_or(fd, AsRawFd::as_raw_fd))
            }
            _ if id == OOB_INLINE => state.with_own_oob_inline(|| kernel(fd)),
            _ => kernel(fd),
        }
    }

    /// Changes the file's flags.
    pub fn set_flags(
        &self,
        is_async: bool,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let mut state = self.lock();
        if is_async {
            state.hand_back(Reason::Feature("signal-driven I/O"));
        }
        state.forget_options();
        kernel()
    }

    /// Before `SO_ERROR` is read: a peer that died with ring bytes unread has yet to cause its reset.
    pub fn update_error(&self) {
        let mut state = self.lock();
        if state.link().is_some() {
            state.consult();
        }
    }

    /// Whether an error is pending, for a call that must not take it by the way.
    pub fn has_error(&self) -> bool {
        let mut state = self.lock();
        state.consult_if_due();
        // A peer that has closed says so on the ring.
        state.poll_ring();
        !self.is_native && !state.is_quiet() && state.consult().contains(PollFlags::ERR)
    }

    pub fn shutdown(&self, how: c_int, kernel: impl FnOnce() -> Result<usize>) -> Result<usize> {
        let mut state = self.lock();
        if self.is_native {
            return state.shut_native_down(how).map(|()| 0);
        }
        match how {
            libc::SHUT_WR => {
                // The message comes first, so that the peer does not take our FIN for a death.
                if let Some(link) = state.link() {
                    link.stream.shutdown();
                }
                state.poll_ring();
                state.write_shut = true;
            }
            libc::SHUT_RD | libc::SHUT_RDWR => state.start_hand_back(Reason::ShutForReading),
            _ => {}
        }
        rsocket_sys::fault_point!("shutdown.announced");
        let done = match state.defer_shutdown(how) {
            true => Ok(0),
            false => kernel(),
        };
        rsocket_sys::fault_point!("shutdown.done");
        state.expect_news();
        // A change of state is an edge for all that is ready, and the kernel knows of no ring bytes.
        if done.is_ok() && state.unread() > 0 {
            crate::epoll::note_events(&mut state.watches, PollFlags::IN);
        }
        done
    }
}

impl State {
    /// Makes a call that may act on unread bytes, once the kernel has all of them. A call that
    /// `is_refused` on a scratch socket is expected to fail here too, and then costs nothing.
    pub fn call_on_whole_stream(
        &mut self,
        reason: Reason,
        is_refused: impl FnOnce(RawFd) -> bool,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let may_have_ring_bytes = self.link().is_some() || self.is_draining();
        if !may_have_ring_bytes
            || !sandbox::is_deadly()
                && settings::try_on_scratch_socket(self.fd(), is_refused) == Some(true)
        {
            return kernel().inspect(|_| self.fall_back_with_unread(reason));
        }
        self.fall_back_with_unread(reason);
        kernel()
    }

    /// Falls back, and gives the kernel any unread ring bytes through a proxy socket.
    #[cold]
    pub fn fall_back_with_unread(&mut self, reason: Reason) {
        self.hand_back(reason.clone());
        if self.unread() > 0 || self.successor().is_some() {
            self.leave_hooks(reason);
        }
    }

    /// Drops a reason whose option is off again. The search keeps its back-off, so that a program
    /// that flips an option cannot make the connection churn.
    fn review_options(&mut self) {
        let is_passing =
            |reason: &Reason| matches!(reason, Reason::Option(id) if id.is_reversible());
        if is_passing(&self.reason) && !sandbox::is_deadly() {
            self.legacy.take_if(|legacy| is_passing(legacy));
            let found = settings::find_fallback_option(self.fd());
            self.explain(found.map_or(Reason::NotBusy, Reason::Option));
        }
    }

    /// The real socket, if the program holds a proxy socket and the option is at home on the real one.
    fn borrow_real_socket(&self, home: Home) -> Option<Descriptor> {
        let ticket = self.relaying.stand_in.as_ref()?;
        let is_needed = matches!(home, Home::Real | Home::Both) && !sandbox::is_deadly();
        is_needed.then(|| ticket.borrow_real_socket().ok()?)?
    }

    /// Call this once the kernel has the option's new value.
    fn emulate(&mut self, id: OptionId) {
        match (id.level, id.number) {
            (libc::SOL_SOCKET, libc::SO_RCVLOWAT) => match tcp::low_water_mark(self.fd()) {
                ..=1 if self.reason == Reason::LowWaterMark => self.search_again(),
                // Linux wakes the waiters of a socket that has reached its new mark, which is an edge.
                ..=1 if self.unread() > 0 => {
                    crate::epoll::note_events(&mut self.watches, PollFlags::IN)
                }
                ..=1 => {}
                // The mark holds nobody back once reading is shut down.
                _ if self.reason == Reason::ShutForReading => {}
                // Only the kernel can hold a reader to the mark, so it must have every unread byte.
                _ => {
                    self.leave_hooks(Reason::LowWaterMark);
                    self.relaying.note_fallback_option();
                }
            },
            (libc::SOL_SOCKET, libc::SO_LINGER) if self.own_linger().is_some() => {
                self.reset_on_close_if_unread()
            }
            (libc::SOL_SOCKET, libc::SO_OOBINLINE) => self.force_oob_inline(),
            _ => self.forget_options(),
        }
    }

    /// The count for a `TCP_CM_INQ` control message, if the program has asked for those.
    pub fn inq_hint(&mut self) -> Option<usize> {
        let fd = self.fd();
        let ask = || tcp::option(fd, libc::IPPROTO_TCP, libc::TCP_INQ) == Ok(1);
        let is_on = self.any_link().map_or_else(ask, |link| {
            *link.options.reports_inq.get_or_insert_with(ask)
        });
        // The peer's FIN counts as a byte, and goes on counting once it has been read.
        is_on.then(|| self.queued_bytes() + usize::from(self.has_received_fin()))
    }

    fn forget_options(&mut self) {
        if let Some(link) = self.any_link() {
            link.options = Cache::default();
        }
    }

    #[inline]
    pub(super) fn is_nonblocking(&mut self) -> bool {
        let fd = self.fd();
        let ask = || sys::is_nonblocking(fd);
        self.any_link().map_or_else(ask, |link| {
            *link.options.nonblocking.get_or_insert_with(ask)
        })
    }

    pub(super) fn receive_timeout(&mut self) -> Deadline {
        let fd = self.fd();
        let ask = || timeout(fd, Timeout::Recv);
        self.any_link().map_or_else(ask, |link| {
            *link.options.receive_timeout.get_or_insert_with(ask)
        })
    }

    pub(super) fn send_timeout(&mut self) -> Deadline {
        let fd = self.fd();
        let ask = || timeout(fd, Timeout::Send);
        self.any_link().map_or_else(ask, |link| {
            *link.options.send_timeout.get_or_insert_with(ask)
        })
    }
}
