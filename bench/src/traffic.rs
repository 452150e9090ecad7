//! Gets the kernel's count of the bytes that crossed TCP.
//!
//! A built-in client reads `TCP_INFO` from its own sockets. For other programs, [`PortWatch`]
//! subscribes to `sock_diag`, which announces the final `TCP_INFO` of every socket that closes, to
//! any user, and at no cost while the socket is open.

use std::collections::{HashMap, HashSet};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};
use rsocket_core::config::stats::diag::{self, TcpInfo};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::sample::{CountSource, TcpCount};
use crate::sys;

/// The mask of `SKNLGRP_INET_TCP_DESTROY`.
const CLOSED_TCP_SOCKETS: u32 = 1;
/// A work queue sends the announcements, so they trail the closing.
const ANNOUNCEMENT_DELAY: Duration = Duration::from_millis(200);

/// The kernel TCP sockets, if there are any, that are behind this process's connections to a port.
pub struct KernelSockets(Vec<RawFd>);

impl KernelSockets {
    /// Searches every fd: when librspreload falls back, its TCP socket is not the one
    /// that the program holds.
    pub fn to_port(port: u16) -> Result<Self> {
        let entries = fs::read_dir("/proc/self/fd").context("cannot list /proc/self/fd")?;
        let fds = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        // A socket with several fds counts once.
        let mut seen = HashSet::new();
        let leads_there = |&fd: &RawFd| {
            sys::kernel_addresses(fd)
                .is_some_and(|(own, peer)| peer.port() == port && seen.insert(own))
        };
        Ok(Self(fds.filter(leads_there).collect()))
    }

    /// The bytes that the sockets have received or been given to send.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.bytes_of_each()?.iter().sum())
    }

    pub fn bytes_of_each(&self) -> Result<Vec<u64>> {
        self.0.iter().copied().map(bytes_of_socket).collect()
    }
}

fn bytes_of_socket(socket: RawFd) -> Result<u64> {
    let info = sys::tcp_info(socket).context("cannot read TCP_INFO")?;
    let info = TcpInfo::parse(&info).context("this kernel's TCP_INFO has no byte counts")?;
    Ok(info.written() + info.bytes_received)
}

/// Counts the TCP bytes of the connections to one port.
pub struct PortWatch {
    loopback_before: u64,
    /// Dropping the sender stops the thread.
    stop: Sender<()>,
    thread: JoinHandle<Option<Connections>>,
}

/// The bytes of each connection, by the client's port.
type Connections = HashMap<u16, u64>;

impl PortWatch {
    pub fn start(port: u16) -> Result<Self> {
        let (socket, (stop, stopped)) = (subscribe(), mpsc::channel());
        Ok(Self {
            loopback_before: loopback_bytes()?,
            stop,
            thread: thread::spawn(move || collect(&socket.ok()?, port, &stopped)),
        })
    }

    /// Call once both ends have gone. Falls back on the loopback counter unless at least
    /// `expected` connections were announced and no announcement was lost.
    pub fn finish(self, expected: usize) -> Result<TcpCount> {
        let upper_bound = TcpCount {
            bytes: loopback_bytes()?.saturating_sub(self.loopback_before),
            source: CountSource::LoopbackCounter,
        };
        drop(self.stop);
        Ok(match self.thread.join() {
            Ok(Some(connections)) if connections.len() >= expected => TcpCount {
                bytes: connections.values().sum(),
                source: CountSource::TcpInfo,
            },
            _ => upper_bound,
        })
    }
}

fn subscribe() -> io::Result<OwnedFd> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    sockopt::set_socket_recv_buffer_size(&socket, 4 << 20)?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(ANNOUNCEMENT_DELAY))?;
    net::bind(&socket, &SocketAddrNetlink::new(0, CLOSED_TCP_SOCKETS))?;
    Ok(socket)
}

