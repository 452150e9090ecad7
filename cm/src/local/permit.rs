//! Privileged ports. Any user can take any abstract name, so a name does not show who may have one.
//!
//! The holder of such a port also keeps a UDP socket bound to a privileged port, which the kernel
//! allows by its own rule. That socket never carries a packet. Its addresses make a statement that
//! only its holder can change, and that peers read in `/proc/net/udp`:
//!
//! | end | address | port |
//! |---|---|---|
//! | local | 127.114, then the port that is held | the first free one from 1, so that no TCP or UDP server loses its own |
//! | remote | 127.114, then the high half of the user id that holds it | the low half |

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use rsocket_verbs::Descriptor;
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use crate::{Error, Result, host};

/// The right to a privileged port. As a bound TCP socket does, it outlasts `fork` and the
/// privileges that it was got with.
#[derive(Clone, Debug)]
pub struct Permit {
    port: u16,
    socket: Arc<Descriptor>,
}

impl Permit {
    /// `None` for a port that needs none. `held` spares asking the kernel again.
    pub(crate) fn for_port(port: u16, held: Option<&Self>) -> Result<Option<Self>> {
        if let Some(held) = held.filter(|held| held.port == port) {
            return Ok(Some(held.clone()));
        }
        if port == 0 || port >= first_unprivileged_port() {
            return Ok(None);
        }
        let address = |number| SocketAddrV4::new(encode(port), number);
        let socket = host::probe(address(0).into())?;
        sockopt::set_socket_reuseaddr(&socket, true)
            .and_then(|()| sockopt::set_ip_freebind(&socket, true))
            .map_err(Error::from_call("setsockopt"))?;
        (1..=port)
            .map(|number| net::bind(&socket, &address(number)))
            .find(|bound| *bound != Err(Errno::ADDRINUSE))
            .unwrap_or(Err(Errno::ADDRINUSE))
            .map_err(|errno| match errno {
                Errno::ACCESS => Error::PrivilegedPort(port),
                errno => Error::from_call("bind")(errno),
            })?;
        let socket = Arc::new(socket.keep().map_err(Error::from_call("dup"))?);
        Ok(Some(Self { port, socket }))
    }

    /// Names this thread's user, whom `SO_PEERCRED` will show after its `listen` or `connect`.
    pub(crate) fn assign_to_current_user(&self) {
        let user = rustix::process::geteuid().as_raw();
        // It fails with loopback down. The permit then serves only the user who got it.
        let _ = net::connect(&self.socket, &encode_user(user));
    }
}

/// Whether the kernel's rule lets `user` have `port`.
pub fn is_permitted(user: u32, port: u16) -> bool {
    if port >= first_unprivileged_port() {
        return true;
    }
    // The table is read in pieces, and can skip a row when another socket closes meanwhile.
    (0..3).any(|_| {
        let table = host::read_table(c"/proc/thread-self/net/udp");
        let mut rows = table.lines().filter_map(parse_row);
        // With no `/proc`, only root is known to have the right.
        table.is_empty() && user == 0
            || rows.any(|(local, remote, owner)| {
                *local.ip() == encode(port)
                    && (1..=port).contains(&local.port())
                    // Only the owner is translated for a reader in another user namespace.
                    && (owner == user || remote == encode_user(user))
            })
    })
}

pub fn first_unprivileged_port() -> u16 {
    let setting = host::read_table(c"/proc/sys/net/ipv4/ip_unprivileged_port_start");
    setting.trim().parse().unwrap_or(1024)
}

fn encode(value: u16) -> Ipv4Addr {
    let [high, low] = value.to_be_bytes();
    Ipv4Addr::new(127, 114, high, low)
}

fn encode_user(user: u32) -> SocketAddrV4 {
    SocketAddrV4::new(encode((user >> 16) as u16), user as u16)
}

/// A socket's local address, its remote one and its owner.
fn parse_row(row: &str) -> Option<(SocketAddrV4, SocketAddrV4, u32)> {
    let address = |column: &str| {
        let (ip, port) = column.split_once(':')?;
        let ip = u32::from_str_radix(ip, 16).ok()?.to_ne_bytes();
        let port = u16::from_str_radix(port, 16).ok()?;
        Some(SocketAddrV4::new(ip.into(), port))
    };
    let mut columns = row.split_whitespace();
    let (local, remote) = (address(columns.nth(1)?)?, address(columns.next()?)?);
    Some((local, remote, columns.nth(4)?.parse().ok()?))
}
