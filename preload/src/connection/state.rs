//! The [`Connection`] type: its fields, its counts, and what it reports to the log and to `rsocket ss`.
//!
//! The [parent module](super) defines the terms.

use std::fmt::{Arguments, Display};
use std::net::SocketAddr;
use std::os::fd::RawFd;

use rsocket_core::config::stats::{Counts, SocketStatus};
use rustix::net::sockopt::Timeout;

use super::host::Host;
use super::kernel_socket::OptionCache;
use super::leftover::Leftover;
use super::link::{Link, Overrides};
use super::machines::{Life, Owner, Policy};
use super::ring_totals::History;
use super::search::Search;
use crate::runtime::clock::{Deadline, Nanos};
use crate::runtime::log::Level;
use crate::stats::reason::{InheritedReason, Reason};
use crate::stats::record::{self, StatsRecord, log_about};

/// A TCP socket, with rings beside it while it is busy.
pub struct Connection<H: Host> {
    pub host: H,
    pub(super) path: Path<H::Ticket>,
    pub(super) owner: Owner<H::Ticket>,
    pub(super) life: Life,
    pub(super) policy: Policy,
    /// Why the connection is on TCP, when it is. The reason is only shown, and decides nothing.
    pub(super) reason: Reason,
    /// What the socket would pass on to the connections that it accepts, should it listen.
    pub inherited_reason: InheritedReason,
    /// This end's address and the peer's, once the connection has been busy.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    /// The end that came from `accept` is the one that calls the other through a NIC.
    pub was_accepted: bool,
    pub counters: Counters,
    pub calls: Calls,
    pub history: History,
    pub stats: StatsRecord,
    pub(super) ending: Ending,
    /// The tick of the last write to TCP, from which the next keep-alive is due.
    pub(super) last_tcp_write: Nanos,
    /// Set while we report the socket as not writable: when a wait for output must poll it again.
    pub(super) send_blocked_until: Option<Nanos>,
    /// Stopped rings on a NIC, kept until the threads that sleep on their doorbells have woken.
    #[allow(clippy::vec_box)]
    pub(super) stopped_links: Vec<Box<Link>>,
}

/// Where the connection's bytes go. The path moves down this list, and from the last state to the first.
pub(super) enum Path<Ticket: Copy> {
    Tcp(Search),
    Rings(Box<Link>),
    /// A fallback that began at this time waits for a round trip to the peer's NIC. The ring is still read.
    Leaving(Box<Link>, Nanos),
    /// The rings are gone, and some of their bytes have yet to be read.
    Draining(Box<Leftover<Ticket>>),
}

/// Bytes that the program has moved.
#[derive(Default)]
pub struct Counters {
    pub tcp_read: u64,
    pub tcp_written: u64,
    /// Another holder may have moved some, so these must be taken from the kernel before an upgrade.
    pub(super) is_read_count_stale: bool,
    pub(super) is_write_count_stale: bool,
    /// On earlier rings, which have gone.
    pub(super) ring_received: u64,
    pub(super) ring_sent: u64,
}

impl Counters {
    pub(super) fn invalidate(&mut self) {
        (self.is_read_count_stale, self.is_write_count_stale) = (true, true);
    }
}

/// The program's calls that are under way with the socket's lock dropped.
#[derive(Default)]
pub struct Calls {
    /// Threads in the kernel, which a ring could not wake, and whose bytes are not counted yet.
    pub kernel_readers: u32,
    pub kernel_writers: u32,
    /// Threads that wait in our own code. As on Linux, they keep the socket open past its `close`.
    pub waiters: u32,
}

#[derive(Default)]
pub(super) struct Ending {
    pub is_read_shut: bool,
    pub is_write_shut: bool,
    /// Ring bytes were lost, and the kernel's socket could not be reset. End of file must not show.
    pub owes_reset: bool,
}

impl<H: Host + AsMut<T>, T> AsMut<T> for Connection<H> {
    fn as_mut(&mut self) -> &mut T {
        self.host.as_mut()
    }
}

