//! Writing and reading a stream in its rings' own memory, which saves a copy at each end.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;

use rsocket_core::engine::api::{SocketState, WaitLimit};
use rsocket_core::engine::native::SEND_ROOM;
use rustix::event::PollFlags;

use crate::stream::Stream;
use crate::view::View;

/// Room for the next bytes of a stream; see [`Stream::reserve`]. Dropping it sends nothing.
#[derive(Debug)]
#[must_use = "nothing is sent until it is committed"]
pub struct Reservation<'a> {
    stream: &'a Stream,
    room: View<'a>,
}

/// The next unread bytes of a stream; see [`Stream::borrow_received`]. Dropping it leaves them unread.
#[derive(Debug)]
#[must_use = "the bytes stay unread until they are consumed"]
pub struct Received<'a> {
    stream: &'a Stream,
    bytes: View<'a>,
}

impl Stream {
    /// Waits, as a write would, for room to make the next bytes in. On shared memory that room is
    /// in the peer's ring, and on a NIC it is the send buffer, so either way it saves a copy.
    ///
    /// The room has at most `most` bytes, and at least one if `most` allows. As a write can be
    /// short, so can it: ask again for the rest. Until it is committed or dropped, writes through
    /// clones of the stream wait.
    ///
    /// ```
    /// # fn main() -> std::io::Result<()> {
    /// # let listener = rsocket::Listener::bind("127.0.0.1:0")?;
    /// # let mut sender = rsocket::Stream::connect(listener.local_addr()?)?;
    /// # let (mut receiver, _) = listener.accept()?;
    /// let room = sender.reserve(5)?;
    /// let len = room.view().len();
    /// room.view().write_at(0, &b"hello"[..len]);
    /// room.commit(len)?;
    ///
    /// let received = receiver.borrow_received()?.expect("the stream has not ended");
    /// let mut first = [0];
    /// received.view().read_at(0, &mut first);
    /// received.consume(1);
    /// assert_eq!(&first, b"h");
    /// # Ok(())
    /// # }
    /// ```
    pub fn reserve(&mut self, most: usize) -> io::Result<Reservation<'_>> {
        // SAFETY: the reservation borrows the stream, and lends the window only until it commits.
        let attempt = |state: &mut SocketState| unsafe { state.try_reserve(most) };
        let room = (self.0).retry(SEND_ROOM, &mut WaitLimit::SocketDefault, attempt)?;
        Ok(Reservation {
            stream: self,
            room: View(room),
        })
    }

    /// Waits, as a read would, and lends some unread bytes where they lie in the ring. Returns
    /// `None` at the end of the stream.
    ///
    /// There is at least one byte. More may be waiting behind them, and come only once these are
    /// consumed. Until then, or until they are dropped, reads through clones of the stream wait.
    pub fn borrow_received(&mut self) -> io::Result<Option<Received<'_>>> {
        // SAFETY: the loan borrows the stream, and lends the window only until it is given back.
        let attempt = |state: &mut SocketState| unsafe { state.try_lend() };
        let bytes = (self.0).retry(PollFlags::IN, &mut WaitLimit::SocketDefault, attempt)?;
        Ok(bytes.map(|bytes| Received {
            stream: self,
            bytes: View(bytes),
        }))
    }
}

impl Reservation<'_> {
    /// The room. It holds whatever the stream last carried there.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.room
    }

    /// Sends the first `len` bytes. It never waits, and fails as a write would if the stream has ended.
    ///
    /// # Panics
    /// If `len` is more than was reserved.
    #[track_caller]
    pub fn commit(self, len: usize) -> io::Result<()> {
        let reserved = self.room.len();
        assert!(
            len <= reserved,
            "{len} bytes were committed, and {reserved} reserved"
        );
        Ok(ManuallyDrop::new(self).stream.0.lock()?.commit(len)?)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        // Committing nothing fails only in a forked child.
        let _ = self.stream.0.lock().map(|mut state| state.commit(0));
    }
}

impl Received<'_> {
    /// The bytes.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.bytes
    }

    /// Counts the first `len` bytes as read, which frees their room for the peer.
    ///
    /// # Panics
    /// If `len` is more than was lent.
    #[track_caller]
    pub fn consume(self, len: usize) {
        let lent = self.bytes.len();
        assert!(len <= lent, "{len} bytes were consumed, and {lent} lent");
        ManuallyDrop::new(self).end_loan(len);
    }

    fn end_loan(&self, len: usize) {
        if let Ok(mut state) = self.stream.0.lock() {
            state.end_loan(len);
        }
    }
}

impl Drop for Received<'_> {
    fn drop(&mut self) {
        self.end_loan(0);
    }
}
