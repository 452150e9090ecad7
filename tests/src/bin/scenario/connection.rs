//! Making connections on this host, and the small steps that scenarios take on them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use libc::{EAGAIN, MSG_DONTWAIT, MSG_NOSIGNAL, c_int};
use rsocket_tests::sys::{Errno, Fd, Result};
use rsocket_tests::{NIC_ADDRESS, NIC_ADDRESS6, TIMEOUT, wait_until};

pub const ANY_PORT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

/// The time-out of a wait that is expected to end early.
pub const SOON: c_int = TIMEOUT.as_millis() as c_int;

/// The time-out of a wait that is expected to run out.
pub const BRIEFLY: c_int = 20;

pub const FOREVER: c_int = -1;

/// Whether connections are made on an RDMA NIC's address, and not on loopback.
pub fn through_nic() -> bool {
    std::env::var_os(NIC_ADDRESS).is_some()
}

/// Puts the NIC's address, if there is one, in the place of `localhost`.
pub fn routed(address: SocketAddr) -> SocketAddr {
    let setting = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::LOCALHOST) => NIC_ADDRESS,
        IpAddr::V6(Ipv6Addr::LOCALHOST) => NIC_ADDRESS6,
        _ => return address,
    };
    let Ok(nic) = std::env::var(setting) else {
        return address;
    };
    let nic = match nic.parse().expect("the NIC's address") {
        IpAddr::V4(nic) if address.is_ipv6() => nic.to_ipv6_mapped().into(),
        nic => nic,
    };
    SocketAddr::new(nic, address.port())
}

pub struct Listener {
    pub socket: Fd,
    pub address: SocketAddr,
}

impl Listener {
    pub fn open() -> Self {
        Self::bind(Fd::socket_for(ANY_PORT, libc::SOCK_STREAM), ANY_PORT)
    }

    pub fn bind(socket: Fd, address: SocketAddr) -> Self {
        socket.bind(routed(address)).expect("bind");
        socket.listen().expect("listen");
        let address = socket.getsockname().expect("getsockname");
        Self { socket, address }
    }

    pub fn accept(&self) -> Fd {
        without_delay(self.socket.accept4(libc::SOCK_CLOEXEC).expect("accept4"))
    }
}

pub fn connect(address: SocketAddr) -> Fd {
    let socket = Fd::socket_for(address, libc::SOCK_STREAM);
    socket.connect(routed(address)).expect("connect");
    without_delay(socket)
}

/// Nagle's algorithm would make the oracle's timing show in transcripts.
fn without_delay(socket: Fd) -> Fd {
    socket
        .setsockopt(libc::IPPROTO_TCP, libc::TCP_NODELAY, 1)
        .expect("TCP_NODELAY");
    socket
}

/// The client and server ends of a connection that has carried nothing.
pub fn fresh_pair() -> (Fd, Fd) {
    let listener = Listener::open();
    (connect(listener.address), listener.accept())
}

pub trait Steps {
    /// Sends all of `data` in one call.
    fn put(&self, data: impl AsRef<[u8]>);
    /// Sends `data` and waits until `reader` holds it unread.
    fn deliver(&self, reader: &Fd, data: &str);
    /// Receives exactly `data`.
    fn take(&self, data: impl AsRef<[u8]>);
    /// One `recv` of at most `most` bytes.
    fn recv_text(&self, most: usize, flags: c_int) -> Result<String>;
    /// Sends until the socket takes no more, and returns how much it took.
    fn fill(&self) -> usize;
    /// Receives and drops exactly `length` bytes.
    fn drain(&self, length: usize);
    fn set_timeout(&self, option: c_int, limit: Duration);
}

impl Steps for Fd {
    #[track_caller]
    fn put(&self, data: impl AsRef<[u8]>) {
        assert_eq!(
            self.send(data.as_ref(), MSG_NOSIGNAL),
            Ok(data.as_ref().len())
        );
    }

    #[track_caller]
    fn deliver(&self, reader: &Fd, data: &str) {
        let unread = reader.fionread().expect("FIONREAD") + data.len();
        self.put(data);
        wait_until("the bytes arrive", || reader.fionread() == Ok(unread));
    }

    #[track_caller]
    fn take(&self, data: impl AsRef<[u8]>) {
        let mut buffer = vec![0; data.as_ref().len()];
        let mut filled = 0;
        while filled < buffer.len() {
            let received = self.recv(&mut buffer[filled..], 0).expect("recv");
            assert_ne!(received, 0, "end of file after {filled} bytes");
            filled += received;
        }
        let start = &buffer[..filled.min(64)];
        assert!(
            buffer == data.as_ref(),
            "wrong bytes: {}",
            start.escape_ascii()
        );
    }

    fn recv_text(&self, most: usize, flags: c_int) -> Result<String> {
        let mut buffer = vec![0; most];
        let received = self.recv(&mut buffer, flags)?;
        Ok(String::from_utf8_lossy(&buffer[..received]).into())
    }

    fn fill(&self) -> usize {
        let mut total = 0;
        // Acknowledgements still on their way make room again, so full means full after a pause.
        loop {
            let before = total;
            loop {
                match self.send(&[b'.'; 16 << 10], MSG_DONTWAIT) {
                    Err(Errno(EAGAIN)) => break,
                    sent => total += sent.expect("send"),
                }
            }
            if total == before {
                return total;
            }
            std::thread::sleep(Duration::from_millis(60));
        }
    }

    #[track_caller]
    fn drain(&self, length: usize) {
        self.take(vec![b'.'; length]);
    }

    fn set_timeout(&self, option: c_int, limit: Duration) {
        let limit = libc::timeval {
            tv_sec: limit.as_secs() as _,
            tv_usec: limit.subsec_micros().into(),
        };
        self.setsockopt(libc::SOL_SOCKET, option, limit)
            .expect("a time-out");
    }
}
