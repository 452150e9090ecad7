//! Reading.

use std::os::fd::RawFd;

use libc::c_int;
use rsocket_core::engine::Stream;
use rsocket_core::protocol::Lanes;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, recv, sockopt};

use super::blocking::{partial, time_left};
use super::leftover::Rest;
use super::link::Link;
use super::merge::{self, Copied, Source};
use super::readiness::ENDED;
use super::{Path, Scatter, Socket, State, reclaim};
use crate::fd::Handle;
use crate::runtime::clock::{Deadline, MILLISECOND};
use crate::runtime::lock::Guard;
use crate::runtime::signals::Shield;
use crate::stats::reason::Reason;
use crate::sys::{borrow, sleep, tcp};
use crate::wait::Spin;

/// A longer `MSG_WAITALL` is not left to the kernel, where the upgrade could not go on.
const LONG_READ: usize = 256 << 10;

const NOT_FROM_STREAM: c_int = libc::MSG_OOB | libc::MSG_ERRQUEUE;
const MSG_BATCH: c_int = 0x4_0000;
/// Those that we obey, and those that TCP is known to ignore in a read.
const KNOWN_FLAGS: c_int = (2 * libc::MSG_WAITFORONE - 1)
    | MSG_BATCH
    | libc::MSG_ZEROCOPY
    | libc::MSG_FASTOPEN
    | libc::MSG_CMSG_CLOEXEC;

/// One read, across its attempts.
pub struct Request<'a> {
    into: Scatter<'a>,
    peeks: bool,
    /// It returns once it has this much.
    enough: usize,
    pub got: usize,
}

impl<'a> Request<'a> {
    #[inline]
    pub fn new(into: Scatter<'a>, flags: c_int) -> Self {
        let enough = if flags & libc::MSG_WAITALL == 0 {
            1
        } else {
            into.room().max(1)
        };
        Self {
            into,
            peeks: flags & libc::MSG_PEEK != 0,
            enough,
            got: 0,
        }
    }

    /// The call's result, if it has all that it can take.
    #[inline]
    pub fn result(&self) -> Option<Result<usize>> {
        match self.into.has_faulted {
            true => Some(partial(self.got, Errno::FAULT)),
            false => (self.got >= self.enough).then_some(Ok(self.got)),
        }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.into.room()
    }
}

impl Handle<Socket> {
    /// `kernel` makes the program's own call.
    #[inline]
    pub fn receive(
        &self,
        into: Scatter<'_>,
        flags: c_int,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        // Neither of these kinds of read waits.
        match flags & NOT_FROM_STREAM {
            0 => {}
            libc::MSG_OOB => return self.lock().receive_urgent(kernel),
            _ => {
                self.catch_up();
                return kernel();
            }
        }
        if flags & !KNOWN_FLAGS != 0 {
            self.lock()
                .fall_back_with_unread(Reason::Feature("a special read flag"));
        }
        let mut request = Request::new(into, flags);
        let Request { peeks, enough, .. } = request;
        if self.is_native {
            return match request.into.room() {
                0 => self.receive_nothing(flags),
                _ => self.receive_native(&mut request, flags),
            };
        }

        reclaim::sweep_if_due();
        let mut state = self.lock();
        state.advance(self);
        if !state.reads_ring() && (enough <= LONG_READ || peeks || !state.is_hopeful()) {
            if reclaim::has_large_rings() && flags & libc::MSG_DONTWAIT == 0 && request.room() > 0 {
                drop(state);
                self.await_input(false)?;
                state = self.lock();
            }
            return self.receive_in_kernel(state, peeks, kernel);
        }
        if request.into.room() == 0 {
            drop(state);
            return self.receive_nothing(flags);
        }
        if let Some(result) = state.attempt(&mut request) {
            return result;
        }
        if flags & libc::MSG_DONTWAIT != 0 || state.is_nonblocking() {
            return partial(request.got, Errno::AGAIN);
        }
        let deadline = state.receive_timeout();
        let shield = Shield::raise();
        drop(state);
        self.wait_to_receive(&shield, &mut request, deadline)
    }

    /// As [`Self::receive`], when a null buffer follows `into`. Linux faults only if it gets that far,
    /// and then takes nothing.
    #[cold]
    pub fn receive_before_null(
        &self,
        into: Scatter<'_>,
        flags: c_int,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        if flags & NOT_FROM_STREAM == 0
            && self.peek_at_next(flags & !libc::MSG_WAITALL)? > 0
            && let mut state = self.lock()
            && state.reads_ring()
            && state.readable_bytes() > into.room()
        {
            return Err(Errno::FAULT);
        }
        self.receive(into, flags, kernel)
    }

