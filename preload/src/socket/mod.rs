//! A TCP socket, and the rings beside it.
//!
//! Its [`Path`] starts as TCP, becomes rings once the connection is busy and the peer is found, and
//! goes back through draining when either end hands back. Waiting for the peer's program happens outside a
//! socket's lock. Under it are only brief work, a card's round trip that cannot be put off, a word with a relay or a forked
//! child, and a survey of `/proc`.

mod backpressure;
mod blocking;
mod budget;
mod copying;
mod hand_back;
mod hand_over;
mod hold;
mod keep_alive;
mod leaving;
mod leftover;
mod linger;
mod link;
mod logging;
mod merge;
mod native;
mod numbers;
mod options;
mod quest;
mod readiness;
mod receive;
pub mod reclaim;
mod reconnect;
mod ring_totals;
mod room;
mod scatter;
mod search;
mod send;
mod sharing;
mod showing;
mod sleeper;
mod small_ring;
mod spill_policy;
mod splice;
mod stand_in;
mod steady;
pub mod tcp_info;
mod tending;
mod transfer;
mod upgrade;
mod urgent;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;

pub use budget::may_track;
pub use hand_over::{Heir, bequeath, expose_all, recall_from_idle_relays, relay_unread_bytes};
use leftover::Leftover;
use link::Link;
pub use native::{Fork, Native};
use rsocket_sys::Descriptor;
pub use scatter::Scatter;
use search::Search;
pub use send::{HARMLESS_FLAGS, LONGEST_CALL};
pub use sharing::Closing;
pub use sleeper::Sleeper;
use stand_in::Relaying;
pub use tending::{finish_closes, finish_leaving, leave_cards};

use crate::coverage;
use crate::epoll::Watch;
use crate::runtime::clock::Nanos;
use crate::runtime::config;
use crate::runtime::lock::{Guard, Lock};
use crate::share::holders::Sharing;
use crate::stats::reason::Reason;
use crate::sys::tcp::{self, Linger};

pub struct Socket {
    state: Lock<State>,
    /// Held by a send that has to let go of `state` midway, to keep other threads' bytes out of it.
    turn: Lock<()>,
    pub is_native: bool,
    /// It has had rings, and may have them still.
    has_upgraded: AtomicBool,
}

enum Path {
    Tcp(Search),
    Rings(Box<Link>),
    /// The rings are gone, and some of their bytes have yet to be read.
    Draining(Box<Leftover>),
    /// For the whole life of a socket that was made in native mode.
    Native(Box<Native>),
}

/// Bytes that the program has moved.
#[derive(Default)]
struct Counters {
    tcp_read: u64,
    tcp_written: u64,
    /// Another holder may have moved some, so the kernel's counts must be taken first.
    lacks_reads: bool,
    lacks_writes: bool,
    /// On rings that are gone; see [`State::ring_received`].
    ring_received: u64,
    ring_sent: u64,
}

pub struct State {
    path: Path,
    /// Every number that the socket has. Empty once it is closed.
    fds: Vec<RawFd>,
    /// Why it is on TCP, when it is.
    reason: Reason,
    addresses: Option<(SocketAddr, SocketAddr)>,
    counters: Counters,
    keep_alive: keep_alive::KeepAlive,
    history: tcp_info::History,
    showing: showing::Showing,
    /// Threads in a kernel call on it, which a ring could not wake and whose bytes are not counted yet.
    kernel_readers: u32,
    kernel_writers: u32,
    write_shut: bool,
    /// Set while we make it not writable: when a wait for output must check it again.
    send_blocked_until: Option<Nanos>,
    /// It came from `accept`, and so is the end that calls the other through a card.
    pub was_accepted: bool,
    pub is_listener: bool,
    /// Ring bytes were lost, and the kernel's socket was past being reset. End of file must not show.
    owes_reset: bool,
    /// Rings on a card that have ended, kept until they have stopped and their sleepers have woken.
    #[allow(clippy::vec_box)]
    buried: Vec<Box<Link>>,
    /// Set while another process may hold it too.
    shared: Option<Sharing>,
    relaying: Relaying,
    /// Calls that are waiting on it, and the number that keeps it open for them after its `close`.
    holds: u32,
    ghost: Option<Descriptor>,
    is_close_reported: bool,
    /// Until when its `close` waits for the NIC, because of `SO_LINGER`.
    linger: Option<crate::runtime::clock::Nanos>,
    /// The program's `SO_LINGER`, while bytes that are unread on the rings at exit have us set it to reset.
    linger_at_exit: Option<Linger>,
    /// What a listener passes on to the connections that it accepts.
    legacy: Option<Reason>,
    pub watches: Vec<Watch>,
}

