//! Whether a kernel socket's own settings allow rings, and where its peer is.

use std::os::fd::RawFd;

use rsocket_cm::Address;
use rustix::fs::OFlags;

use crate::connection::Ends;
use crate::runtime::config;
use crate::stats::reason::Reason;
use crate::sys::diag::{self, FarEnd};
use crate::sys::{has_flag, socket_options, tcp};

pub enum PeerLocation {
    /// No process has accepted the far socket yet.
    Unaccepted,
    ThisHost {
        user: u32,
        rendezvous: Address,
    },
    ThroughNic,
}

/// Fails if the socket has a setting that rules rings out. The kernel is asked, since the setting may
/// come from a listener, or from before the hooks saw the socket.
pub fn check_settings(fd: RawFd, ends: Ends) -> Result<(), Reason> {
    if !tcp::is_tcp(fd) {
        Err(Reason::NotTcp)
    } else if tcp::low_water_mark(fd) > 1 {
        Err(Reason::LowWaterMark)
    } else if has_flag(fd, OFlags::ASYNC) {
        Err(Reason::SIGNAL_DRIVEN_IO)
    } else if let Some(id) = socket_options::find_fallback_option(fd) {
        Err(Reason::Option(id))
    } else if ends.local == ends.peer {
        Err(Reason::Feature("a self-connection"))
    } else {
        let Ends { local, peer, .. } = ends;
        Reason::check_port(if ends.was_accepted { local } else { peer }.port())
    }
}

/// Asks `sock_diag` whether the peer's socket is on this host, unless the settings prefer a NIC.
pub fn locate_peer(fd: RawFd, ends: Ends) -> Result<PeerLocation, Reason> {
    let (settings, host) = (config::settings(), ends.peer.ip().to_canonical());
    let providers = settings.providers;
    let may_use_nic = providers.has_nics() && settings.trusts(host) && !host.is_loopback();
    if may_use_nic && !providers.prefers_shm() {
        return Ok(PeerLocation::ThroughNic);
    }
    match diag::far_end(fd, ends.local, ends.peer) {
        Ok(FarEnd::Elsewhere) | Err(_) if may_use_nic => Ok(PeerLocation::ThroughNic),
        Ok(FarEnd::Elsewhere) if settings.trusts(host) => Err(Reason::NoProvider),
        Ok(FarEnd::Elsewhere) => Err(Reason::PeerElsewhere),
        _ if !providers.has_shm() => Err(Reason::NoProvider),
        Err(errno) => Err(Reason::from_netlink(errno)),
        Ok(FarEnd::Translated) => Err(Reason::Translated),
        Ok(FarEnd::Unheld) => Ok(PeerLocation::Unaccepted),
        Ok(FarEnd::Held { user, .. }) if diag::is_overflow_user(user) => Err(Reason::UnmappedUser),
        Ok(FarEnd::Held { user, cookies }) => Ok(PeerLocation::ThisHost {
            user,
            rendezvous: Address::Sockets(cookies),
        }),
    }
}
