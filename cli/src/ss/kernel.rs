//! What the kernel knows of the TCP sockets in a process's network namespace.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use procfs::net::TcpNetEntry;
use rsocket_core::config::stats::{Counts, diag};

pub const LISTEN: &str = "LISTEN";
pub const ESTABLISHED: &str = "ESTAB";
pub const CLOSED: &str = "CLOSED";
/// The TCP states in the kernel's order, as `ss` spells them.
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

/// Several times the traffic at which the library calls a connection busy, at any segment size.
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

/// One network namespace's sockets, by inode.
pub type Table = HashMap<u64, TcpSocket>;

/// Caches the table of each network namespace.
#[derive(Default)]
pub struct Tables(HashMap<Option<PathBuf>, Table>);

impl Tables {
    /// A socket stays in the namespace where it was made, which may be ours and not its holder's.
    pub fn find(&mut self, inode: u64, holder: u32) -> Option<&TcpSocket> {
        let is_with_holder = self.of_process(holder).contains_key(&inode);
        let ours = std::process::id();
        let pid = if is_with_holder { holder } else { ours };
        self.of_process(pid).get(&inode)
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
    let index = usize::from(number).wrapping_sub(1);
    STATES.get(index).unwrap_or(&CLOSED)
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
    let Ok(process) = procfs::process::Process::new(pid as i32) else {
        return Table::new();
    };
    let canonical = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    let convert = |entry: TcpNetEntry| {
        let socket = TcpSocket {
            state: state(entry.state.to_u8()),
            local: canonical(entry.local_address),
            peer: canonical(entry.remote_address),
            counts: None,
            is_surely_busy: false,
        };
        (entry.inode, socket)
    };
    let tables = [process.tcp(), process.tcp6()];
    let entries = tables.into_iter().flatten().flatten();
    entries.map(convert).collect()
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
