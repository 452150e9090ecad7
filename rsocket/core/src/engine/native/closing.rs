//! The ways in which a native connection ends: `shutdown`, `close`, a reset, an exit, a dead peer.
//!
//! A clean end is the protocol's close message, and a disconnection without one is a reset. On a NIC
//! either takes a round trip, which no call here waits for. On shared memory each end also leaves a
//! report in its own memory, from which the survivor of a killed process does what TCP's kernel would.

use std::mem;
use std::net::Shutdown;

use rsocket_sys::clock;
use rsocket_verbs::Freeze;
use rustix::io::Errno;
use rustix::thread::gettid;

use super::binding::Binding;
use super::error::{Error, Result};
use super::socket::{CloseCause, NativeSocket, SocketEvent, SocketPhase};
use crate::config::settings::Level;
use crate::engine::error::Fault;
use crate::engine::stream::Stream;
use crate::engine::wait::retry::RETRY_TIMEOUT;

/// What a close does if the program has left bytes unread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnreadBytes {
    /// The peer gets a reset, as on TCP.
    Reset,
    /// The peer gets end of file, as with librdmacm.
    Ignore,
}

/// Reads the argument of C's `shutdown`.
pub fn parse_shutdown(how: i32) -> Result<Shutdown, Errno> {
    match how {
        libc::SHUT_RD => Ok(Shutdown::Read),
        libc::SHUT_WR => Ok(Shutdown::Write),
        libc::SHUT_RDWR => Ok(Shutdown::Both),
        _ => Err(Errno::INVAL),
    }
}

impl NativeSocket {
    /// Has the peer get a reset however the socket closes, as a zero `SO_LINGER` does.
    pub fn set_resets_on_close(&mut self, resets: bool) {
        self.options.resets_on_close = resets;
        if let Some(stream) = self.open_stream() {
            stream.set_clean_on_death(!resets);
        }
    }

    /// Whether TCP would still have a peer: until a reset, or until both ends have shut down writing.
    pub(super) fn is_connected(&self) -> bool {
        let is_peer_shut = (self.stream.as_ref()).is_some_and(|stream| stream.inbound().is_shut());
        self.endpoints.is_some() && !(self.write_shut && (self.has_peer_shut || is_peer_shut))
    }

    /// Follows every call on the stream, since any of them can find it to be over.
    #[inline]
    pub(super) fn notice_end(&mut self) {
        if self.open_stream().is_some_and(|stream| stream.is_over()) {
            self.start_close(CloseCause::LocalClose);
        }
    }

    /// `cause` is replaced if the stream turns out to be over already.
    #[cold]
    fn start_close(&mut self, mut cause: CloseCause) {
        let batched = self.batch.len as u64;
        let Some(sent) = (self.open_stream()).map(|stream| stream.outbound().sent() + batched)
        else {
            return;
        };
        self.send_batch();
        if let Some(stream) = self.open_stream().filter(|stream| stream.is_over()) {
            let fault = stream.fault();
            let is_clean = stream.inbound().is_ended() || stream.recover_from_dead_peer(sent);
            cause = match is_clean {
                true => CloseCause::PeerClose,
                false => CloseCause::PeerReset(fault),
            };
        } else if cause == CloseCause::LocalReset {
            (self.stream.iter_mut()).for_each(|stream| stream.set_clean_on_death(false));
        }
        self.phase = SocketPhase::Closing(cause, clock::now());
        self.stalls += 1;
        if !self.advance_close() {
            self.request_service();
        }
    }

    /// Takes the next step of a close on a NIC. Returns whether there is nothing more to wait for.
    pub fn advance_close(&mut self) -> bool {
        let (&SocketPhase::Closing(cause, since), Some(stream)) = (&self.phase, &mut self.stream)
        else {
            return true;
        };
        let is_late = clock::now() - since >= RETRY_TIMEOUT;
        let is_done = match cause {
            CloseCause::LocalReset => stream.flush(),
            _ => stream.stop() == Freeze::Done,
        };
        if is_done || is_late {
            self.finish_close();
        }
        is_done || is_late
    }

    fn finish_close(&mut self) {
        let (&SocketPhase::Closing(cause, _), Some(stream)) = (&self.phase, &mut self.stream)
        else {
            return;
        };
        stream.abort();
        stream.disconnect();
        let has_read_end = stream.inbound().is_shut();
        self.has_peer_shut = has_read_end || cause != CloseCause::LocalClose;
        match cause {
            CloseCause::PeerReset(fault) if !has_read_end => self.note_reset(fault),
            // Linux reports a reset after the peer's FIN so. On a NIC this may be a plain exit.
            CloseCause::PeerReset(_) if !self.is_on_nic && !self.write_shut => {
                (self.error, self.write_shut) = (Some(Errno::PIPE.into()), true);
            }
            _ => {}
        }
        self.phase = SocketPhase::Ended;
        self.release_stream();
    }

