//! The real socket's addresses, which travel with its proxy socket as a [label](crate::sys::label).

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use rustix::io::Result;
use rustix::net::{self, sockopt};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sys::{self, borrow, label, sandbox};

/// Until it is set, no fd is asked for a label. A forked child keeps it.
static MAY_HOLD_PROXY: AtomicBool = AtomicBool::new(false);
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
    expect_proxies();
    Endpoint::Local.write(proxy, local)?;
    Endpoint::Peer.write(proxy, peer)?;
    let called = Endpoint::OriginalDestination.ask_kernel(real);
    called.map_or(Ok(()), |called| {
        Endpoint::OriginalDestination.write(proxy, called)
    })
}

/// For a socket that is being disconnected, and may go on to other addresses.
pub fn detach(fd: RawFd) {
    if is_proxy(fd) {
        label::erase(fd);
    }
}

pub fn is_proxy(fd: RawFd) -> bool {
    MAY_HOLD_PROXY.load(Relaxed) && !sandbox::is_deadly() && has_label(fd)
}

fn has_label(fd: RawFd) -> bool {
    label::read(fd, 0, &mut [0; label::WORD]).is_some()
}

pub fn expect_proxies() {
    MAY_HOLD_PROXY.store(true, Relaxed);
}

/// For an fd that has come from another process.
pub fn note_received(fd: RawFd) {
    if !MAY_HOLD_PROXY.load(Relaxed) && !sandbox::is_deadly() && has_label(fd) {
        expect_proxies();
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
