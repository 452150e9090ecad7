//! What the kernel knows of the TCP sockets in a process's network namespace.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use rsocket_core::config::stats::{Counts, diag};

pub const LISTEN: &str = "LISTEN";
pub const ESTABLISHED: &str = "ESTAB";
pub const CLOSED: &str = "CLOSED";
/// In the kernel's order, as `ss` spells them.
const STATES: [&str; 11] = [
    ESTABLISHED,
    "SYN-SENT",
    "SYN-RECV",
    "FIN-WAIT-1",
    "FIN-WAIT-2",
    "TIME-WAIT",
    CLOSED,
    "CLOSE-WAIT",
    "LAST-ACK",
    LISTEN,
    "CLOSING",
];

/// Several times what makes the library call a connection busy, whatever the size of a segment.
const BUSY_SEGMENTS: u32 = 4096;
const BUSY_BYTES: u64 = 8 << 20;

pub struct TcpSocket {
    pub state: &'static str,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// Only netlink gives these two, and only for our own namespace.
    pub counts: Option<Counts>,
    pub is_surely_busy: bool,
}

/// By inode.
pub type Table = HashMap<u64, TcpSocket>;

/// Reads each namespace once.
#[derive(Default)]
pub struct Tables(HashMap<Option<PathBuf>, Table>);

impl Tables {
    /// A socket stays in the namespace where it was made, which may be ours and not its holder's.
    pub fn find(&mut self, inode: u64, holder: u32) -> Option<&TcpSocket> {
        let is_with_holder = self.of_process(holder).contains_key(&inode);
        self.of_process(if is_with_holder {
            holder
        } else {
            std::process::id()
        })
        .get(&inode)
    }

    fn of_process(&mut self, pid: u32) -> &Table {
        let namespace = fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        self.0.entry(namespace).or_insert_with_key(|namespace| {
            let is_ours = *namespace == fs::read_link("/proc/self/ns/net").ok();
            let asked = is_ours.then(from_netlink).flatten();
            asked.unwrap_or_else(|| from_proc(pid))
        })
    }
}

fn state(number: u8) -> &'static str {
    STATES
        .get(usize::from(number).wrapping_sub(1))
        .unwrap_or(&CLOSED)
}

fn from_netlink() -> Option<Table> {
    let convert = |socket: diag::Socket| {
        let info = socket.info.as_ref();
        let converted = TcpSocket {
            state: state(socket.state),
            local: socket.ends[0].into(),
            peer: socket.ends[1].into(),
            counts: info.map(Counts::from),
            is_surely_busy: info.is_some_and(|info| {
                info.data_segments_sent > BUSY_SEGMENTS
                    || info.received().saturating_sub(socket.unread.into()) > BUSY_BYTES
            }),
        };
        (socket.inode.into(), converted)
    };
    Some(diag::list().ok()?.into_iter().map(convert).collect())
}

fn from_proc(pid: u32) -> Table {
    let texts = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")));
    let lines = texts.iter().flatten().flat_map(|text| text.lines());
    lines.filter_map(parse_line).collect()
}

fn parse_line(line: &str) -> Option<(u64, TcpSocket)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let socket = TcpSocket {
        local: parse_address(fields.get(1)?)?,
        peer: parse_address(fields.get(2)?)?,
        state: state(u8::from_str_radix(fields.get(3)?, 16).ok()?),
        counts: None,
        is_surely_busy: false,
    };
    Some((fields.get(9)?.parse().ok()?, socket))
}

/// The address is in 32-bit words of this processor's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(
            u32::from_str_radix(words.get(start..start + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    let ip = match <[u8; 4]>::try_from(&*bytes) {
        Ok(ipv4) => IpAddr::from(ipv4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&*bytes).ok()?).to_canonical(),
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn proc_and_netlink_agree() {
        for host in ["127.0.0.1", "::1"] {
            let listener = TcpListener::bind((host, 0)).unwrap();
            let inode = rustix::fs::fstat(&listener).unwrap().st_ino;
            for table in [from_proc(std::process::id()), from_netlink().unwrap()] {
                let found = (table[&inode].state, table[&inode].local);
                assert_eq!(found, (LISTEN, listener.local_addr().unwrap()));
            }
        }
    }
}