/// `None` if the kernel dropped an announcement.
fn collect(socket: &OwnedFd, port: u16, stopped: &Receiver<()>) -> Option<Connections> {
    let mut connections = Connections::new();
    let mut buffer = [0; 4096];
    let mut last_running = Instant::now();
    loop {
        match net::recv(socket, &mut buffer, RecvFlags::empty()) {
            Ok((length, _)) => record(&mut connections, port, &buffer[..length]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => return None,
        }
        if stopped.try_recv() == Err(TryRecvError::Empty) {
            last_running = Instant::now();
        } else if last_running.elapsed() >= 2 * ANNOUNCEMENT_DELAY {
            return Some(connections);
        }
    }
}

fn record(connections: &mut Connections, port: u16, announcement: &[u8]) {
    let Some((ports, bytes)) = parse_announcement(announcement) else {
        return;
    };
    let client_port = match ports {
        // The listener has no peer.
        (_, 0) => return,
        (server, client) | (client, server) if server == port => client,
        _ => return,
    };
    // Both ends report the same bytes, unless one closed before they all arrived.
    let known = connections.entry(client_port).or_default();
    *known = bytes.max(*known);
}

/// The local and remote port, and the bytes sent and received. A FIN counts as one.
fn parse_announcement(message: &[u8]) -> Option<((u16, u16), u64)> {
    let (socket, _) = diag::parse(message).ok()??;
    let ([(_, local), (_, remote)], info) = (socket.ends, socket.info?);
    Some(((local, remote), info.sent() + info.bytes_received))
}

fn loopback_bytes() -> Result<u64> {
    let devices = procfs::net::dev_status().context("cannot read /proc/net/dev")?;
    let loopback = devices.get("lo").map(|device| device.recv_bytes);
    loopback.context("/proc/net/dev has no loopback interface")
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    fn announcement(local: u16, remote: u16, sent: u64, resent: u64, received: u64) -> Vec<u8> {
        let mut message = vec![0; 88];
        message[20..22].copy_from_slice(&local.to_be_bytes());
        message[22..24].copy_from_slice(&remote.to_be_bytes());
        let mut info = [0; 216];
        for (offset, value) in [(128, received), (200, sent), (208, resent)] {
            info[offset..offset + 8].copy_from_slice(&value.to_ne_bytes());
        }
        for (kind, value) in [(10u16, &[6][..]), (2, &info)] {
            message.extend((4 + value.len() as u16).to_ne_bytes());
            message.extend(kind.to_ne_bytes());
            message.extend(value);
            message.resize(message.len().next_multiple_of(4), 0);
        }
        let len = message.len() as u32;
        message[..4].copy_from_slice(&len.to_ne_bytes());
        message[4..6].copy_from_slice(&20u16.to_ne_bytes());
        message
    }

    /// Moves 1,000 bytes one way and 10 back, and returns the client.
    fn exchange(listener: &TcpListener) -> TcpStream {
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        client.write_all(&[1; 1000]).unwrap();
        server.read_exact(&mut [0; 1000]).unwrap();
        server.write_all(&[2; 10]).unwrap();
        drop(server);
        assert_eq!(client.read_to_end(&mut Vec::new()).unwrap(), 10);
        client
    }

    #[test]
    fn a_connection_counts_once_without_retransmissions_or_other_ports() {
        let mut connections = Connections::new();
        for message in [
            announcement(80, 5000, 130, 30, 7),
            announcement(5000, 80, 7, 0, 90),
            announcement(5001, 80, 1, 0, 2),
            announcement(80, 0, 0, 0, 0),
            announcement(81, 5002, 999, 0, 999),
        ] {
            record(&mut connections, 80, &message);
        }
        assert_eq!(connections, [(5000, 107), (5001, 3)].into());
    }

    #[test]
    fn a_cut_or_empty_announcement_is_ignored() {
        let message = announcement(80, 5000, 1, 0, 1);
        for length in 0..message.len() {
            assert_eq!(parse_announcement(&message[..length]), None);
        }
        assert_eq!(parse_announcement(&[0; 200]), None);
    }

    #[test]
    fn a_socket_reports_both_directions_and_the_fin() {
        let client = exchange(&TcpListener::bind("127.0.0.1:0").unwrap());
        let sockets = KernelSockets::to_port(client.peer_addr().unwrap().port()).unwrap();
        assert_eq!(sockets.bytes().unwrap(), 1011);
    }

    #[test]
    fn every_socket_to_the_port_counts_once() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let clients = [exchange(&listener), exchange(&listener)];
        let _copy = clients[0].try_clone().unwrap();
        let sockets = KernelSockets::to_port(listener.local_addr().unwrap().port()).unwrap();
        assert_eq!(sockets.bytes().unwrap(), 2 * 1011);
    }

    #[test]
    fn too_few_announcements_give_the_upper_bound() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let watch = PortWatch::start(listener.local_addr().unwrap().port()).unwrap();
        exchange(&listener);
        let count = watch.finish(1000).unwrap();
        assert_eq!(count.source, CountSource::LoopbackCounter);
        assert!(count.bytes >= 1010, "{count:?}");
    }
}
