//! The real socket's addresses, which travel with its proxy socket as a [label](crate::sys::label).
//!
//! Where no network namespace can be made, the kernel shows one of this host's addresses in place of
//! a remote peer's. Such a proxy *misnames* its peer, and must stay where the hooks answer for it.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use rustix::event::PollFlags;
use rustix::io::Result;
use rustix::net::{self, sockopt};
use rustix::process::Resource;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::runtime::log::{Level, log};
use crate::sys::sleep::{events_of, glance, watch};
use crate::sys::{self, borrow, getrlimit, label, sandbox, tcp};

/// Until it is set, no fd is asked for a label. A forked child keeps it.
static MAY_HOLD_PROXY: AtomicBool = AtomicBool::new(false);
/// The same, for a proxy that misnames its peer.
static MAY_HOLD_MISNAMED: AtomicBool = AtomicBool::new(false);
/// What the kernel shows of each proxy socket and what we show instead, from just before a seccomp
/// filter that could kill for reading a label. It is set once and never blocks.
static BEFORE_SANDBOX: OnceBox<Vec<(SocketAddr, SocketAddr)>> = OnceBox::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Local,
    Peer,
    /// The address that was called, before any NAT.
    OriginalDestination,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
struct Record {
    ip: [u8; 16],
    port: u16,
    flow: u32,
    scope: u32,
    is_ipv4: u32,
}

const _: () = assert!(size_of::<Record>().is_multiple_of(label::WORD));

impl Endpoint {
    fn first_slot(self) -> usize {
        self as usize * size_of::<Record>() / label::WORD
    }

    fn write(self, proxy: RawFd, address: SocketAddr) -> Result<()> {
        let wide = match address {
            SocketAddr::V4(v4) => SocketAddrV6::new(v4.ip().to_ipv6_mapped(), v4.port(), 0, 0),
            SocketAddr::V6(v6) => v6,
        };
        let record = Record {
            ip: wide.ip().octets(),
            port: wide.port(),
            flow: wide.flowinfo(),
            scope: wide.scope_id(),
            is_ipv4: address.is_ipv4().into(),
        };
        label::write(proxy, self.first_slot(), record.as_bytes())
    }

    fn read(self, fd: RawFd) -> Option<SocketAddr> {
        let mut record = Record::new_zeroed();
        label::read(fd, self.first_slot(), record.as_mut_bytes())?;
        let ip = Ipv6Addr::from(record.ip);
        Some(match record.is_ipv4 {
            0 => SocketAddrV6::new(ip, record.port, record.flow, record.scope).into(),
            _ => (ip.to_canonical(), record.port).into(),
        })
    }

    fn ask_kernel(self, fd: RawFd) -> Option<SocketAddr> {
        let fd = borrow(fd);
        match self {
            Self::Local => net::getsockname(fd).ok()?.try_into().ok(),
            Self::Peer => net::getpeername(fd).ok()??.try_into().ok(),
            Self::OriginalDestination => (sockopt::ip_original_dst(fd).map(SocketAddr::from))
                .or_else(|_| sockopt::ipv6_original_dst(fd).map(SocketAddr::from))
                .ok(),
        }
    }

    /// The real socket's address, if `fd` is a proxy socket.
    #[inline]
    pub fn behind_proxy(self, fd: RawFd) -> Option<SocketAddr> {
        if !MAY_HOLD_PROXY.load(Relaxed) {
            return None;
        }
        if !sandbox::is_deadly() {
            return self.read(fd);
        }
        let (known, shown) = (BEFORE_SANDBOX.get()?, self.ask_kernel(fd)?);
        known.iter().find(|pair| pair.0 == shown).map(|pair| pair.1)
    }
}

/// Labels `proxy` with the addresses of `real`, which the kernel may no longer show.
pub fn attach(proxy: RawFd, real: RawFd, (local, peer): (SocketAddr, SocketAddr)) -> Result<()> {
    Endpoint::Local.write(proxy, local)?;
    Endpoint::Peer.write(proxy, peer)?;
    note(proxy);
    let called = Endpoint::OriginalDestination.ask_kernel(real);
    called.map_or(Ok(()), |called| {
        Endpoint::OriginalDestination.write(proxy, called)
    })
}

pub fn is_proxy(fd: RawFd) -> bool {
    MAY_HOLD_PROXY.load(Relaxed) && !sandbox::is_deadly() && has_label(fd)
}

fn has_label(fd: RawFd) -> bool {
    label::read(fd, 0, &mut [0; label::WORD]).is_some()
}

/// For a process whose fds cannot be listed cheaply.
pub fn expect_proxies() {
    MAY_HOLD_PROXY.store(true, Relaxed);
    MAY_HOLD_MISNAMED.store(true, Relaxed);
}

/// For an fd that is new to this process, and may be a proxy socket.
pub fn note(fd: RawFd) {
    if !MAY_HOLD_MISNAMED.load(Relaxed) && !sandbox::is_deadly() && has_label(fd) {
        MAY_HOLD_PROXY.store(true, Relaxed);
        MAY_HOLD_MISNAMED.fetch_or(is_misnamed(fd), Relaxed);
    }
}

fn is_misnamed(fd: RawFd) -> bool {
    let shown = |real: SocketAddr| Some(Endpoint::Peer.ask_kernel(fd)?.ip() != real.ip());
    Endpoint::Peer.read(fd).and_then(shown) == Some(true)
}

/// With no `/proc` it tries every number: a `chroot` also rules a user namespace out.
pub fn all_misnamed() -> Vec<RawFd> {
    const BATCH: usize = 64;
    let mut found = Vec::new();
    if MAY_HOLD_MISNAMED.load(Relaxed) && sys::table::each_socket(|fd, _| found.push(fd)).is_err() {
        let limit = getrlimit(Resource::Nofile)
            .maximum
            .unwrap_or(u64::MAX)
            .min(1 << 20);
        for first in (0..limit as RawFd).step_by(BATCH) {
            let mut fds: [_; BATCH] =
                std::array::from_fn(|index| watch(first + index as RawFd, PollFlags::empty()));
            // If it fails, they all count as open.
            let _ = glance(&mut fds);
            let open = fds
                .iter()
                .filter(|fd| !events_of(fd).contains(PollFlags::NVAL));
            found.extend(open.map(|entry| entry.fd));
        }
    }
    found.retain(|&fd| is_misnamed(fd));
    found
}

/// For an fd that is about to go to a process that may lack the library.
pub fn reset_if_misnamed(fd: RawFd) {
    if MAY_HOLD_MISNAMED.load(Relaxed) && is_misnamed(fd) {
        let cause = "another program could take its remote peer for a local one";
        log(
            Level::Error,
            format_args!("descriptor {fd}: reset, because {cause}"),
        );
        tcp::reset(fd);
    }
}

/// Call this before a seccomp filter that can kill is installed.
pub fn read_all_labels() {
    let mut known = Vec::new();
    let mut add = |fd, _| {
        let pair = |end: Endpoint| end.ask_kernel(fd).zip(end.read(fd));
        known.extend([Endpoint::Local, Endpoint::Peer].into_iter().flat_map(pair));
    };
    if MAY_HOLD_PROXY.load(Relaxed) && sys::table::each_socket(&mut add).is_ok() {
        let _ = BEFORE_SANDBOX.set(Box::new(known));
    }
}
