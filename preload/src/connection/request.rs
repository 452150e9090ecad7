//! One `recv` or `send` of the program's, across the attempts on the shared ring and on TCP that it takes.

use libc::c_int;
use rsocket_core::protocol::{Gather, MAX_MESSAGE};
use rustix::io::{Errno, Result};

use super::scatter::Scatter;
use crate::runtime::clock::Deadline;

/// The flags of a `send` that mean the same on a ring as on TCP.
pub const HARMLESS_SEND_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_CONFIRM
    | libc::MSG_DONTROUTE
    | libc::MSG_WAITALL
    | libc::MSG_CMSG_CLOEXEC;

/// Makes the program's own system call.
pub trait Syscall: FnOnce() -> Result<usize> {}
impl<F: FnOnce() -> Result<usize>> Syscall for F {}

/// A call that has moved bytes reports them in place of an error, as on Linux.
pub fn partial(moved: usize, otherwise: Errno) -> Result<usize> {
    if moved > 0 { Ok(moved) } else { Err(otherwise) }
}

pub struct ReceiveRequest<'a> {
    pub into: Scatter<'a>,
    pub peeks: bool,
    /// The call returns once it has this many bytes.
    pub enough: usize,
    pub got: usize,
}

impl<'a> ReceiveRequest<'a> {
    #[inline]
    pub fn new(into: Scatter<'a>, flags: c_int) -> Self {
        let waits_for_all = flags & libc::MSG_WAITALL != 0;
        Self {
            enough: if waits_for_all { into.room().max(1) } else { 1 },
            into,
            peeks: flags & libc::MSG_PEEK != 0,
            got: 0,
        }
    }

    /// The call's result, if it has enough or its buffer has faulted.
    #[inline]
    pub fn result(&self) -> Option<Result<usize>> {
        if self.into.has_faulted {
            return Some(partial(self.got, Errno::FAULT));
        }
        (self.got >= self.enough).then_some(Ok(self.got))
    }
}

pub struct SendRequest<'a> {
    /// What has yet to be sent.
    pub data: Gather<'a>,
    pub flags: c_int,
    pub sent: usize,
    /// Read from `SO_SNDTIMEO` when the call first has to wait.
    pub deadline: Option<Deadline>,
    /// How many of the call's ring messages in a row have been slow to post.
    pub(super) slow_posts: u8,
}

impl<'a> SendRequest<'a> {
    /// `sent` counts what the same call has sent from other buffers.
    pub fn new(data: Gather<'a>, flags: c_int, sent: usize) -> Self {
        Self {
            data,
            flags,
            sent,
            deadline: None,
            slow_posts: 0,
        }
    }

    /// The room on the ring that is worth waiting for.
    pub fn needed_room(&self) -> usize {
        self.whole_or(1)
    }

    /// A write that fits one message must arrive whole, as on loopback. Any other may go by `part`.
    pub(super) fn whole_or(&self, part: usize) -> usize {
        let fits_message = self.sent + self.data.len() <= MAX_MESSAGE;
        if fits_message { self.data.len() } else { part }
    }
}
