//! Giving a socket to a reader that the hooks cannot follow.
//!
//! With ring bytes unread, that reader gets a [stand-in](crate::share::relay).

use std::cell::LazyCell;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use rsocket_sys::Descriptor;
use rustix::io::{Errno, Result};

use super::leftover::Rest;
use super::{Path, Socket, State};
use crate::fd::Handle;
use crate::runtime::log::Level;
use crate::runtime::process;
use crate::share::holders::family::{Epoch, Gap};
use crate::share::relay::{Claim, Conduit, Origin, Relay};
use crate::share::withhold::withhold;
use crate::stats::reason::Reason;
use crate::sys::{self, tcp};
use crate::{descriptors, namespaces};

/// How a new program comes by the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heir {
    /// The caller is about to become it.
    Exec,
    Child,
}

/// Hands back sockets that a new program will inherit under these numbers.
pub fn bequeath(mut sockets: Vec<(RawFd, Handle<Socket>)>, heir: Heir) {
    if sockets.is_empty() {
        return;
    }
    // A socket that was locked again before its relay had started would wait for that in vain.
    sockets.sort_unstable_by_key(|(_, socket)| socket.identity());
    sockets.dedup_by(|(_, one), (_, other)| one == other);
    let (no_forks, mut relay) = (descriptors::TABLE.lock(), Relay::default());
    for (fd, socket) in &sockets {
        socket.lock_off_card().bequeath(*fd, heir, &mut relay);
    }
    relay.start();
    drop((relay, no_forks));
    rsocket_sys::fault_point!("stand_in.relay_started");
    for (fd, socket) in &sockets {
        // Taking the lock has put any stand-in in place.
        let mut state = socket.lock();
        state.disconnect_if_stranded(*fd);
        state.attach_ring_totals(*fd);
        state
            .shared
            .iter()
            .for_each(|sharing| sharing.bequeath(*fd));
    }
}

/// Hands every socket back, before a seccomp filter or a namespace that may rule a relay out, and
/// starts one for their unread bytes. The hooks go on seeing the sockets, so if none can start we do without.
pub fn relay_unread_bytes(reason: Reason) {
    super::finish_closes(None);
    let (no_forks, mut relay) = (descriptors::TABLE.lock(), Relay::default());
    let (sockets, can_relay) = (
        descriptors::all_sockets(),
        LazyCell::new(|| !namespaces::are_children_elsewhere() && Relay::can_start()),
    );
    for socket in &sockets {
        let mut state = socket.lock_off_card();
        state.hand_back(reason.clone());
        if state.successor().is_some() || state.unread() > 0 && *can_relay {
            let fd = state.fd();
            let _ = state.hand_over(fd, &mut relay);
        }
    }
    relay.start();
    drop((relay, no_forks));
    sockets.iter().for_each(|socket| socket.catch_up());
}

/// Takes back every real socket whose relay can be spared. Returns whether there was any.
pub fn recall_from_idle_relays() -> bool {
    let sockets = descriptors::all_sockets();
    let recalled = sockets
        .iter()
        .filter(|socket| socket.lock().leave_idle_relay(socket));
    recalled.count() > 0
}

/// Leaves every socket to callers that no hook sees. `reason` must be the process's already.
pub fn expose_all(reason: &Reason) {
    // Pairs with the fence before an upgrade.
    fence(SeqCst);
    let (no_forks, mut relay) = (descriptors::TABLE.lock(), Relay::default());
    let mut sockets = descriptors::all_sockets();
    // Our caller may hold the loader's lock, which a thread that starts the service thread waits
    // for with a socket's lock held. That socket has no rings yet, and will learn the reason itself.
    sockets.retain(|socket| socket.has_upgraded.load(SeqCst) || !socket.state.is_held());
    for socket in &sockets {
        socket
            .lock()
            .start_leaving_hooks(reason.clone(), &mut relay);
    }
    relay.start();
    drop((relay, no_forks));
    for socket in &sockets {
        // Taking the lock puts any stand-in in place.
        let mut state = socket.lock();
        state.disconnect_if_stranded(-1);
        if state.is_listener {
            state.start_showing();
        }
    }
}

impl State {
    fn start_leaving_hooks(&mut self, reason: Reason, relay: &mut Relay) -> Option<Descriptor> {
        self.hand_back(reason);
        self.hand_over(self.fd(), relay).unwrap_or_else(|errno| {
            self.abandon(&format!("its next reader cannot have a stand-in: {errno}"));
            None
        })
    }