impl Socket {
    pub fn new(fd: RawFd, reason: Reason) -> Self {
        let state = State {
            path: Path::Tcp(Search::new(0)),
            fds: vec![fd],
            legacy: reason.is_inherited().then(|| reason.clone()),
            reason,
            addresses: None,
            counters: Counters::default(),
            keep_alive: keep_alive::KeepAlive::new(),
            history: tcp_info::History::default(),
            showing: showing::Showing::default(),
            kernel_readers: 0,
            kernel_writers: 0,
            write_shut: false,
            send_blocked_until: None,
            was_accepted: false,
            owes_reset: false,
            buried: Vec::new(),
            shared: None,
            is_listener: false,
            relaying: Relaying::default(),
            holds: 0,
            ghost: None,
            is_close_reported: false,
            linger: None,
            linger_at_exit: None,
            watches: Vec::new(),
        };
        Self {
            state: Lock::new(state),
            turn: Lock::new(()),
            is_native: false,
            has_upgraded: AtomicBool::new(false),
        }
    }

    pub fn native(fd: RawFd, native: Box<Native>) -> Self {
        let socket = Self {
            is_native: true,
            ..Self::new(fd, Reason::NotBusy)
        };
        socket.lock().path = Path::Native(native);
        socket
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, State> {
        let mut state = self.state.lock();
        if state.relaying.may_move {
            state.follow();
        }
        state
    }

    /// In a forked child. Another of the parent's threads may have been in the middle of a send.
    pub fn leave_parent(&self) {
        self.turn.reset();
        self.lock().leave_parent();
    }

    /// Takes any stand-in, before a call that only the kernel sees.
    pub fn catch_up(&self) {
        drop(self.lock());
    }

    /// Makes the program's own call, with no lock held, and then runs `leave` under the lock. It
    /// does that when cancellation unwinds out of the call, too.
    fn call_kernel<T>(
        &self,
        kernel: impl FnOnce() -> T,
        leave: fn(&mut State),
    ) -> (T, Guard<'_, State>) {
        struct Cancelled<'a>(&'a Socket, fn(&mut State));
        impl Drop for Cancelled<'_> {
            fn drop(&mut self) {
                (self.1)(&mut self.0.lock());
            }
        }
        let cancelled = Cancelled(self, leave);
        let result = kernel();
        std::mem::forget(cancelled);
        let mut state = self.lock();
        leave(&mut state);
        (result, state)
    }
}

impl State {
    /// A number for our own system calls. It cannot be closed while the lock is held.
    #[inline]
    fn fd(&self) -> RawFd {
        self.fds.first().copied().unwrap_or(-1)
    }

    /// Another thread has closed it during our call.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.fds.is_empty() || self.ghost.is_some()
    }

    #[inline]
    fn link(&mut self) -> Option<&mut Link> {
        match &mut self.path {
            Path::Rings(link) => Some(link),
            _ => None,
        }
    }

    /// The rings beside TCP, or those of a native connection.
    #[inline]
    fn any_link(&mut self) -> Option<&mut Link> {
        match &mut self.path {
            Path::Rings(link) => Some(link),
            Path::Native(native) => native.link(),
            _ => None,
        }
    }

    /// Whether reads and waits are ours to do, because bytes may be where the kernel cannot see them.
    #[inline]
    pub fn reads_ring(&self) -> bool {
        match &self.path {
            Path::Tcp(_) => false,
            Path::Rings(link) => link.stream.inbound().is_offering(),
            Path::Draining(_) | Path::Native(_) => true,
        }
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        matches!(self.path, Path::Draining(_))
    }

    /// Grows whenever bytes arrive on a ring.
    #[inline]
    pub fn ring_received(&self) -> u64 {
        match &self.path {
            Path::Rings(link) => self.counters.ring_received + link.stream.inbound().received(),
            Path::Native(native) => native.totals().1,
            _ => self.counters.ring_received,
        }
    }

    /// Call this once the kernel's socket is listening.
    pub fn note_listening(&mut self) {
        self.is_listener = true;
        if !config::settings().ports.is_everything()
            && !matches!(self.path, Path::Native(_))
            && let Some(local) = tcp::local_address(self.fd())
            && let Err(reason) = Reason::check_port(local.port())
        {
            self.explain(reason);
        }
        if self.legacy.is_some() {
            self.start_showing();
        }
    }

    /// Returns the reason that a connection accepted from this socket starts with.
    pub fn note_accept(&mut self) -> Reason {
        self.is_listener = true;
        if let (None, Some(reason)) = (&self.legacy, coverage::reason()) {
            // Its record names the cause for the connections that have none.
            self.explain(reason);
            self.start_showing();
        }
        self.renew_record();
        self.legacy.clone().unwrap_or(Reason::NotBusy)
    }
}
