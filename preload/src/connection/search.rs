//! Finds the other end of a busy connection, a step at a time, from inside the program's own calls.
//!
//! On one host both ends do the same: call the *rendezvous*, an address named after the two kernel
//! sockets, and listen there if nobody answers. No step waits, and the steps grow further apart while
//! nothing comes of them. A search through a NIC is left to the service thread.
//!
//! Time is counted in *work*: the calls that have moved data, plus one for each [`BYTES_PER_CALL`].

use std::net::SocketAddr;

use rsocket_cm::{Address, Event, Id, Rejection, Setting};
use rsocket_core::engine::HandshakeProgress::{Done, Waiting};
use rsocket_core::engine::{self, Handshake, HandshakeProgress, Stream};
use rsocket_core::protocol::{Dialect, Geometry};

use super::host::{Ends, Host, Route};
use super::kernel_socket::KernelSocket;
use crate::budget::{Cost, LARGEST_PEER_RING, Reservation};
use crate::runtime::service::{TaskHandle, TaskId};
use crate::stats::reason::Reason;

const BYTES_PER_CALL: u64 = 16 << 10;
/// The work that makes a connection busy: 48 round trips or 1.5 MiB, which leaves the handshake
/// time to end within 64 or 4 MiB.
const BUSY: u64 = 96;
/// An end listens through this much work, in case its peer makes far fewer calls than it does.
const LISTENING_WORK: u64 = 10_000;
/// After this much work, a peer that has the library would have called, or would be listening.
const ANSWERING_WORK: u64 = 1024;
/// The most calls between two polls of a rendezvous or a handshake.
const MAX_POLL_INTERVAL: u64 = 256;
/// The most work between two attempts, since a peer that has forked may be free again at any time.
const MAX_BACKOFF: u64 = 8192;
/// The work before an obstacle is checked again. It is prime, so that the checks fall on each of a
/// program's calls in turn.
const POSTPONEMENT: u64 = 31;

#[derive(Default)]
enum SearchPhase {
    /// Until the work reaches `next_attempt`.
    #[default]
    Idle,
    Listening(Listening),
    Handshaking(Box<Handshake>, Reservation),
    /// The service thread is searching through a NIC.
    Remote(TaskHandle),
}

struct Listening {
    id: Box<Id>,
    /// The work at which to stop.
    until: u64,
    /// When to look for a peer of an earlier release, and its user. `None` once that is done.
    probe: Option<(u64, u32)>,
}

#[derive(Default)]
pub struct Search {
    phase: SearchPhase,
    calls: u64,
    bytes: u64,
    next_attempt: u64,
    has_listened: bool,
    /// Times that the rendezvous was taken, with nobody listening there yet.
    collisions: u32,
    /// Calls of any kind since the phase began, and the count at which to poll again.
    phase_calls: u64,
    next_poll: u64,
    /// Earlier upgrades in a row that have not paid for themselves.
    pub upgrades: u32,
}

/// The connected stream and its memory, once a step has found the peer. A step that fails does not end
/// the search unless its reason is permanent.
pub type Found = Option<(Box<Stream>, Reservation)>;

impl Search {
    /// Each upgrade that did not pay doubles the wait for the next.
    pub fn new<H: Host>(upgrades: u32) -> Self {
        Self {
            next_attempt: match upgrades {
                0 if H::upgrades_eagerly() => 0,
                _ => BUSY << upgrades.saturating_sub(1).min(12),
            },
            upgrades,
            ..Self::default()
        }
    }

    #[inline]
    pub fn note_transfer(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes as u64;
        self.phase_calls += bytes as u64 / BYTES_PER_CALL;
    }

    #[inline]
    fn work(&self) -> u64 {
        self.calls + self.bytes / BYTES_PER_CALL
    }

    /// Whether the calls have been large enough on average to start on a large ring.
    pub fn is_bulky(&self) -> bool {
        self.bytes / self.calls.max(1) > Geometry::DEFAULT.growth_threshold() as u64
    }