    fn note_reset(&mut self, fault: Option<Fault>) {
        let error = fault.map(|fault| Error::caused(Errno::CONNRESET, fault));
        let error = self.error.insert(error.unwrap_or(Errno::CONNRESET.into()));
        let cause = error.cause().unwrap_or("the peer went without closing");
        let message = format!("reset, because {cause}");
        self.events.push(SocketEvent::Log(Level::Error, message));
        self.write_shut = true;
    }

    /// Gives the owner a stream that has ended, unless the program has borrowed its memory. Unread
    /// bytes are copied out first, because a device's removal waits for the stream to be dropped.
    #[cold]
    pub(super) fn release_stream(&mut self) {
        let is_free =
            matches!(self.phase, SocketPhase::Ended) && !self.is_lent && !self.is_reserved;
        if let Some(stream) = self.stream.take_if(|_| is_free) {
            if !self.is_closed {
                self.leftover = (vec![0; stream.inbound().unread()], 0);
                stream.peek(0, &mut self.leftover.0);
            }
            self.events.push(SocketEvent::StreamEnded(stream));
        }
    }

    pub fn shutdown(&mut self, how: Shutdown) -> Result<()> {
        let (reading, writing) = (how != Shutdown::Write, how != Shutdown::Read);
        self.poll();
        match self.phase {
            SocketPhase::Listening(_) if reading => self.enter(SocketPhase::Idle),
            SocketPhase::Listening(_) => {}
            SocketPhase::Connecting(_) => self.abort(Errno::CONNRESET.into()),
            _ if self.is_orphaned() || !self.is_connected() => return Err(Errno::NOTCONN.into()),
            _ => {
                self.read_shut |= reading;
                self.write_shut |= writing;
                self.stalls += 1;
                if self.read_shut && self.write_shut {
                    self.start_close(CloseCause::LocalClose);
                } else if writing {
                    self.send_batch();
                    self.open_stream().map(Stream::shutdown);
                    self.notice_end();
                }
            }
        }
        Ok(())
    }

    /// Ends at once whatever the socket was doing. The peer gets a reset, and the program `error`.
    pub fn abort(&mut self, error: Error) {
        self.start_close(CloseCause::LocalReset);
        self.finish_close();
        self.enter(SocketPhase::Ended);
        (self.error, self.write_shut) = (Some(error), true);
        self.stalls += 1;
    }

    /// Resets any connection and makes the socket idle, as `connect` with `AF_UNSPEC` does.
    pub fn disconnect(&mut self) {
        self.abort(Errno::CONNRESET.into());
        *self = Self {
            binding: mem::take(&mut self.binding),
            events: self.take_events(),
            ..Self::new(self.options)
        };
    }

    /// Starts the program's last `close`. While [`Self::is_closing`], the service thread finishes it.
    pub fn close(&mut self, unread: UnreadBytes) {
        if mem::replace(&mut self.is_closed, true) {
            return;
        }
        self.poll();
        // A loan that is still out has been forgotten, since it would have borrowed the socket.
        (self.is_lent, self.is_reserved) = (false, false);
        (self.read_shut, self.write_shut) = (true, true);
        let resets = self.must_reset(unread);
        match self.phase {
            SocketPhase::Open if resets => self.start_close(CloseCause::LocalReset),
            SocketPhase::Open => self.start_close(CloseCause::LocalClose),
            SocketPhase::Closing(..) => {}
            _ => self.enter(SocketPhase::Ended),
        }
        self.release_stream();
        (self.binding, self.leftover) = (Binding::default(), Default::default());
    }

    fn must_reset(&self, unread: UnreadBytes) -> bool {
        self.options.resets_on_close || unread == UnreadBytes::Reset && self.unread() > 0
    }

    /// Returns whether all that was written is safe from this process's end. If not, call it again.
    pub fn flush(&mut self) -> bool {
        self.send_batch();
        let is_flushed = (self.open_stream())
            .is_none_or(|stream| stream.flush() && (stream.is_control_acked() || stream.is_over()));
        is_flushed && self.advance_close()
    }

    /// Records that the calling thread is ending the process. The calls of other threads then wait,
    /// where they would have seen the end of the connection that the exit brings about.
    pub fn note_exit(&mut self) {
        self.exiting_thread = Some(gettid());
    }

    #[inline]
    pub(super) fn is_another_thread_exiting(&self) -> bool {
        self.exiting_thread.is_some_and(|thread| thread != gettid())
    }

    /// At exit, ends the stream as the kernel would, but leaves it readable. Returns as [`Self::flush`] does.
    pub fn shut_down_for_exit(&mut self) -> bool {
        self.poll();
        if self.is_open() && !self.write_shut && !self.must_reset(UnreadBytes::Reset) {
            // This cannot fail on an open socket that can still write.
            let _ = self.shutdown(Shutdown::Write);
        }
        self.flush()
    }

    /// What `SO_ERROR` gives. On a listener, that is why the last client was turned away.
    pub fn take_error(&mut self) -> Option<Error> {
        self.poll();
        match &mut self.phase {
            SocketPhase::Listening(backlog) => backlog.refusal.take(),
            SocketPhase::Orphaned => Some(Errno::CONNABORTED.into()),
            _ => self.error.take(),
        }
    }
}
