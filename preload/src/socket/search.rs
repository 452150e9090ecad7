//! Finds the other end of a busy connection, a step at a time, from inside the program's own calls.
//!
//! On one host both ends do the same: call the meeting place, and listen there if nobody answers.
//! It is named after the two sockets, since a dead socket keeps the addresses of a later connection.
//! No step waits, and the steps grow further apart while nothing comes of them. A search through a
//! card is an errand for the service thread.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rsocket_cm::{Address, Event, Id, Rejection, Setting};
use rsocket_core::config::settings::Upgrade;
use rsocket_core::engine::{self, Handshake, Step, Stream};
use rsocket_core::protocol::{Dialect, Geometry};

use super::Socket;
use super::budget::Ration;
use super::quest::{Ends, Errand};
use crate::coverage;
use crate::descriptors::room;
use crate::fd::Handle;
use crate::runtime::config;
use crate::service::Key;
use crate::stats::reason::Reason;
use crate::sys::diag::{self, FarEnd};
use crate::sys::tcp;

/// Work is counted in calls that moved data, and this many bytes count as one more.
const BYTES_PER_CALL: u64 = 16 << 10;
/// 48 round trips or 1.5 MiB, which leaves the handshake time to end within 64 or 4 MiB.
const BUSY: u64 = 96;
/// An end listens through this much work, in case its peer makes far fewer calls than it does.
const LISTENING_WORK: u64 = 10_000;
/// After this much of it, a peer that has the library would have called, or would be listening.
const ANSWERING_WORK: u64 = 1024;
const LONGEST_PAUSE: u64 = 256;
/// The most work between two calls, since a peer that has forked may be free again at any time.
const LONGEST_SILENCE: u64 = 8192;
/// The work between two looks at a socket's other holders. It is prime, so that they fall on each
/// of a program's calls in turn.
const SHARED_PAUSE: u64 = 31;
/// The largest ring that we let a peer have. Our writes to it take pages that count as ours.
pub const PEER_MEMORY: usize = 8 << 20;

enum Stage {
    /// Until `work` reaches `next_call`.
    Idle,
    Listening {
        id: Box<Id>,
        until: u64,
        /// When to look for a peer of an earlier release, and its user. `None` once that is done.
        probe: Option<(u64, u32)>,
    },
    Shaking(Box<Handshake>, Ration),
    Away(Errand),
}

pub struct Search {
    stage: Stage,
    calls: u64,
    bytes: u64,
    next_call: u64,
    has_listened: bool,
    /// Times that the meeting place was taken, with nobody listening there yet.
    collisions: u32,
    /// Calls of any kind since the stage began, and the count at which to look again.
    ticks: u64,
    next_look: u64,
    pub scan_calls: coverage::CallsSinceSlice,
    /// Earlier upgrades of this connection.
    pub upgrades: u32,
}

/// The connection that a step is for.
pub struct Subject<'a> {
    pub socket: &'a Handle<Socket>,
    pub fd: RawFd,
    pub was_accepted: bool,
    pub addresses: &'a mut Option<(SocketAddr, SocketAddr)>,
}

pub enum Outcome {
    Nothing,
    Setback(Reason),
    Found(Box<Stream>, Ration),
}

impl Search {
    /// Each upgrade that did not last doubles the wait for the next.
    pub fn new(upgrades: u32) -> Self {
        let is_eager = config::settings().upgrade == Upgrade::Eager && upgrades == 0;
        Self {
            stage: Stage::Idle,
            calls: 0,
            bytes: 0,
            next_call: if is_eager {
                0
            } else {
                BUSY << upgrades.saturating_sub(1).min(12)
            },
            has_listened: false,
            collisions: 0,
            ticks: 0,
            next_look: 0,
            scan_calls: Default::default(),
            upgrades,
        }
    }

    #[inline]
    pub fn note_transfer(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes as u64;
        self.ticks += bytes as u64 / BYTES_PER_CALL;
    }

    #[inline]
    fn work(&self) -> u64 {
        self.calls + self.bytes / BYTES_PER_CALL
    }

    /// Whether the calls have been large on average.
    pub fn is_bulky(&self) -> bool {
        self.bytes / self.calls.max(1) > Geometry::DEFAULT.crowd() as u64
    }