    /// Hands back a socket that will be read beyond the hooks, here or in the process that it is sent to.
    pub fn leave_hooks(&mut self, reason: Reason) {
        let mut relay = Relay::default();
        let proxy = self.start_leaving_hooks(reason.clone(), &mut relay);
        relay.start();
        self.follow_with(proxy);
        self.disconnect_if_stranded(-1);
        self.warn_holders(&reason);
        // No hook may ever see it become busy. One that is sent away is its receiver's to show.
        if reason == Reason::Passed {
            self.attach_ring_totals(self.fd());
            self.note_sharing();
        } else {
            self.start_showing();
        }
    }

    fn bequeath(&mut self, fd: RawFd, heir: Heir, relay: &mut Relay) {
        self.hand_back(Reason::Inherited);
        if matches!(self.path, Path::Native(_)) {
            return;
        }
        let leaves_others = process::is_guest() || heir == Heir::Exec && self.shared.is_some();
        self.share();
        match self.hand_over(fd, relay) {
            Ok(_) => {}
            Err(errno) if leaves_others => self.withhold(fd, errno),
            Err(errno) => self.abandon(&format!("a new program cannot have a stand-in: {errno}")),
        }
    }

    /// Gives the new program an unconnected socket, and leaves the bytes to the other holders.
    fn withhold(&self, fd: RawFd, cause: Errno) {
        self.log(
            Level::Error,
            format_args!("withheld from a new program, which cannot have a stand-in: {cause}"),
        );
        let (socket, numbers) = (sys::inode(fd), self.fds.iter().copied().chain([fd]));
        withhold(numbers.filter(|&fd| sys::inode(fd) == socket).collect());
    }

    /// Gives `relay` any unread bytes. A `vfork` child has its stand-in at once; any other process
    /// takes it once the relay has started. A new one is returned for that, but a caller with many
    /// sockets could not keep an fd for each, and fetches them again.
    fn hand_over(&mut self, fd: RawFd, relay: &mut Relay) -> Result<Option<Descriptor>> {
        self.restore_oob_inline_in_vfork_child(fd);
        if self.unread() == 0 && self.successor().is_none() {
            return Ok(None);
        }
        let numbers = self.real_numbers(fd);
        let (Some(&real), Some(addresses)) = (numbers.first(), self.addresses) else {
            return Ok(None);
        };
        let stand_in = match self.successor() {
            Some(ticket) if process::is_guest() => ticket.fetch_stand_in()?,
            Some(_) => return self.relaying.stranded.map_or(Ok(None), Err),
            None => {
                // Closing our copy of the socket drops this process's lock on it.
                let gap = Gap::open();
                let started = self.start_relaying(real, addresses, relay);
                if !process::is_guest() {
                    self.show_again();
                }
                drop(gap);
                match started? {
                    Some(stand_in) => stand_in,
                    None => return self.hand_over(fd, relay),
                }
            }
        };
        if !process::is_guest() {
            return Ok(Some(stand_in));
        }
        numbers
            .into_iter()
            .for_each(|fd| crate::sys::rlimit::replace_fd(fd, &stand_in));
        Ok(None)
    }

    /// `None` if another holder has read the bytes, or handed them over, since we looked.
    fn start_relaying(
        &mut self,
        real: RawFd,
        addresses: (SocketAddr, SocketAddr),
        relay: &mut Relay,
    ) -> Result<Option<Descriptor>> {
        if namespaces::are_children_elsewhere() {
            return Err(Errno::CHILD);
        }
        self.restore_oob_inline();
        let since = self
            .shared
            .as_ref()
            .map_or_else(Epoch::now, |sharing| sharing.since);
        let open = |relay: &mut Relay| {
            relay.reserve()?;
            Conduit::new(real, addresses, since)
        };
        let (conduit, claim) = open(relay).or_else(|_| {
            // The descriptors that it lacks may be those of the connections before it.
            relay.start();
            crate::sys::rlimit::past_soft_limit(&mut || open(relay))
        })?;
        let Claim {
            ticket,
            lease,
            stand_in,
        } = claim;
        rsocket_sys::fault_point!("stand_in.made");
        self.own_linger()
            .inspect(|&linger| _ = tcp::swap_linger(stand_in.as_raw_fd(), linger));
        let backlog = match &mut self.path {
            Path::Rings(link) => Some(Rest::of(&link.stream).take_backlog()),
            Path::Draining(leftover) => leftover.surrender(ticket),
            Path::Tcp(_) | Path::Native(_) => None,
        };
        Ok(backlog.map(|backlog| {
            (self.relaying.ticket, self.relaying.may_move) = (Some(ticket), true);
            self.relaying.lease = Some(lease);
            Origin::new(real, self.tcp_bytes_moved(real), backlog.ring_bytes.len())
                .attach(stand_in.as_raw_fd());
            relay.add(conduit, backlog);
            rsocket_sys::fault_point!("stand_in.primed");
            stand_in
        }))
    }
}