impl<H: Host> Connection<H> {
    /// `reason` is [`Reason::NotBusy`], unless something keeps the socket on TCP from the start.
    pub fn new(host: H, reason: Reason) -> Self {
        let mut inherited_reason = InheritedReason::default();
        inherited_reason.note(&reason);
        Self {
            host,
            path: Path::Tcp(Search::new::<H>(0)),
            owner: Owner::Sole,
            life: Life::Open,
            policy: Policy::Eligible.after(&reason),
            reason,
            inherited_reason,
            addresses: None,
            was_accepted: false,
            counters: Counters::default(),
            calls: Calls::default(),
            history: History::default(),
            stats: StatsRecord::default(),
            ending: Ending::default(),
            last_tcp_write: H::tick(),
            send_blocked_until: None,
            stopped_links: Vec::new(),
        }
    }

    #[inline]
    pub fn owner(&self) -> Owner<H::Ticket> {
        self.owner
    }

    #[inline]
    pub fn life(&self) -> Life {
        self.life
    }

    pub fn can_never_upgrade(&self) -> bool {
        self.policy == Policy::Never || self.life != Life::Open
    }

    #[inline]
    pub fn link(&self) -> Option<&Link> {
        match &self.path {
            Path::Rings(link) | Path::Leaving(link, _) => Some(link),
            _ => None,
        }
    }

    #[inline]
    pub fn link_mut(&mut self) -> Option<&mut Link> {
        match &mut self.path {
            Path::Rings(link) | Path::Leaving(link, _) => Some(link),
            _ => None,
        }
    }

    /// Whether the connection has rings, and they pass `test`.
    #[inline]
    pub fn link_is(&self, test: impl FnOnce(&Link) -> bool) -> bool {
        self.link().is_some_and(test)
    }

    #[inline]
    pub fn has_rings(&self) -> bool {
        self.link().is_some()
    }

    pub fn is_on_nic(&self) -> bool {
        self.link_is(|link| link.stream.is_on_nic())
    }

    /// Whether the connection has fds open for finding its peer.
    pub fn is_searching(&self) -> bool {
        matches!(&self.path, Path::Tcp(search) if search.is_active())
    }

    pub fn is_searching_through_nic(&self) -> bool {
        matches!(&self.path, Path::Tcp(search) if search.is_remote())
    }

    #[inline]
    pub fn is_leaving(&self) -> bool {
        matches!(self.path, Path::Leaving(..))
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        matches!(self.path, Path::Draining(_))
    }

    /// Whether input may be where the kernel cannot see it, so that reads and waits are ours to do.
    #[inline]
    pub fn reads_ring(&self) -> bool {
        self.is_draining() || self.link_is(|link| link.stream.inbound().is_offering())
    }

    /// Whether the peer has offered its ring, and we may still write to it.
    pub fn writes_ring(&self) -> bool {
        self.link_is(|link| link.stream.may_send())
    }

    pub fn doorbell(&self) -> Option<RawFd> {
        self.link()?.doorbell_fd()
    }

    /// Ring bytes that the program has yet to read. Other holders may have read some since the last call.
    pub fn unread(&mut self) -> usize {
        match &mut self.path {
            Path::Tcp(_) => 0,
            Path::Rings(link) | Path::Leaving(link, _) => link.stream.inbound().unread(),
            Path::Draining(leftover) => leftover.unread(),
        }
    }

    /// Grows whenever bytes arrive on a ring.
    #[inline]
    pub fn ring_received(&self) -> u64 {
        let inbound = self.link().map(|link| link.stream.inbound());
        self.counters.ring_received + inbound.map_or(0, |inbound| inbound.received())
    }

    #[inline(always)]
    pub fn counts(&self) -> Counts {
        let on_link = self.link().map_or(0, |link| link.stream.outbound().sent());
        Counts {
            ring_sent: self.counters.ring_sent + on_link,
            ring_received: self.ring_received(),
            tcp_sent: self.counters.tcp_written,
            tcp_received: self.counters.tcp_read,
        }
    }