    /// Counts a call, and says whether it should take a step.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.ticks += 1;
        match self.stage {
            Stage::Idle => self.work() >= self.next_call,
            Stage::Away(_) => false,
            _ => self.ticks >= self.next_look,
        }
    }

    /// Whether it holds a descriptor.
    pub fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Idle)
    }

    pub fn is_away(&self) -> bool {
        matches!(self.stage, Stage::Away(_))
    }

    /// Takes back the errand with this key. Returns false if it had been called off.
    pub fn end_errand(&mut self, key: Key) -> bool {
        let is_current = matches!(&self.stage, Stage::Away(errand) if errand.key() == key);
        if is_current {
            // A peer that has been found before is worth looking for again soon.
            let pause = if self.upgrades > 0 {
                BUSY
            } else {
                self.work() + BUSY
            };
            (self.stage, self.has_listened, self.next_call) =
                (Stage::Idle, true, self.work() + pause);
        }
        is_current
    }

    /// It has listened in vain, and only calls now and then.
    pub fn has_given_up(&self) -> bool {
        self.has_listened && !self.is_open()
    }

    /// Closes whatever the search has open.
    pub fn pause(&mut self) {
        if self.is_open() {
            self.has_listened = false;
            self.enter(Stage::Idle);
        }
    }

    /// Waits a little for the socket's other holders to go.
    pub fn put_off(&mut self) {
        self.pause();
        self.next_call = self.work() + SHARED_PAUSE;
    }

    /// Starts again, with the next call.
    pub fn resume(&mut self) {
        (self.has_listened, self.next_call) = (false, self.next_call.min(self.work().max(BUSY)));
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.ticks, self.next_look) = (stage, 0, 0);
        self.next_call = self.next_call.max(self.work() + 1);
    }

    pub fn step(&mut self, subject: Subject<'_>) -> Outcome {
        self.next_look = self.ticks + (self.ticks / 8).min(LONGEST_PAUSE);
        let collisions = self.collisions;
        let stepped = match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Idle | Stage::Away(_) => self.begin(subject),
            Stage::Listening { id, until, probe } => {
                self.listen(id, until, probe, *subject.addresses)
            }
            Stage::Shaking(handshake, ration) => self.shake(handshake, ration),
        };
        if matches!(self.stage, Stage::Idle) && !matches!(stepped, Err(Reason::Scanning)) {
            // Both ends become busy at once, so they often collide, and the peer is then about to listen.
            let pause = if self.collisions > collisions {
                1 << collisions.min(32)
            } else {
                LONGEST_SILENCE.min(self.work() + 1)
            };
            self.next_call = self.work() + pause;
        }
        stepped.unwrap_or_else(Outcome::Setback)
    }

    fn begin(&mut self, subject: Subject<'_>) -> Result<Outcome, Reason> {
        *subject.addresses = tcp::addresses(subject.fd);
        let Some((local, peer)) = *subject.addresses else {
            return Ok(Outcome::Nothing);
        };
        super::options::check(subject.fd)?;
        if local == peer {
            return Err(Reason::Feature("a self-connection"));
        }
        Reason::check_port(if subject.was_accepted { local } else { peer }.port())?;
        crate::namespaces::check_upgrade(subject.fd)?;
        let route = route(subject.fd, local, peer)?;
        // Last, so that a process whose connections cannot upgrade never scans.
        coverage::check(subject.fd, &mut self.scan_calls)?;
        crate::limits::check_relay(subject.fd)?;
        match route {
            Route::Later => Ok(Outcome::Nothing),
            Route::SharedMemory { user, place } => self.meet(place, user),
            Route::Card => {
                let ends = Ends {
                    local,
                    peer,
                    was_accepted: subject.was_accepted,
                    key: config::key().map_err(Reason::KeyFile)?,
                    type_of_service: tcp::type_of_service(subject.fd),
                };
                self.enter(Stage::Away(Errand::start(subject.socket, ends)?));
                Err(Reason::NoAnswer)
            }
        }
    }

    fn meet(&mut self, place: Address, user: u32) -> Result<Outcome, Reason> {
        rsocket_sys::fault_point!("call.starting");
        let ration = Ration::take()?;
        room::check_upgrade(false)?;
        match call(place, user).map_err(setback)? {
            Some(Step::Done(stream)) => return Ok(Outcome::Found(stream, ration)),
            Some(Step::Waiting(handshake)) => {
                self.enter(Stage::Shaking(handshake, ration));
                return Err(Reason::NoAnswer);
            }
            None => {}
        }
        if !self.has_listened {
            room::check_upgrade(true)?;
            let mut id = Box::new(new_id(user)?);
            id.bind(place)?;
            match id.listen(4) {
                Err(rsocket_cm::Error::AddressInUse(_)) => self.collisions += 1,
                listening => {
                    listening?;
                    self.has_listened = true;
                    let until = self.work() + LISTENING_WORK.max(2 * self.work());
                    let probe = Some((self.work() + ANSWERING_WORK, user));
                    self.enter(Stage::Listening { id, until, probe });
                    rsocket_sys::fault_point!("answer.listening");
                }
            }
        }
        Err(Reason::NoAnswer)
    }

    fn listen(
        &mut self,
        mut id: Box<Id>,
        until: u64,
        mut probe: Option<(u64, u32)>,
        addresses: Option<(SocketAddr, SocketAddr)>,
    ) -> Result<Outcome, Reason> {
        let event = id.next_event();
        if let Some(Event::ConnectRequest {
            id, private_data, ..
        }) = event
        {
            // A caller that has given up must not cost us the chance to listen.
            self.has_listened = false;
            let ration = Ration::take()?;
            let handshake =
                Handshake::accept(*id, &private_data, Dialect::BesideTcp, Geometry::DEFAULT)
                    .map_err(setback)?;
            (self.ticks, self.next_look) = (0, 0);
            return self.shake(handshake, ration);
        }
        if let Some((_, user)) = probe.take_if(|(due, _)| self.work() >= *due)
            && let Some((local, peer)) = addresses
            && is_listening(Address::Connection { local, peer }, user) == Ok(true)
        {
            let flaw = "it would take any socket with these addresses for ours";
            return Err(Reason::OtherRelease(flaw.to_owned()));
        }
        // A peer that has been found before has the library, and may be waiting for a child to go.
        if self.work() < until || self.upgrades > 0 {
            self.stage = Stage::Listening { id, until, probe };
        }
        match event {
            Some(Event::TurnedAway(error)) => Err(error.into()),
            _ => Ok(Outcome::Nothing),
        }
    }

    fn shake(&mut self, handshake: Box<Handshake>, ration: Ration) -> Result<Outcome, Reason> {
        match handshake.advance().map_err(setback)? {
            Step::Done(stream) => return Ok(Outcome::Found(stream, ration)),
            Step::Waiting(handshake) => self.stage = Stage::Shaking(handshake, ration),
        }
        Ok(Outcome::Nothing)
    }
}

