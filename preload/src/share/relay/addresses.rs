//! The real socket's addresses, which the hooks show for its proxy socket. They travel with the proxy's open
//! file as a [label](crate::sys::label), so that any process that inherits it can read them.
//!
//! Where no network namespace can be made for the proxy, the kernel shows one of this host's addresses in place
//! of a remote peer's. A proxy with such a *false peer* must stay where the hooks answer for it.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use rustix::io::Result;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::fd::open;
use crate::runtime::log::{Level, log};
use crate::runtime::sandbox;
use crate::sys::rlimit::hard_fd_limit;
use crate::sys::{label, tcp};

/// Whether this process may have a proxy socket. Until then no fd is asked for a label. A forked child keeps it.
static MAY_HOLD_PROXY: AtomicBool = AtomicBool::new(false);
/// Whether this process may have a proxy socket with a false peer.
static MAY_HOLD_FALSE_PEER: AtomicBool = AtomicBool::new(false);
/// Each proxy socket's addresses, paired with the real ones. They are read just before a seccomp filter that
/// could kill for reading a label. It is set once and never blocks.
static BEFORE_SANDBOX: OnceBox<Vec<(SocketAddr, SocketAddr)>> = OnceBox::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Local,
    Peer,
    /// The address that was called, before any NAT.
    OriginalDestination,
}

/// An address, as a label holds it.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
struct AddressLabel {
    ip: [u8; 16],
    port: u16,
    flow: u32,
    scope: u32,
    is_ipv4: u32,
}

const _: () = assert!(size_of::<AddressLabel>().is_multiple_of(label::WORD));

impl Endpoint {
    fn first_slot(self) -> usize {
        self as usize * size_of::<AddressLabel>() / label::WORD
    }

    fn write(self, proxy: RawFd, address: SocketAddr) -> Result<()> {
        let wide = match address {
            SocketAddr::V4(v4) => SocketAddrV6::new(v4.ip().to_ipv6_mapped(), v4.port(), 0, 0),
            SocketAddr::V6(v6) => v6,
        };
        let stored = AddressLabel {
            ip: wide.ip().octets(),
            port: wide.port(),
            flow: wide.flowinfo(),
            scope: wide.scope_id(),
            is_ipv4: address.is_ipv4().into(),
        };
        label::write(proxy, self.first_slot(), stored.as_bytes())
    }

    fn read(self, fd: RawFd) -> Option<SocketAddr> {
        let mut stored = AddressLabel::new_zeroed();
        label::read(fd, self.first_slot(), stored.as_mut_bytes())?;
        let ip = Ipv6Addr::from(stored.ip);
        Some(match stored.is_ipv4 {
            0 => SocketAddrV6::new(ip, stored.port, stored.flow, stored.scope).into(),
            _ => (ip.to_canonical(), stored.port).into(),
        })
    }

    fn ask_kernel(self, fd: RawFd) -> Option<SocketAddr> {
        match self {
            Self::Local => tcp::local_address(fd),
            Self::Peer => tcp::peer_address(fd),
            Self::OriginalDestination => {
                tcp::original_destination(fd, true).or_else(|| tcp::original_destination(fd, false))
            }
        }
    }

    /// The real socket's address, if `fd` is a proxy socket.
    #[inline]
    pub fn behind_proxy(self, fd: RawFd) -> Option<SocketAddr> {
        if !MAY_HOLD_PROXY.load(Relaxed) {
            return None;
        }
        if !sandbox::has_kill_filter() {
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
    note_new_fd(proxy);
    let end = Endpoint::OriginalDestination;
    let called = end.ask_kernel(real);
    called.map_or(Ok(()), |called| end.write(proxy, called))
}

pub fn is_proxy(fd: RawFd) -> bool {
    MAY_HOLD_PROXY.load(Relaxed) && !sandbox::has_kill_filter() && has_label(fd)
}

fn has_label(fd: RawFd) -> bool {
    label::read(fd, 0, &mut [0; label::WORD]).is_some()
}

/// Assumes that any fd may be a proxy socket, in a process whose fds cannot be listed cheaply.
pub fn expect_proxies() {
    MAY_HOLD_PROXY.store(true, Relaxed);
    MAY_HOLD_FALSE_PEER.store(true, Relaxed);
}

/// Checks whether an fd that is new to this process is a proxy socket, and records that there is one.
pub fn note_new_fd(fd: RawFd) {
    if !MAY_HOLD_FALSE_PEER.load(Relaxed) && !sandbox::has_kill_filter() && has_label(fd) {
        MAY_HOLD_PROXY.store(true, Relaxed);
        MAY_HOLD_FALSE_PEER.fetch_or(shows_false_peer(fd), Relaxed);
    }
}

fn shows_false_peer(fd: RawFd) -> bool {
    let shown = |real: SocketAddr| Some(Endpoint::Peer.ask_kernel(fd)?.ip() != real.ip());
    Endpoint::Peer.read(fd).and_then(shown) == Some(true)
}

/// The proxy sockets with a false peer. With no `/proc` it tries every fd, since a `chroot` is also a case in
/// which no namespace can be made.
pub fn all_with_false_peer() -> Vec<RawFd> {
    const BATCH: RawFd = 64;
    let mut found = Vec::new();
    if MAY_HOLD_FALSE_PEER.load(Relaxed) && open::each_socket(|fd, _| found.push(fd)).is_err() {
        let batches = (0..hard_fd_limit().min(1 << 20)).step_by(BATCH as usize);
        found.extend(batches.flat_map(|first| open::within(first..first + BATCH)));
    }
    found.retain(|&fd| shows_false_peer(fd));
    found
}

/// Call this before `fd` goes to a process that may lack the library.
pub fn reset_if_false_peer(fd: RawFd) {
    if MAY_HOLD_FALSE_PEER.load(Relaxed) && shows_false_peer(fd) {
        let cause = "another program could take its remote peer for a local one";
        let message = format_args!("descriptor {fd}: reset, because {cause}");
        log(Level::Error, message);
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
    if MAY_HOLD_PROXY.load(Relaxed) && open::each_socket(&mut add).is_ok() {
        let _ = BEFORE_SANDBOX.set(Box::new(known));
    }
}
