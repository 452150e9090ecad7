//! Calls that repeat their attempts until they are over, and wait in between.

use std::io::IoSliceMut;
use std::net::SocketAddr;

use rsocket_sys::clock::Deadline;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::poll::{self, Entry, Source, Spin};
use super::readiness::MAPPED_OUT;
use super::{Handle, Result, Socket, State, sys};
use crate::protocol::Gather;

#[must_use]
pub enum Attempt<T> {
    Done(Result<T>),
    Blocked,
}

impl<T> Attempt<T> {
    #[inline]
    pub fn and_then<U>(self, next: impl FnOnce(T) -> Attempt<U>) -> Attempt<U> {
        match self {
            Self::Done(Ok(value)) => next(value),
            Self::Done(Err(error)) => Attempt::Done(Err(error)),
            Self::Blocked => Attempt::Blocked,
        }
    }

    #[inline]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Attempt<U> {
        self.and_then(|value| Attempt::Done(Ok(change(value))))
    }
}

/// How long a call may wait, after which it gives `EAGAIN`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Patience {
    /// As the socket's mode and time-outs say.
    #[default]
    Usual,
    Until(Deadline),
}

impl Patience {
    pub const NONE: Self = Self::Until(Deadline::After(0));

    #[inline]
    fn deadline(self, state: &State, interest: PollFlags) -> Deadline {
        match self {
            Self::Until(deadline) => deadline,
            Self::Usual if state.options.is_nonblocking => Deadline::After(0),
            Self::Usual => Deadline::from_duration(match interest {
                PollFlags::IN => state.options.read_timeout,
                _ => state.options.write_timeout,
            }),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Receive {
    pub peeks: bool,
    /// Goes on until the buffers are full. A peek does not.
    pub waits_for_all: bool,
    pub patience: Patience,
}

impl Socket {
    /// Repeats `attempt`, which is blocked only while the socket lacks `interest`. A call that does
    /// this several times keeps to one deadline by passing the same `patience`.
    #[inline]
    pub fn persist<T>(
        &self,
        interest: PollFlags,
        patience: &mut Patience,
        attempt: impl FnMut(&mut State) -> Attempt<T>,
    ) -> Result<T> {
        self.persist_after(0, interest, patience, attempt)
    }

    /// As on TCP, a call that has `moved` bytes is never restarted after a signal.
    #[inline]
    fn persist_after<T>(
        &self,
        moved: usize,
        interest: PollFlags,
        patience: &mut Patience,
        mut attempt: impl FnMut(&mut State) -> Attempt<T>,
    ) -> Result<T> {
        let mut spin: Option<Spin> = None;
        loop {
            let mut state = self.lock()?;
            if let Attempt::Done(result) = attempt(&mut state) {
                spin.inspect(Spin::paid);
                return result;
            }
            let mut deadline = patience.deadline(&state, interest);
            let spin = spin.get_or_insert_with(|| state.new_spin());
            drop(state);
            let left = deadline.left();
            *patience = Patience::Until(deadline);
            if left == Some(0) {
                return Err(Errno::AGAIN.into());
            }
            if !spin.again() {
                self.sleep(interest, left, moved == 0 && left.is_none())?;
            }
        }
    }

    #[inline(never)]
    fn sleep(&self, interest: PollFlags, timeout: Option<u64>, may_restart: bool) -> Result<()> {
        match poll::sleep(&[Entry::new(Source::Socket(self), interest)], timeout) {
            Err(Errno::INTR) if may_restart && sys::do_handlers_restart_calls() => Ok(()),
            other => Ok(other?),
        }
    }

    /// A call that runs out of patience gives `EINPROGRESS` or `EALREADY`, and the socket goes on.
    pub fn connect(&self, to: SocketAddr, mut patience: Patience) -> Result<()> {
        let mut state = self.lock()?;
        let is_first = state.start_connect(to)?;
        if is_first && patience.deadline(&state, PollFlags::OUT) == Deadline::After(0) {
            return Err(Errno::INPROGRESS.into());
        }
        drop(state);
        let under_way = if is_first {
            Errno::INPROGRESS
        } else {
            Errno::ALREADY
        };
        match self.finish_connect(&mut patience) {
            Err(error) if error == Errno::AGAIN.into() => Err(under_way.into()),
            other => other,
        }
    }

    pub fn finish_connect(&self, patience: &mut Patience) -> Result<()> {
        self.persist(PollFlags::OUT, patience, State::try_finish_connect)
    }

    pub fn accept(&self) -> Result<Handle> {
        self.persist(PollFlags::IN, &mut Patience::Usual, State::try_accept)
    }

    #[inline]
    pub fn receive(&self, parts: &mut [IoSliceMut<'_>], how: Receive) -> Result<usize> {
        let wanted = parts.iter().map(|part| part.len()).sum();
        self.receive_by(wanted, how, |state, got| state.scatter_unread(parts, got))
    }

    /// As `MSG_TRUNC` does on TCP, receives bytes and copies them nowhere.
    #[cold]
    pub fn discard(&self, wanted: usize, how: Receive) -> Result<usize> {
        self.receive_by(wanted, how, |state, got| state.unread().min(wanted - got))
    }

    /// `copy` is told how many bytes have come, and returns how many more it has taken.
    #[inline]
    fn receive_by(
        &self,
        wanted: usize,
        how: Receive,
        mut copy: impl FnMut(&mut State, usize) -> usize,
    ) -> Result<usize> {
        let (mut patience, mut got) = (how.patience, 0);
        while got < wanted {
            let step = self.persist_after(got, PollFlags::IN, &mut patience, |state| {
                let attempt = state.try_fill(wanted - got).map(|_| {
                    let copied = copy(state, got);
                    state.consume(if how.peeks { 0 } else { copied });
                    copied
                });
                state.keep_reset_for_later(attempt, got)
            });
            match step {
                Ok(len @ 1..) if how.waits_for_all && !how.peeks => got += len,
                Ok(len) => return Ok(got + len),
                Err(_) if got > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(got)
    }

    /// Sends all of `data`, unless patience runs out or the connection ends first.
    #[inline]
    pub fn send(&self, mut data: Gather<'_>, patience: Patience) -> Result<usize> {
        let len = data.len();
        self.write_whole(PollFlags::OUT, patience, len, |state, _| {
            state.try_send(&mut data)
        })
    }

    /// As [`Self::send`], to the peer's regions from `offset` on. It stops where they do.
    #[inline]
    pub fn write_mapped(&self, offset: u64, bytes: &[u8], patience: Patience) -> Result<usize> {
        self.write_whole(MAPPED_OUT, patience, bytes.len(), |state, done| {
            state.try_write_mapped(offset.saturating_add(done as u64), &bytes[done..])
        })
    }

    /// `attempt` is told how many bytes have gone.
    #[inline]
    fn write_whole(
        &self,
        interest: PollFlags,
        mut patience: Patience,
        len: usize,
        mut attempt: impl FnMut(&mut State, usize) -> Attempt<usize>,
    ) -> Result<usize> {
        let mut sent = 0;
        loop {
            let step = self.persist_after(sent, interest, &mut patience, |state| {
                let attempt = attempt(state, sent);
                state.keep_reset_for_later(attempt, sent)
            });
            match step {
                Ok(more) if sent + more < len => sent += more,
                Ok(more) => return Ok(sent + more),
                Err(_) if sent > 0 => return Ok(sent),
                Err(error) => return Err(error),
            }
        }
    }
}

impl State {
    /// A call that has `moved` bytes returns their count, and leaves its error for the next.
    #[inline]
    fn keep_reset_for_later(&mut self, attempt: Attempt<usize>, moved: usize) -> Attempt<usize> {
        if let (1.., Attempt::Done(Err(error))) = (moved, &attempt)
            && error.errno() == Errno::CONNRESET
        {
            self.error = Some(error.clone());
        }
        attempt
    }

    /// Only a ring is worth spinning on, since all else comes from another thread.
    fn new_spin(&mut self) -> Spin {
        let limit = self.options.spin_nanos();
        Spin::with_limit(self.open_stream().map_or(Some(0), |_| limit))
    }
}
