//! The local back end's port space. A port is held by an abstract Unix socket name, so the kernel
//! frees it when its holder dies. The kernel refuses equal names, and `/proc/net/unix` shows the
//! overlapping ones, such as a wildcard and one address.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use rsocket_sys::Descriptor;
use rustix::rand::{GetRandomFlags, getrandom};

use super::names;
use super::permit::{Permit, first_unprivileged_port};
use crate::error::{Error, Result};
use crate::host;
use crate::options::Options;

const EPHEMERAL: Range<u32> = 32768..61000;
const ATTEMPTS: usize = 64;

#[derive(Debug)]
pub struct LocalPort {
    pub address: SocketAddr,
    claim: Claim,
    /// An outgoing connection uses this very socket.
    pub socket: Descriptor,
    pub permit: Option<Permit>,
}

/// The part of a port's socket name that says which addresses it covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Claim {
    ip: IpAddr,
    ipv6_only: bool,
    /// Zero unless the port may be shared; then random, to keep the sharers' names apart.
    sharer: u32,
}

impl Claim {
    fn name(self, port: u16) -> String {
        let (ip, ipv6_only, sharer) = (self.ip, self.ipv6_only, self.sharer);
        format!("{}{ip}/{ipv6_only}/{sharer}", prefix(port))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('/');
        Some(Self {
            ip: parts.next()?.parse().ok()?,
            ipv6_only: parts.next()?.parse().ok()?,
            sharer: parts.next()?.parse().ok()?,
        })
    }

    fn covers(self, ip: IpAddr) -> bool {
        let takes_family =
            self.ip.is_ipv6() == ip.is_ipv6() || self.ip.is_ipv6() && !self.ipv6_only;
        self.ip == ip || self.ip.is_unspecified() && takes_family
    }
}

fn prefix(port: u16) -> String {
    format!("rsocket/port/{port}/")
}

impl LocalPort {
    /// Binds `address`. Port 0 tries one at random, and may fail: see [`retry`].
    pub fn bind(
        address: SocketAddr,
        options: Options,
        may_share: bool,
        permit: Option<&Permit>,
    ) -> Result<Self> {
        let permit = Permit::for_port(address.port(), permit)?;
        let port = Self::take(address, options)?;
        port.check(may_share).map(|()| Self { permit, ..port })
    }

    /// Binds an ephemeral source port, on the address of a peer on this host. It only has to differ
    /// from other ephemeral ports.
    pub fn ephemeral(mut peer: SocketAddr, options: Options) -> Result<Self> {
        peer.set_port(0);
        retry(|| Self::take(peer, options))
    }

    fn take(mut address: SocketAddr, options: Options) -> Result<Self> {
        if address.port() == 0 {
            let first = EPHEMERAL.start.max(first_unprivileged_port().into());
            let end = (first + EPHEMERAL.len() as u32).min(1 << 16);
            address.set_port((first + random()? % (end - first)) as u16);
        }
        let is_shared = options.reuse_address;
        let claim = Claim {
            ip: address.ip().to_canonical(),
            ipv6_only: options.ipv6_only,
            sharer: if is_shared { random()? | 1 } else { 0 },
        };
        Ok(Self {
            socket: names::bind(&claim.name(address.port()), address.into())?,
            address,
            claim,
            permit: None,
        })
    }

    /// Fails if another holder overlaps this one, unless both share and `may_share` is set.
    pub fn check(&self, may_share: bool) -> Result<()> {
        let (ours, prefix) = (self.claim, format!("@{}", prefix(self.address.port())));
        let listener = names::of_listener(self.address.into(), ours.ipv6_only);
        let listening = format!("@{listener}");
        // Without `/proc`, only equal names conflict.
        let table = host::read_table(c"/proc/thread-self/net/unix");
        let conflict = table.lines().any(|line| {
            // The fourth column says whether the socket listens.
            let listens = line.split_whitespace().nth(3) == Some("00010000");
            let theirs = line
                .split_once(&prefix)
                .and_then(|(_, claim)| Claim::parse(claim));
            listens && line.ends_with(&listening)
                || theirs.is_some_and(|theirs| {
                    let overlaps = ours.covers(theirs.ip) || theirs.covers(ours.ip);
                    theirs != ours && overlaps && !(may_share && theirs.sharer != 0)
                })
        });
        if conflict {
            return Err(Error::AddressInUse(self.address.into()));
        }
        Ok(())
    }
}

/// Tries again while the port that `attempt` picks is in use.
pub fn retry<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    (1..ATTEMPTS)
        .map(|_| attempt())
        .find(|result| !matches!(result, Err(Error::AddressInUse(_))))
        .unwrap_or_else(attempt)
}

fn random() -> Result<u32> {
    let mut bytes = [0u8; 4];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(Error::from_call("getrandom"))?;
    Ok(u32::from_ne_bytes(bytes))
}
