//! Waiting for many streams and descriptors at once.

use std::ops::BitOr;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{fmt, io};

use rsocket_core::engine::api::{PollSet, PollSource, Registration};
use rsocket_sys::clock::Deadline;
use rustix::event::PollFlags;

use self::sealed::Sealed;
use crate::listener::Listener;
use crate::stream::Stream;

const MOST_EVENTS: usize = 1024;

/// Waits for streams, listeners and ordinary descriptors together, as level-triggered epoll does.
///
/// Idle members cost a wait nothing. While streams keep it busy, it may report the others up to
/// 100 µs late. Any thread may change it while another waits.
///
/// ```
/// use std::io::Write;
///
/// use rsocket::{Interest, Listener, Poller, Stream};
///
/// # fn main() -> std::io::Result<()> {
/// let listener = Listener::bind("127.0.0.1:0")?;
/// let mut client = Stream::connect(listener.local_addr()?)?;
/// let (server, _) = listener.accept()?;
/// let (pipe, _other_end) = std::io::pipe()?;
///
/// let poller = Poller::new()?;
/// poller.add(&server, 1, Interest::READABLE)?;
/// poller.add(&pipe, 2, Interest::READABLE)?;
/// client.write_all(b"hello")?;
///
/// let mut events = Vec::new();
/// poller.wait(&mut events, None)?;
/// assert_eq!(events[0].token(), 1);
/// # Ok(())
/// # }
/// ```
pub struct Poller(PollSet);

/// What a [`Poller`] can watch: a [`Stream`], a [`Listener`], or any descriptor that epoll can.
pub trait Pollable: Sealed {}

/// What to be told of. Join two with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interest(PollFlags);

/// One member that is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    token: u64,
    ready: PollFlags,
}

impl Poller {
    /// Makes an empty poller.
    pub fn new() -> io::Result<Self> {
        Ok(Self(PollSet::new()?))
    }

    /// Watches `source`, and reports it as `token`, until it is removed or its last clone is closed.
    /// Adding it again, or a clone of a stream or listener, gives [`io::ErrorKind::AlreadyExists`].
    pub fn add(&self, source: &impl Pollable, token: u64, interest: Interest) -> io::Result<()> {
        Ok(self.0.add(source.target(), interest.with_token(token))?)
    }

    /// Changes a member's token and interest. Anything else gives [`io::ErrorKind::NotFound`].
    pub fn modify(&self, source: &impl Pollable, token: u64, interest: Interest) -> io::Result<()> {
        let registration = interest.with_token(token);
        Ok(self.0.modify(source.target(), registration)?)
    }

    /// Stops watching a member. Anything else gives [`io::ErrorKind::NotFound`].
    pub fn remove(&self, source: &impl Pollable) -> io::Result<()> {
        Ok(self.0.remove(source.target())?)
    }

    /// Empties `events`, and waits until it can fill it with members that are ready, or for
    /// `timeout`. A signal may end the wait with [`io::ErrorKind::Interrupted`].
    pub fn wait(&self, events: &mut Vec<Event>, timeout: Option<Duration>) -> io::Result<()> {
        events.clear();
        let report = |token, ready| events.push(Event { token, ready });
        self.0
            .wait(MOST_EVENTS, Deadline::from_duration(timeout), report)?;
        Ok(())
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").finish_non_exhaustive()
    }
}

impl Interest {
    /// A read or an accept would not wait.
    pub const READABLE: Self = Self(PollFlags::IN.union(PollFlags::RDHUP));
    /// A write would not wait: by default, 128 KiB of the peer's ring are free.
    pub const WRITABLE: Self = Self(PollFlags::OUT);

    fn with_token(self, token: u64) -> Registration {
        Registration {
            token,
            interest: self.0,
            is_edge: false,
            is_one_shot: false,
        }
    }
}

impl BitOr for Interest {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Event {
    /// The token that the member was given.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Whether a read or an accept would not wait. That includes the end of input, and an error.
    pub fn is_readable(&self) -> bool {
        self.ready
            .intersects(PollFlags::IN | PollFlags::HUP | PollFlags::ERR)
    }

    /// Whether a write would not wait. That includes one that would fail.
    pub fn is_writable(&self) -> bool {
        self.ready
            .intersects(PollFlags::OUT | PollFlags::HUP | PollFlags::ERR)
    }

    /// Whether no more bytes will come, after any that are unread.
    pub fn is_read_closed(&self) -> bool {
        self.ready.intersects(PollFlags::RDHUP | PollFlags::HUP)
    }

    /// Whether an error is waiting to be taken.
    pub fn is_error(&self) -> bool {
        self.ready.contains(PollFlags::ERR)
    }
}

mod sealed {
    pub trait Sealed {
        fn target(&self) -> super::PollSource<'_>;
    }
}

impl Pollable for Stream {}
impl Pollable for Listener {}
impl<T: AsFd> Pollable for T {}

impl Sealed for Stream {
    fn target(&self) -> PollSource<'_> {
        PollSource::Socket(&self.0)
    }
}

impl Sealed for Listener {
    fn target(&self) -> PollSource<'_> {
        PollSource::Socket(&self.0)
    }
}

impl<T: AsFd> Sealed for T {
    fn target(&self) -> PollSource<'_> {
        PollSource::Descriptor(self.as_fd())
    }
}
