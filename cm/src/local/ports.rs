//! The local port space. A port is held by a socket name, so the kernel frees it when its holder
//! dies. The kernel keeps equal names apart, and `/proc/net/unix` shows the overlapping ones.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use rsocket_verbs::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};

use super::names;
use crate::options::Options;
use crate::{Error, Result};

const EPHEMERAL: Range<u32> = 32768..61000;
const ATTEMPTS: usize = 64;

#[derive(Debug)]
pub struct Port {
    pub address: SocketAddr,
    claim: Claim,
    /// An outgoing connection uses this very socket.
    pub socket: Descriptor,
}

/// What a name says of its holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Claim {
    ip: IpAddr,
    ipv6_only: bool,
    /// Zero unless the port may be shared; then random, to keep the sharers' names apart.
    sharer: u32,
}

impl Claim {
    fn name(self, port: u16) -> String {
        format!(
            "{}{}/{}/{}",
            prefix(port),
            self.ip,
            self.ipv6_only,
            self.sharer
        )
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

impl Port {
    /// Port 0 picks a free one.
    pub fn bind(address: SocketAddr, options: Options) -> Result<Self> {
        if !is_local(address.ip())? {
            return Err(Error::AddressNotAvailable(address.ip()));
        }
        let checked = |address| {
            let port = Self::take(address, options)?;
            port.check(address.port() != 0 && options.reuse_address)
                .map(|()| port)
        };
        match address.port() {
            0 => retry(|| checked(address)),
            _ => checked(address),
        }
    }

    /// A source port that nobody chose. It only has to differ from the others like it.
    pub fn ephemeral(ip: IpAddr, options: Options) -> Result<Self> {
        retry(|| Self::take(SocketAddr::new(ip, 0), options))
    }

    fn take(mut address: SocketAddr, options: Options) -> Result<Self> {
        if address.port() == 0 {
            address.set_port((EPHEMERAL.start + random()? % EPHEMERAL.len() as u32) as u16);
        }
        let claim = Claim {
            ip: address.ip().to_canonical(),
            ipv6_only: options.ipv6_only,
            sharer: if options.reuse_address {
                random()? | 1
            } else {
                0
            },
        };
        let socket = match names::take(&claim.name(address.port())) {
            Err(Errno::ADDRINUSE) => return Err(Error::AddressInUse(address.into())),
            other => other.map_err(Error::from_call("bind"))?,
        };
        let socket = socket.keep().map_err(Error::from_call("dup"))?;
        Ok(Self {
            address,
            claim,
            socket,
        })
    }

    /// Fails if another holder overlaps this one, unless both share and `may_share` is set.
    pub fn check(&self, may_share: bool) -> Result<()> {
        let (ours, prefix) = (self.claim, format!("@{}", prefix(self.address.port())));
        let listening = format!(
            "@{}",
            names::of_listener(self.address.into(), ours.ipv6_only)
        );
        let table = read_socket_table();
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

fn retry(attempt: impl Fn() -> Result<Port>) -> Result<Port> {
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

/// Empty without `/proc`, which leaves only equal names in conflict.
fn read_socket_table() -> String {
    let mut table = Vec::new();
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(c"/proc/thread-self/net/unix", flags, Mode::empty()) {
        let (file, mut chunk) = (Descriptor::transient(file), [0u8; 4096]);
        while let Ok(len @ 1..) = rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut chunk))
        {
            table.extend_from_slice(&chunk[..len]);
        }
    }
    String::from_utf8_lossy(&table).into_owned()
}

/// Asks the kernel, which lets a socket bind only to an address of this host. Nothing is sent.
pub fn is_local(ip: IpAddr) -> Result<bool> {
    let ip = ip.to_canonical();
    let family = if ip.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let probe = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .map(Descriptor::transient)
        .map_err(Error::from_call("socket"))?;
    Ok(!ip.is_multicast() && rustix::net::bind(&probe, &SocketAddr::new(ip, 0)).is_ok())
}