    /// A read of no bytes still waits until there is one.
    #[cold]
    fn receive_nothing(&self, flags: c_int) -> Result<usize> {
        match self.peek_at_next(flags) {
            // Linux waits once, and then reports no bytes whatever ended that.
            Err(Errno::AGAIN | Errno::INTR)
                if flags & libc::MSG_DONTWAIT == 0 && !self.lock().is_nonblocking() =>
            {
                Ok(0)
            }
            peeked => peeked.map(|_| 0),
        }
    }

    /// Waits for input as a read would, and takes none. Returns zero at the end of file.
    pub(super) fn peek_at_next(&self, flags: c_int) -> Result<usize> {
        let (fd, flags) = (self.lock().fd(), flags | libc::MSG_PEEK);
        let kernel: &dyn Fn() -> Result<usize> = &|| sleep::receive(fd, &mut [0], flags);
        self.receive(Scatter::new(&mut [0]), flags, kernel)
    }

    pub(super) fn receive_in_kernel(
        &self,
        mut state: Guard<'_, State>,
        peeks: bool,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        state.kernel_readers += 1;
        drop(state);
        let (result, mut state) = self.call_kernel(kernel, |state| {
            state.kernel_readers = state.kernel_readers.saturating_sub(1)
        });
        match result {
            // A peer that died with our ring bytes unread has sent FIN where TCP would reset.
            Ok(0) if state.link().is_some() && state.consult().contains(PollFlags::ERR) => {
                sockopt::socket_error(borrow(state.fd()))??;
            }
            Ok(0) if std::mem::take(&mut state.owes_reset) => return Err(Errno::CONNRESET),
            Ok(len @ 1..) if !peeks => {
                state.count_tcp_read(len);
                state.hurry(self);
            }
            _ => {}
        }
        result
    }

    #[inline(never)]
    fn wait_to_receive(
        &self,
        shield: &Shield,
        request: &mut Request<'_>,
        mut deadline: Deadline,
    ) -> Result<usize> {
        let (mut spin, mut hold) = (Spin::new(), None);
        loop {
            let mut state = self.lock();
            let before = request.got;
            state.advance(self);
            if let Some(link) = state.link().filter(|_| spin.is_intent()) {
                link.stare();
            }
            if let Some(result) = state.attempt(request) {
                spin.paid();
                return result;
            }
            let is_quiet = state.link().is_some_and(|link| link.is_quiet_for_reading());
            let (arrivals, had_rings) = (state.ring_received(), state.link().is_some());
            drop(state);

            if request.got > before {
                std::mem::replace(&mut spin, Spin::new()).paid();
            }
            let mut timeout = match time_left(shield, &mut deadline, request.got) {
                Ok(timeout) => timeout,
                Err(errno) => return partial(request.got, errno),
            };
            if is_quiet && spin.again() {
                continue;
            }
            hold = hold.or_else(|| self.hold_open());
            let mut interest = PollFlags::IN | PollFlags::RDHUP;
            if request.peeks && request.got > 0 && !is_quiet {
                // What we have peeked at keeps TCP readable, so it cannot tell us of more.
                (interest, timeout) = (
                    PollFlags::RDHUP,
                    Some(timeout.unwrap_or(MILLISECOND).min(MILLISECOND)),
                );
            }
            self.sleep(shield, interest, timeout, |state| {
                state.poll_ring();
                state.ring_received() != arrivals || state.link().is_some() != had_rings
            });
        }
    }
}

impl State {
    /// Reads what there is, without waiting. Returns the call's result, if it is over.
    #[inline(always)]
    fn attempt(&mut self, request: &mut Request<'_>) -> Option<Result<usize>> {
        self.pull(request);
        if let Some(result) = request.result() {
            return Some(result);
        }
        self.consult_if_due();
        if self
            .link()
            .is_some_and(|link| link.is_quiet_for_reading() && link.stream.inbound().unread() == 0)
        {
            return None;
        }
        self.attempt_with_kernel(request)
    }

    #[inline(never)]
    fn attempt_with_kernel(&mut self, request: &mut Request<'_>) -> Option<Result<usize>> {
        if self.fds.is_empty() {
            return Some(partial(request.got, Errno::BADF));
        }
        // Asked before the pull, so that whatever came before an ending is read before it.
        let events = self.consult();
        if request.got > 0
            && events.contains(PollFlags::PRI)
            && self.unread() == 0
            && tcp::is_at_urgent_mark(self.fd())
        {
            return Some(Ok(request.got));
        }
        self.pull(request);
        if let Some(result) = request.result() {
            return Some(result);
        }
        // TCP counts no bytes past an urgent mark, so only its own read can go on from there.
        // That read passes the mark even if nothing follows.
        let at_urgent_mark = events.intersects(PollFlags::IN | PollFlags::PRI) && !self.reads_ring() && tcp::queued(self.fd()) == 0
            // Otherwise the pull may have emptied the queue.
            && (request.got == 0 || tcp::is_at_urgent_mark(self.fd()));
        if !events.intersects(ENDED) && !at_urgent_mark {
            return None;
        }
        if request.got > 0 {
            return Some(Ok(request.got));
        }
        self.kernel_verdict(request)
    }