    /// Counts a call, and says whether it should take a step.
    #[inline]
    pub fn count_call(&mut self) -> bool {
        self.phase_calls += 1;
        match self.phase {
            SearchPhase::Idle => self.work() >= self.next_attempt,
            SearchPhase::Remote(_) => false,
            _ => self.phase_calls >= self.next_poll,
        }
    }

    /// Whether an attempt is under way, and so holds fds.
    pub fn is_active(&self) -> bool {
        !matches!(self.phase, SearchPhase::Idle)
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.phase, SearchPhase::Remote(_))
    }

    /// Ends the service thread's task. Returns false if that had been cancelled.
    pub fn finish_remote(&mut self, task_id: TaskId) -> bool {
        let is_current = matches!(&self.phase, SearchPhase::Remote(task) if task.id() == task_id);
        if is_current {
            // A peer that has been found before is worth looking for again soon.
            let backoff = if self.upgrades > 0 { 0 } else { self.work() };
            (self.phase, self.has_listened) = (SearchPhase::Idle, true);
            self.next_attempt = self.work() + backoff + BUSY;
        }
        is_current
    }

    /// Whether the search has listened in vain, and now only calls from time to time.
    pub fn has_given_up(&self) -> bool {
        self.has_listened && !self.is_active()
    }

    /// Ends any attempt that is under way, and closes its fds.
    pub fn cancel(&mut self) {
        if self.is_active() {
            self.has_listened = false;
            self.enter(SearchPhase::Idle);
        }
    }

    /// Waits a little for an obstacle to pass.
    pub fn postpone(&mut self) {
        self.cancel();
        self.next_attempt = self.work() + POSTPONEMENT;
    }

    /// Drops any back-off, because an obstacle has passed.
    pub fn resume(&mut self) {
        self.has_listened = false;
        self.next_attempt = self.next_attempt.min(self.work().max(BUSY));
    }

    fn enter(&mut self, phase: SearchPhase) {
        (self.phase, self.phase_calls, self.next_poll) = (phase, 0, 0);
        self.next_attempt = self.next_attempt.max(self.work() + 1);
    }

    /// Takes one step. Each new attempt reads the connection's `addresses` afresh.
    pub fn step<H: Host>(
        &mut self,
        host: &mut H,
        addresses: &mut Option<(SocketAddr, SocketAddr)>,
        was_accepted: bool,
    ) -> Result<Found, Reason> {
        self.next_poll = self.phase_calls + (self.phase_calls / 8).min(MAX_POLL_INTERVAL);
        let collisions = self.collisions;
        let stepped = match std::mem::take(&mut self.phase) {
            SearchPhase::Idle | SearchPhase::Remote(_) => {
                *addresses = host.socket().addresses();
                let ends = addresses.map(|(local, peer)| Ends {
                    local,
                    peer,
                    was_accepted,
                });
                ends.map_or(Ok(None), |ends| self.begin(host, ends))
            }
            SearchPhase::Listening(listening) => self.listen::<H>(listening, *addresses),
            SearchPhase::Handshaking(handshake, reserved) => self.handshake(handshake, reserved),
        };
        if !self.is_active() && !matches!(stepped, Err(Reason::Scanning)) {
            // Both ends become busy at once, so they often collide, and the peer is then about to listen.
            let backoff = match self.collisions > collisions {
                true => 1 << collisions.min(32),
                false => MAX_BACKOFF.min(self.work() + 1),
            };
            self.next_attempt = self.work() + backoff;
        }
        stepped
    }

    fn begin<H: Host>(&mut self, host: &mut H, ends: Ends) -> Result<Found, Reason> {
        let (user, rendezvous) = match host.route(ends)? {
            Route::Later => return Ok(None),
            Route::SharedMemory { user, rendezvous } => (user, rendezvous),
            Route::Nic(task) => {
                self.enter(SearchPhase::Remote(task));
                return Err(Reason::NoAnswer);
            }
        };
        rsocket_sys::fault_point!("call.starting");
        let reserved = H::reserve(Cost::Connection)?;
        H::check_spare_fds(false)?;
        match call(rendezvous, user).map_err(to_reason)? {
            Some(Done(stream)) => return Ok(Some((stream, reserved))),
            Some(Waiting(handshake)) => self.enter(SearchPhase::Handshaking(handshake, reserved)),
            None if self.has_listened => {}
            None => {
                H::check_spare_fds(true)?;
                self.start_listening(rendezvous, user)?;
            }
        }
        Err(Reason::NoAnswer)
    }

    fn start_listening(&mut self, rendezvous: Address, user: u32) -> Result<(), Reason> {
        let mut id = Box::new(new_id(user)?);
        id.bind(rendezvous)?;
        match id.listen(4) {
            Err(rsocket_cm::Error::AddressInUse(_)) => self.collisions += 1,
            listening => {
                listening?;
                self.has_listened = true;
                let until = self.work() + LISTENING_WORK.max(2 * self.work());
                let probe = Some((self.work() + ANSWERING_WORK, user));
                self.enter(SearchPhase::Listening(Listening { id, until, probe }));
                rsocket_sys::fault_point!("answer.listening");
            }
        }
        Ok(())
    }

    fn listen<H: Host>(
        &mut self,
        mut listening: Listening,
        addresses: Option<(SocketAddr, SocketAddr)>,
    ) -> Result<Found, Reason> {
        let event = listening.id.next_event();
        if let Some(Event::ConnectRequest {
            id, private_data, ..
        }) = event
        {
            // A caller that has given up must not cost us the chance to listen again.
            self.has_listened = false;
            let reserved = H::reserve(Cost::Connection)?;
            let (dialect, geometry) = (Dialect::BesideTcp, Geometry::DEFAULT);
            let handshake = Handshake::accept(*id, &private_data, dialect, geometry);
            (self.phase_calls, self.next_poll) = (0, 0);
            return self.handshake(handshake.map_err(to_reason)?, reserved);
        }
        // Earlier releases named the rendezvous after the addresses, which a dead socket can share.
        if let Some((_, user)) = listening.probe.take_if(|(due, _)| self.work() >= *due)
            && let Some((local, peer)) = addresses
            && is_listening(Address::Connection { local, peer }, user) == Ok(true)
        {
            let flaw = "it would take any socket with these addresses for ours";
            return Err(Reason::OtherRelease(flaw.to_owned()));
        }
        // A peer that has been found before has the library, and may be waiting for a child to go.
        if self.work() < listening.until || self.upgrades > 0 {
            self.phase = SearchPhase::Listening(listening);
        }
        match event {
            Some(Event::TurnedAway(error)) => Err(error.into()),
            _ => Ok(None),
        }
    }

    fn handshake(&mut self, state: Box<Handshake>, reserved: Reservation) -> Result<Found, Reason> {
        match state.advance().map_err(to_reason)? {
            Done(stream) => return Ok(Some((stream, reserved))),
            Waiting(handshake) => self.phase = SearchPhase::Handshaking(handshake, reserved),
        }
        Ok(None)
    }
}

/// On one host, only a peer that closes or falls back rejects a call.
fn to_reason(error: engine::Error) -> Reason {
    match error {
        engine::Error::Rejected(Rejection::ByPeer) => Reason::PeerLeft,
        other => other.into(),
    }
}

fn new_id(peer_user: u32) -> rsocket_cm::Result<Id> {
    let mut id = Id::new();
    id.set(Setting::PeerUser(peer_user))?;
    id.set(Setting::PeerMemoryLimit(LARGEST_PEER_RING))?;
    Ok(id)
}

/// Connects, and hangs up with nothing said.
fn is_listening(rendezvous: Address, user: u32) -> Result<bool, Reason> {
    let mut id = new_id(user)?;
    id.resolve_address(rendezvous)?;
    id.resolve_route()?;
    Ok(id.probe()?)
}

/// `None` if nobody listens.
fn call(rendezvous: Address, peer_user: u32) -> Result<Option<HandshakeProgress>, engine::Error> {
    let id = new_id(peer_user)?;
    match Handshake::connect(id, rendezvous, Dialect::BesideTcp, Geometry::DEFAULT)?.advance() {
        Err(engine::Error::Rejected(Rejection::NobodyListens)) => Ok(None),
        step => step.map(Some),
    }
}
