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

/// Finds what was set before we saw the socket, or on the listener that it came from.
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
        let server = if ends.was_accepted {
            ends.local
        } else {
            ends.peer
        };
        Reason::check_port(server.port())
    }
}

/// Asks `sock_diag` for the far socket, unless the settings prefer a NIC.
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