    /// Lets the kernel give the end of file, the error, or the bytes that follow an urgent mark.
    fn kernel_verdict(&mut self, request: &mut Request<'_>) -> Option<Result<usize>> {
        // Bytes are still arriving on both lanes, and the kernel's could overtake the ring's.
        if self.link().is_some_and(|link| link.is_only_read_shut()) {
            return Some(Ok(0));
        }
        let (fd, mut verdict) = (borrow(self.fd()), Ok(0));
        if request.peeks {
            let mut bytes = vec![0; request.room().min(LONG_READ)];
            verdict =
                recv(fd, &mut bytes, RecvFlags::DONTWAIT | RecvFlags::PEEK).map(|(len, _)| len);
            if let Ok(len @ 1..) = verdict {
                bytes.truncate(len);
                copy(
                    &mut Rest::new(bytes, Lanes::of_one_run(len)),
                    -1,
                    0,
                    request,
                );
                return Some(partial(request.got, Errno::FAULT));
            }
        } else if let len @ 1.. = request.into.fill(usize::MAX, |buffer| {
            verdict = recv(fd, buffer, RecvFlags::DONTWAIT).map(|(len, _)| len);
            Some(verdict.unwrap_or(0))
        }) {
            self.count_tcp_read(len);
            request.got += len;
            self.pull(request);
            return request.result();
        }
        if verdict == Ok(0) && std::mem::take(&mut self.owes_reset) {
            return Some(Err(Errno::CONNRESET));
        }
        Some(verdict).filter(|&verdict| verdict != Err(Errno::AGAIN))
    }

    /// Copies what can be delivered now.
    #[inline(always)]
    pub(super) fn pull(&mut self, request: &mut Request<'_>) {
        if self.link().is_some_and(|link| {
            link.kernel.contains(PollFlags::IN) && !link.stream.lanes().expects_tcp()
        }) {
            self.consult();
        }
        let is_enough = |link: &mut Link| {
            !link.must_look_for(request.room())
                && !link.needs_attention()
                && link.is_quiet_for_reading()
        };
        if !self.link().is_some_and(is_enough) {
            self.poll_ring();
        }
        match self.link() {
            Some(link) if link.is_quiet_for_reading() => copy_from_ring(&mut link.stream, request),
            _ => self.pull_with_tcp(request),
        }
        self.show_counts();
    }

    #[inline(never)]
    fn pull_with_tcp(&mut self, request: &mut Request<'_>) {
        let fd = self.fd();
        let queued = self.queued_before_polling();
        let copied = match &mut self.path {
            Path::Rings(link) if link.stream.inbound().is_offering() => {
                copy(&mut *link.stream, fd, queued, request)
            }
            // Asked under the holders' lock, since another may be reading TCP.
            Path::Draining(leftover) => {
                leftover.with(|rest| copy(rest, fd, tcp::queued(fd), request))
            }
            _ => copy(
                &mut Rest::new(Vec::new(), Lanes::default()),
                fd,
                tcp::queued(fd),
                request,
            ),
        };
        if copied.tcp > 0 {
            self.count_tcp_read(copied.tcp);
            self.charge_small_ring();
        }
        self.finish_draining();
    }

    fn count_tcp_read(&mut self, len: usize) {
        self.counters.tcp_read += len as u64;
        self.show_counts();
        if let Path::Tcp(search) = &mut self.path {
            search.note_transfer(len);
        }
    }
}

/// As [`copy`], when TCP holds nothing.
#[inline(always)]
pub fn copy_from_ring(stream: &mut Stream, request: &mut Request<'_>) {
    if request.peeks {
        copy(stream, -1, 0, request);
        return;
    }
    if request.got == 0 {
        request.into.probe(stream.inbound().unread());
    }
    while stream.inbound().unread() > 0
        && let len @ 1.. = request
            .into
            .fill(usize::MAX, |buffer| Some(stream.read(buffer)))
    {
        request.got += len;
    }
}

/// Returns what was taken, which for a peek is nothing.
#[inline(never)]
pub fn copy(
    source: &mut impl Source,
    fd: RawFd,
    queued: usize,
    request: &mut Request<'_>,
) -> Copied {
    // With no ring bytes, nothing may have guarded against the fault.
    if (request.got == 0 || request.peeks) && source.lanes().deliverable(0) > 0 {
        request.into.probe(source.lanes().deliverable(queued));
    }
    if request.peeks {
        let mut into = request.into;
        request.got = merge::preview(source, fd, queued, &mut into);
        request.into.has_faulted = into.has_faulted;
        return Copied::default();
    }
    let copied = merge::read(source, fd, queued, &mut request.into, request.got > 0);
    request.got += copied.total();
    copied
}
