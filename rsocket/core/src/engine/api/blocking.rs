//! The APIs' blocking calls, which repeat an attempt on the locked socket, and spin or sleep in between.

use std::io::IoSliceMut;
use std::net::SocketAddr;

use rsocket_sys::clock::Deadline;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::poll::{self, PollEntry, PollSource, Spin};
use super::process;
use super::socket::{SharedSocket, SocketState};
use crate::engine::native::{Attempt, MAPPED_ROOM, NativeSocket, Result, SEND_ROOM};
use crate::protocol::Gather;

/// How long a call may wait, after which it gives `EAGAIN`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitLimit {
    /// As the socket's mode and time-outs say.
    #[default]
    SocketDefault,
    Until(Deadline),
}

impl WaitLimit {
    pub const NO_WAIT: Self = Self::Until(Deadline::After(0));

    #[inline]
    fn deadline(self, state: &SocketState, interest: PollFlags) -> Deadline {
        match self {
            Self::Until(deadline) => deadline,
            Self::SocketDefault if state.options.is_nonblocking => Deadline::After(0),
            Self::SocketDefault => Deadline::from_duration(match interest {
                PollFlags::IN => state.options.read_timeout,
                _ => state.options.write_timeout,
            }),
        }
    }
}

/// The flags of one read.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveOptions {
    pub peeks: bool,
    /// Goes on until the buffers are full. A peek does not.
    pub waits_for_all: bool,
    pub limit: WaitLimit,
}

impl SharedSocket {
    /// Repeats `attempt`, which is blocked only while the socket lacks `interest`. A call that does
    /// this several times keeps to one deadline by passing the same `limit`.
    #[inline]
    pub fn retry<T>(
        &self,
        interest: PollFlags,
        limit: &mut WaitLimit,
        attempt: impl FnMut(&mut SocketState) -> Attempt<T>,
    ) -> Result<T> {
        self.retry_after_moving(0, interest, limit, attempt)
    }

    /// As on TCP, a call that has `moved` bytes is never restarted after a signal.
    #[inline]
    fn retry_after_moving<T>(
        &self,
        moved: usize,
        interest: PollFlags,
        limit: &mut WaitLimit,
        mut attempt: impl FnMut(&mut SocketState) -> Attempt<T>,
    ) -> Result<T> {
        let mut spin: Option<Spin> = None;
        loop {
            let mut state = self.lock()?;
            if let Attempt::Done(result) = attempt(&mut state) {
                spin.inspect(Spin::record_success);
                return result;
            }
            let mut deadline = limit.deadline(&state, interest);
            let spin = spin.get_or_insert_with(|| new_spin(&state));
            drop(state);
            let left = deadline.left();
            *limit = WaitLimit::Until(deadline);
            if left == Some(0) {
                return Err(Errno::AGAIN.into());
            }
            if !spin.spin_once() {
                self.sleep(interest, left, moved == 0 && left.is_none())?;
            }
        }
    }

    #[inline(never)]
    fn sleep(&self, interest: PollFlags, timeout: Option<u64>, may_restart: bool) -> Result<()> {
        let entry = PollEntry::new(PollSource::Socket(self), interest);
        match poll::sleep(&[entry], timeout) {
            Err(Errno::INTR) if may_restart && process::do_handlers_restart_calls() => Ok(()),
            other => Ok(other?),
        }
    }

    /// A call that reaches its limit gives `EINPROGRESS` or `EALREADY`, and the socket goes on.
    pub fn connect(&self, to: SocketAddr, mut limit: WaitLimit) -> Result<()> {
        let mut state = self.lock()?;
        let is_first = state.start_connect(to)?;
        if is_first && limit.deadline(&state, PollFlags::OUT) == Deadline::After(0) {
            return Err(Errno::INPROGRESS.into());
        }
        drop(state);
        match self.finish_connect(&mut limit) {
            Err(error) if error == Errno::AGAIN.into() && is_first => Err(Errno::INPROGRESS.into()),
            Err(error) if error == Errno::AGAIN.into() => Err(Errno::ALREADY.into()),
            other => other,
        }
    }

    pub fn finish_connect(&self, limit: &mut WaitLimit) -> Result<()> {
        self.retry(PollFlags::OUT, limit, |state| state.try_finish_connect())
    }

    #[inline]
    pub fn receive(&self, parts: &mut [IoSliceMut<'_>], how: ReceiveOptions) -> Result<usize> {
        let wanted = parts.iter().map(|part| part.len()).sum();
        self.receive_by(wanted, how, |state, got| scatter_unread(state, parts, got))
    }

    /// As `MSG_TRUNC` does on TCP, receives bytes and copies them nowhere.
    #[cold]
    pub fn discard(&self, wanted: usize, how: ReceiveOptions) -> Result<usize> {
        self.receive_by(wanted, how, |state, got| state.unread().min(wanted - got))
    }

    /// `copy` is told how many bytes have come, and returns how many more it has taken.
    #[inline]
    fn receive_by(
        &self,
        wanted: usize,
        how: ReceiveOptions,
        mut copy: impl FnMut(&mut SocketState, usize) -> usize,
    ) -> Result<usize> {
        let (mut limit, mut got) = (how.limit, 0);
        while got < wanted {
            let step = self.retry_after_moving(got, PollFlags::IN, &mut limit, |state| {
                let attempt = state.try_fill(wanted - got).map(|_| {
                    let copied = copy(state, got);
                    state.consume(if how.peeks { 0 } else { copied });
                    copied
                });
                state.keep_reset(&attempt, got);
                attempt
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

    /// Sends all of `data`, unless the limit is reached or the connection ends first.
    #[inline]
    pub fn send(&self, mut data: Gather<'_>, limit: WaitLimit) -> Result<usize> {
        let len = data.len();
        self.write_whole(SEND_ROOM, limit, len, |state, _| state.try_send(&mut data))
    }

    /// As [`Self::send`], to the peer's regions from `offset` on. The write stops where the regions do.
    #[inline]
    pub fn write_mapped(&self, offset: u64, bytes: &[u8], limit: WaitLimit) -> Result<usize> {
        self.write_whole(MAPPED_ROOM, limit, bytes.len(), |state, done| {
            state.try_write_mapped(offset.saturating_add(done as u64), &bytes[done..])
        })
    }

    /// `attempt` is told how many bytes have gone.
    #[inline]
    fn write_whole(
        &self,
        interest: PollFlags,
        mut limit: WaitLimit,
        len: usize,
        mut attempt: impl FnMut(&mut SocketState, usize) -> Attempt<usize>,
    ) -> Result<usize> {
        let mut sent = 0;
        loop {
            let step = self.retry_after_moving(sent, interest, &mut limit, |state| {
                let attempt = attempt(state, sent);
                state.keep_reset(&attempt, sent);
                attempt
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

/// Only a ring is worth spinning on, since all else comes from another thread.
fn new_spin(socket: &NativeSocket) -> Spin {
    Spin::with_limit(match socket.is_open() {
        true => socket.options.spin_nanos(),
        false => Some(0),
    })
}

/// Copies unread bytes into what follows the first `filled` bytes of `parts`, and leaves them unread.
#[inline]
fn scatter_unread(socket: &NativeSocket, parts: &mut [IoSliceMut<'_>], mut filled: usize) -> usize {
    let mut copied = 0;
    for part in parts {
        let start = filled.min(part.len());
        filled -= start;
        copied += socket.copy_unread(copied, &mut part[start..]);
        if copied == socket.unread() {
            break;
        }
    }
    copied
}