enum Route {
    /// No process holds the far socket yet.
    Later,
    SharedMemory {
        user: u32,
        place: Address,
    },
    Card,
}

fn route(fd: RawFd, local: SocketAddr, peer: SocketAddr) -> Result<Route, Reason> {
    let (settings, host) = (config::settings(), peer.ip().to_canonical());
    let providers = settings.providers;
    let may_use_card = providers.has_devices() && settings.trusts(host) && !host.is_loopback();
    if may_use_card && !providers.prefers_shm() {
        return Ok(Route::Card);
    }
    match diag::far_end(fd, local, peer) {
        Ok(FarEnd::Elsewhere) | Err(_) if may_use_card => Ok(Route::Card),
        Ok(FarEnd::Elsewhere) if settings.trusts(host) => Err(Reason::NoProvider),
        Ok(FarEnd::Elsewhere) => Err(Reason::PeerElsewhere),
        _ if !providers.has_shm() => Err(Reason::NoProvider),
        Err(errno) => Err(Reason::from_netlink(errno)),
        Ok(FarEnd::Translated) => Err(Reason::Translated),
        Ok(FarEnd::Unheld) => Ok(Route::Later),
        Ok(FarEnd::Held { user, .. }) if diag::is_overflow_user(user) => Err(Reason::UnmappedUser),
        Ok(FarEnd::Held { user, cookies }) => Ok(Route::SharedMemory {
            user,
            place: Address::Sockets(cookies),
        }),
    }
}

/// On one host, only a peer that closes or hands back refuses a call.
fn setback(error: engine::Error) -> Reason {
    match error {
        engine::Error::Rejected(Rejection::ByPeer) => Reason::PeerLeft,
        other => other.into(),
    }
}

fn new_id(peer_user: u32) -> rsocket_cm::Result<Id> {
    let mut id = Id::new();
    id.set(Setting::PeerUser(peer_user))?;
    id.set(Setting::PeerMemory(PEER_MEMORY))?;
    Ok(id)
}

/// Connects, and hangs up with nothing said.
fn is_listening(place: Address, user: u32) -> Result<bool, Reason> {
    let mut id = new_id(user)?;
    id.resolve_address(place)?;
    id.resolve_route()?;
    Ok(id.probe()?)
}

/// `None` if nobody listens.
fn call(place: Address, peer_user: u32) -> Result<Option<Step>, engine::Error> {
    let id = new_id(peer_user)?;
    match Handshake::call(id, place, Dialect::BesideTcp, Geometry::DEFAULT)?.advance() {
        Err(engine::Error::Rejected(Rejection::NobodyListens)) => Ok(None),
        step => step.map(Some),
    }
}
