//! The state of a native socket, and the events that it reports to its owner.

use std::net::SocketAddr;

use rsocket_cm::PathRecord;
use rsocket_sys::clock::Nanos;
use rustix::thread::Pid;

use super::backlog::Backlog;
use super::binding::Binding;
use super::dial::Dial;
use super::error::Error;
use super::options::Options;
use crate::config::settings::Level;
use crate::engine::error::Fault;
use crate::engine::stream::Stream;

/// What a stream and its clones have done since it was connected; see `Stream::counters`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes written or committed.
    pub bytes_written: u64,
    /// Bytes read or consumed. A peek does not count.
    pub bytes_read: u64,
    /// The RDMA messages that carried [`Self::bytes_written`].
    pub messages_sent: u64,
    /// Bytes written to the peer's mapped regions.
    pub mapped_bytes_written: u64,
    /// How often a wait has stopped spinning and asked to be woken.
    pub sleeps: u64,
}

/// Something that the socket's owner must act on before it unlocks the socket.
pub enum SocketEvent {
    /// The socket has a stream, and so a doorbell for its waiters to watch.
    Connected,
    /// The service thread should call [`NativeSocket::step`] soon, and until that returns false.
    NeedsService,
    /// The stream has stopped. The owner drops it, which frees its memory and its device.
    StreamEnded(Box<Stream>),
    /// Anything else that may hold a NIC's objects, for the owner to drop.
    Retired(Box<dyn Send>),
    Log(Level, String),
}

#[derive(Default)]
pub(super) enum SocketPhase {
    /// Neither listening nor connecting, though perhaps bound.
    #[default]
    Idle,
    Listening(Box<Backlog>),
    Connecting(Box<Dial>),
    Open,
    /// A NIC is still delivering the last bytes, or the close message. The time is when the close started.
    Closing(CloseCause, Nanos),
    /// The connection has ended, or could not be made.
    Ended,
    /// A forked child's copy of a connection, which only the parent can use.
    Orphaned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CloseCause {
    /// We send the close message, after which the peer reads end of file.
    LocalClose,
    /// We disconnect with no close message, which the peer takes for a reset.
    LocalReset,
    /// The peer has closed, or has died where TCP's kernel would have closed for it.
    PeerClose,
    /// The peer has gone in any other way, or the stream has failed.
    PeerReset(Option<Fault>),
}

/// Bytes that were written while credits were short. They wait in the stream's reservation, which on
/// shared memory is the peer's ring, to be announced by one message.
#[derive(Default)]
pub(super) struct Batch {
    pub len: usize,
    /// A batch has been started since the service thread's last step.
    pub is_recent: bool,
}

/// What the service thread remembers from one step to the next.
#[derive(Default)]
pub(super) struct ServiceState {
    /// The second, on the monotonic clock, of the last check of the link.
    pub probed_in: u64,
    /// The thread's epoll set will report a disconnection.
    pub is_watched: bool,
    /// How soon the thread polls again to move credits, if sooner than its tick.
    pub poll_delay: Option<Nanos>,
}

#[derive(Default)]
pub struct NativeSocket {
    pub options: Options,
    pub counters: Counters,
    pub(super) phase: SocketPhase,
    pub(super) binding: Binding,
    /// Stays after the connection's end only while the program has borrowed some of its memory.
    pub(super) stream: Option<Box<Stream>>,
    /// The bytes that were unread when the stream went, and how many of them have been read since.
    pub(super) leftover: (Vec<u8>, usize),
    pub(super) batch: Batch,
    /// The local address and the peer's, once the connection is made.
    pub(super) endpoints: Option<(SocketAddr, SocketAddr)>,
    pub(super) provider: &'static str,
    pub(super) is_on_nic: bool,
    /// The size of the first window that the peer granted in its ring.
    pub(super) first_window: usize,
    /// What `SO_ERROR` would give.
    pub(super) error: Option<Error>,
    /// A `connect` has reported success, so the next gives `EISCONN`.
    pub(super) is_connect_reported: bool,
    pub(super) read_shut: bool,
    pub(super) write_shut: bool,
    /// The peer has shut down writing, or closed.
    pub(super) has_peer_shut: bool,
    pub(super) is_closed: bool,
    /// The program holds unread bytes of the ring in place, so other reads wait.
    pub(super) is_lent: bool,
    /// The program holds room to write in place, so other writes wait.
    pub(super) is_reserved: bool,
    /// The thread that is ending the process. To the others, an ended socket must look idle.
    pub(super) exiting_thread: Option<Pid>,
    /// Grows whenever a writer has found no room, so that room counts as an edge again.
    pub(super) stalls: u64,
    pub(super) service: ServiceState,
    pub(super) events: Vec<SocketEvent>,
}

impl NativeSocket {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Call [`Self::restore_binding`] after acting on these, since they may hold the socket's port.
    pub fn take_events(&mut self) -> Vec<SocketEvent> {
        std::mem::take(&mut self.events)
    }

    /// Adds [`SocketEvent::NeedsService`] to the events.
    pub fn request_service(&mut self) {
        self.events.push(SocketEvent::NeedsService);
    }

    /// The stream, while it can carry more.
    #[inline]
    pub(super) fn open_stream(&mut self) -> Option<&mut Stream> {
        let is_open = self.is_open();
        self.stream.as_deref_mut().filter(|_| is_open)
    }

    /// Changes phase, and leaves to the owner what the old phase held.
    pub(super) fn enter(&mut self, phase: SocketPhase) {
        match std::mem::replace(&mut self.phase, phase) {
            SocketPhase::Listening(mut backlog) => {
                self.events.push(SocketEvent::Retired(backlog.suspend()));
            }
            SocketPhase::Connecting(dial) => self.events.push(SocketEvent::Retired(dial)),
            _ => {}
        }
    }

    /// Whether the socket has neither listened nor begun to connect.
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, SocketPhase::Idle)
    }

    pub fn is_listening(&self) -> bool {
        matches!(self.phase, SocketPhase::Listening(_))
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.phase, SocketPhase::Connecting(_))
    }

    /// Whether the socket is connected, and its stream can carry more.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, SocketPhase::Open)
    }

    /// Whether a NIC has yet to finish ending the connection.
    pub fn is_closing(&self) -> bool {
        matches!(self.phase, SocketPhase::Closing(..))
    }

    pub fn is_orphaned(&self) -> bool {
        matches!(self.phase, SocketPhase::Orphaned)
    }

    /// Whether the program has closed the socket.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn is_write_shut(&self) -> bool {
        self.write_shut
    }

    pub fn is_on_nic(&self) -> bool {
        self.is_on_nic
    }

    /// Empty until the connection is made.
    pub fn provider(&self) -> &'static str {
        self.provider
    }

    /// The route that the connection takes. Shared memory has none.
    pub fn path(&self) -> Option<PathRecord> {
        self.stream.as_ref()?.id().path().ok()?
    }
}
