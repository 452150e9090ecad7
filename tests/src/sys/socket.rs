//! Sockets: addresses, connection set-up, options and the kernel's byte counts.

mod counts;

use super::{Fd, Result, status};
use libc::{c_int, sockaddr, sockaddr_in, sockaddr_in6, socklen_t};
use std::net::{Ipv4Addr, SocketAddr};
use std::ptr;

/// Room for an IPv4 or an IPv6 address.
#[repr(C)]
union RawAddress {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

const ADDRESS_ROOM: socklen_t = size_of::<RawAddress>() as socklen_t;

impl RawAddress {
    fn zeroed() -> Self {
        // SAFETY: both members are plain integers.
        unsafe { std::mem::zeroed() }
    }

    fn encode(address: SocketAddr) -> Self {
        let mut raw = Self::zeroed();
        match address {
            SocketAddr::V4(address) => {
                raw.v4.sin_family = libc::AF_INET as _;
                raw.v4.sin_port = address.port().to_be();
                raw.v4.sin_addr.s_addr = address.ip().to_bits().to_be();
            }
            SocketAddr::V6(address) => {
                raw.v6.sin6_family = libc::AF_INET6 as _;
                raw.v6.sin6_port = address.port().to_be();
                raw.v6.sin6_addr.s6_addr = address.ip().octets();
            }
        }
        raw
    }

    fn decode(&self) -> SocketAddr {
        // SAFETY: every byte is initialised, and both members are plain integers.
        let (v4, v6) = unsafe { (self.v4, self.v6) };
        let ip = match c_int::from(v4.sin_family) {
            libc::AF_INET => Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr)).into(),
            _ => v6.sin6_addr.s6_addr.into(),
        };
        SocketAddr::new(ip, u16::from_be(v4.sin_port))
    }
}

type TakesAddress = unsafe extern "C" fn(c_int, *const sockaddr, socklen_t) -> c_int;
type GivesAddress = unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int;

impl Fd {
    /// A close-on-exec socket in the family of `address`.
    pub fn socket_for(address: SocketAddr, kind: c_int) -> Self {
        let family = if address.is_ipv4() {
            libc::AF_INET
        } else {
            libc::AF_INET6
        };
        // SAFETY: takes no pointers.
        Self::adopt(unsafe { libc::socket(family, kind | libc::SOCK_CLOEXEC, 0) }).expect("socket")
    }

    pub fn unix_pair() -> (Self, Self) {
        let (mut ends, kind) = ([0; 2], libc::SOCK_STREAM | libc::SOCK_CLOEXEC);
        // SAFETY: `ends` has room for two descriptors.
        let made = unsafe { libc::socketpair(libc::AF_UNIX, kind, 0, ends.as_mut_ptr()) };
        status(made).expect("socketpair");
        (Self(ends[0]), Self(ends[1]))
    }

    fn pass_address(&self, call: TakesAddress, address: SocketAddr) -> Result<()> {
        let raw = RawAddress::encode(address);
        // SAFETY: the length is that of `raw`.
        status(unsafe { call(self.0, (&raw const raw).cast(), ADDRESS_ROOM) })
    }

    fn fetch_address(&self, call: GivesAddress) -> Result<SocketAddr> {
        let (mut raw, mut room) = (RawAddress::zeroed(), ADDRESS_ROOM);
        // SAFETY: the length is that of `raw`.
        status(unsafe { call(self.0, (&raw mut raw).cast(), &mut room) })?;
        Ok(raw.decode())
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.pass_address(libc::bind, address)
    }

    pub fn connect(&self, address: SocketAddr) -> Result<()> {
        self.pass_address(libc::connect, address)
    }

    pub fn getsockname(&self) -> Result<SocketAddr> {
        self.fetch_address(libc::getsockname)
    }

    pub fn getpeername(&self) -> Result<SocketAddr> {
        self.fetch_address(libc::getpeername)
    }

    pub fn sendto(&self, data: &[u8], address: SocketAddr) -> Result<usize> {
        let raw = RawAddress::encode(address);
        let to = (&raw const raw).cast();
        // SAFETY: each length is that of the object before it.
        super::count(unsafe {
            libc::sendto(
                self.0,
                data.as_ptr().cast(),
                data.len(),
                0,
                to,
                ADDRESS_ROOM,
            )
        })
    }

    /// Also returns the sender's address, unless its length came back as zero.
    pub fn recvfrom(&self, buffer: &mut [u8]) -> Result<(usize, Option<SocketAddr>)> {
        let (mut raw, mut room) = (RawAddress::zeroed(), ADDRESS_ROOM);
        let (start, from) = (buffer.as_mut_ptr().cast(), (&raw mut raw).cast());
        // SAFETY: each length is that of the object before it.
        let received = unsafe { libc::recvfrom(self.0, start, buffer.len(), 0, from, &mut room) };
        Ok((super::count(received)?, (room != 0).then(|| raw.decode())))
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: takes no pointers.
        status(unsafe { libc::listen(self.0, 128) })
    }

    pub fn accept(&self) -> Result<Self> {
        // SAFETY: null asks for no address.
        Self::adopt(unsafe { libc::accept(self.0, ptr::null_mut(), ptr::null_mut()) })
    }

    pub fn accept4(&self, flags: c_int) -> Result<Self> {
        // SAFETY: null asks for no address.
        Self::adopt(unsafe { libc::accept4(self.0, ptr::null_mut(), ptr::null_mut(), flags) })
    }

    pub fn shutdown(&self, how: c_int) -> Result<()> {
        // SAFETY: takes no pointers.
        status(unsafe { libc::shutdown(self.0, how) })
    }

    pub fn setsockopt<T: Copy>(&self, level: c_int, name: c_int, value: T) -> Result<()> {
        let length = size_of::<T>() as socklen_t;
        // SAFETY: the length is that of `value`.
        status(unsafe { libc::setsockopt(self.0, level, name, (&raw const value).cast(), length) })
    }

    /// The first `N` bytes of an option.
    pub fn option_bytes<const N: usize>(&self, level: c_int, name: c_int) -> Result<[u8; N]> {
        let (mut value, mut length) = ([0; N], N as socklen_t);
        // SAFETY: the length is that of `value`.
        status(unsafe {
            libc::getsockopt(self.0, level, name, value.as_mut_ptr().cast(), &mut length)
        })?;
        assert_eq!(length as usize, N, "option {name} is shorter than expected");
        Ok(value)
    }

    pub fn getsockopt(&self, level: c_int, name: c_int) -> Result<c_int> {
        self.option_bytes(level, name).map(c_int::from_ne_bytes)
    }
}
