//! Proof of the right to a privileged port on the local back end. Any user can bind any abstract
//! Unix name, so a name alone proves nothing.
//!
//! The holder of such a port also keeps a UDP socket bound to a privileged port, which the kernel
//! allows by its own rule. That socket never carries a packet. Its addresses make a statement that
//! only its holder can change, and that peers read in the kernel's table:
//!
//! | end | address | port |
//! |---|---|---|
//! | local | 127.114, then the port that is held | one that is no higher, and so no less privileged |
//! | remote | 127.114, then the high half of the user id that holds it | the low half |

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::udp_table::{self, Row};
use crate::error::{Error, Result};
use crate::host;

const DEFAULT_THRESHOLD: u16 = 1024;
/// UDP ports that no service has, so that no server loses its own to a permit.
const UNASSIGNED: [u16; 8] = [4, 6, 8, 10, 12, 14, 15, 16];

/// The right to a privileged port. As a bound TCP socket does, it outlasts `fork` and the
/// privileges that it was got with.
#[derive(Clone, Debug)]
pub struct Permit {
    port: u16,
    socket: Arc<Descriptor>,
}

impl Permit {
    /// Gets a permit, or `None` for a port that needs none. `held` is reused if it is for `port`.
    pub(crate) fn for_port(port: u16, held: Option<&Self>) -> Result<Option<Self>> {
        if let Some(held) = held.filter(|held| held.port == port) {
            return Ok(Some(held.clone()));
        }
        let unassigned = UNASSIGNED.into_iter().filter(|&number| number < port);
        match read_threshold() {
            _ if port == 0 => Ok(None),
            threshold if port < threshold.unwrap_or(DEFAULT_THRESHOLD) => {
                // With no unassigned port free, a few others are tried. `port` itself comes last, so
                // that the kernel's error for it is the one reported.
                let others = (1..port).take(3).chain([port]);
                Self::bind(port, unassigned.chain(others)).map(Some)
            }
            _ if port >= DEFAULT_THRESHOLD => Ok(None),
            // The threshold may rise again, or a peer may be unable to read it.
            _ => Ok(Self::bind(port, unassigned).ok()),
        }
    }

    /// Takes the first of these UDP ports that the kernel gives.
    fn bind(port: u16, numbers: impl Iterator<Item = u16>) -> Result<Self> {
        let socket = new_socket()?;
        let mut refusal = Errno::ADDRINUSE;
        for number in numbers {
            match net::bind(&socket, &SocketAddrV4::new(encode(port), number)) {
                Ok(()) => {
                    let socket =
                        Arc::new(socket.into_long_lived().map_err(Error::from_call("dup"))?);
                    return Ok(Self { port, socket });
                }
                Err(errno) => refusal = errno,
            }
        }
        Err(match refusal {
            Errno::ACCESS => Error::PrivilegedPort(port),
            errno => Error::from_call("bind")(errno),
        })
    }

    /// Makes the permit name this thread's user, whom `SO_PEERCRED` will show to peers.
    pub(crate) fn assign_to_current_user(&self) {
        let user = rustix::process::geteuid().as_raw();
        // This fails with loopback down. The permit then serves only the user who got it.
        let _ = net::connect(&self.socket, &encode_user(user));
    }
}

fn new_socket() -> Result<Descriptor> {
    let socket = host::udp_socket(SocketAddrV4::new(encode(0), 0).into())?;
    sockopt::set_socket_reuseaddr(&socket, true)
        .and_then(|()| sockopt::set_ip_freebind(&socket, true))
        .map_err(Error::from_call("setsockopt"))?;
    Ok(socket)
}

/// Whether the kernel's rule lets `user` have `port`.
pub fn is_permitted(user: u32, port: u16) -> bool {
    let threshold = read_threshold();
    if port >= threshold.unwrap_or(DEFAULT_THRESHOLD) {
        return true;
    }
    let is_permit = |row: &Row| {
        *row.local.ip() == encode(port)
            && (1..=port).contains(&row.local.port())
            // Only the owner is translated for a reader in another user namespace.
            && (row.owner == user || row.remote == encode_user(user))
    };
    // The table is read in pieces, and can skip a row when another socket closes meanwhile.
    let has_permit = (0..3).any(|_| match udp_table::from_proc() {
        Some(rows) => rows.iter().any(is_permit),
        None => user == 0 || udp_table::from_netlink().iter().flatten().any(is_permit),
    });
    has_permit || threshold.is_none() && is_open_to_all(port)
}

/// Whether any user may bind `port`, found by trial. Being refused port 1 shows that no privilege
/// of ours is at work.
fn is_open_to_all(port: u16) -> bool {
    new_socket().is_ok_and(|socket| {
        let bind = |number| net::bind(&socket, &SocketAddrV4::new(encode(0), number));
        port != 0
            && bind(1) == Err(Errno::ACCESS)
            && matches!(bind(port), Ok(()) | Err(Errno::ADDRINUSE))
    })
}

/// The first unprivileged port. `None` with no `/proc`.
fn read_threshold() -> Option<u16> {
    let setting = host::read_table(c"/proc/sys/net/ipv4/ip_unprivileged_port_start");
    setting.trim().parse().ok()
}

pub fn first_unprivileged_port() -> u16 {
    read_threshold().unwrap_or(DEFAULT_THRESHOLD)
}

fn encode(value: u16) -> Ipv4Addr {
    let [high, low] = value.to_be_bytes();
    Ipv4Addr::new(127, 114, high, low)
}

fn encode_user(user: u32) -> SocketAddrV4 {
    SocketAddrV4::new(encode((user >> 16) as u16), user as u16)
}