    /// Runs `work` on the cached options. Without rings another process may change them, so none are kept.
    #[inline]
    pub fn with_options<T>(&mut self, work: impl FnOnce(&mut OptionCache, H::Socket) -> T) -> T {
        let socket = self.host.socket();
        match self.link_mut() {
            Some(link) => work(&mut link.options, socket),
            None => work(&mut OptionCache::default(), socket),
        }
    }

    #[inline]
    pub fn is_nonblocking(&mut self) -> bool {
        self.with_options(OptionCache::is_nonblocking)
    }

    pub fn timeout(&mut self, direction: Timeout) -> Deadline {
        self.with_options(|options, socket| options.timeout(socket, direction))
    }

    /// Runs `work` on the options that we have set against the program's values, if there can be any.
    pub fn with_overrides<T: Default>(
        &mut self,
        work: impl FnOnce(&mut Overrides, H::Socket) -> T,
    ) -> T {
        let socket = self.host.socket();
        match &mut self.path {
            Path::Tcp(_) => T::default(),
            Path::Rings(link) | Path::Leaving(link, _) => work(&mut link.overrides, socket),
            Path::Draining(left) => left.with_overrides(|overrides| work(overrides, socket)),
        }
    }

    /// Changes the policy for an event that keeps the connection on TCP, and reports that event.
    pub fn keep_on_tcp(&mut self, event: Reason) {
        self.policy = self.policy.after(&event);
        self.inherited_reason.note(&event);
        self.set_fallback_reason(event);
    }

    /// Changes only what the user is told. The first permanent reason stays, as does a closed connection's.
    pub(super) fn set_fallback_reason(&mut self, reason: Reason) {
        // Each new attempt starts without an answer, which says less than the last one's refusal.
        let says_less = reason == Reason::NoAnswer && matches!(self.reason, Reason::Distrust(_));
        let is_final = self.reason.is_permanent() || self.life != Life::Open;
        if is_final || self.reason == reason || says_less {
            return;
        }
        let level = reason.log_level().unwrap_or(self.routine_log_level());
        self.log(level, format_args!("on TCP, because {reason}"));
        self.reason = reason;
        self.publish_stats();
    }

    /// Only a connection that has been busy is worth a line at the `info` level.
    fn routine_log_level(&self) -> Level {
        self.addresses.map_or(Level::Debug, |_| Level::Info)
    }

    pub fn log(&self, level: Level, message: Arguments<'_>) {
        log_about(self.host.fd(), self.addresses, level, message);
    }

    pub(super) fn log_ending(&self, ending: &str) {
        let level = self.routine_log_level();
        let lane = match self.link().map(|link| &link.receiver.hindrance) {
            Some(None) => None,
            Some(Some(hindrance)) => Some(("with its input on TCP", hindrance as &dyn Display)),
            None => Some(("on TCP", &self.reason as &dyn Display)),
        };
        let (fd, counts) = (self.host.fd(), self.counts());
        record::log_ending(fd, self.addresses, level, ending, lane, counts);
    }

    /// Gets the connection a record for `rsocket ss`, unless it has a current one.
    #[cold]
    pub fn start_stats(&mut self) {
        self.stats.claim(self.host.fd());
        self.publish_stats();
    }

    /// Updates the record for `rsocket ss`. Call this after any change but of the counts.
    pub fn publish_stats(&self) {
        self.stats.publish(self.counts(), || {
            // A `vfork` child can only stop the rings, and leaves them for its parent to drop.
            let link = self.link().filter(|link| !link.stream.is_over());
            SocketStatus {
                local: self.addresses.map(|(local, _)| local),
                peer: self.addresses.map(|(_, peer)| peer),
                provider: link.map(|link| link.stream.provider().into()),
                cause: match link {
                    Some(link) => link.receiver.hindrance.map(|hindrance| hindrance.cause()),
                    None => Some(self.reason.cause()),
                },
                ..SocketStatus::default()
            }
        });
    }

    #[inline(always)]
    pub(super) fn publish_counts(&self) {
        self.stats.publish_counts(|| self.counts());
    }
}
