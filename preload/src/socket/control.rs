//! `connect`, `shutdown` and the lingering of `close`, and the addresses that the program is shown for
//! a [proxy socket](crate::registry::proxy).

use std::net::SocketAddr;

use libc::c_int;
use rsocket_core::engine::wait::retry::retry_until;
use rustix::io::{Errno, Result};

use crate::connection::{Life, Syscall, closing};
use crate::fd::private;
use crate::registry::{LockedSocket, Socket, TcpConnection, TcpSocket};
use crate::runtime::clock::{self, Nanos};
use crate::runtime::sandbox;
use crate::runtime::signals::SignalGuard;
use crate::share::relay::addresses::Endpoint;
use crate::sys::{self, label};

/// The program's `connect`. After a non-blocking one, the next disconnects a socket that has died since.
pub fn connect(socket: &TcpSocket, kernel: impl Syscall) -> Result<usize> {
    let has_died = closing::has_died(&socket.lock_and_take_proxy());
    let result = kernel();
    let is_unchanged = matches!(result, Err(Errno::ISCONN | Errno::ALREADY | Errno::INVAL))
        || matches!(result, Err(Errno::FAULT | Errno::AFNOSUPPORT));
    if has_died && !is_unchanged {
        forget_connection(&mut socket.lock_and_take_proxy());
    }
    result
}

/// As `connect` with no address family: resets the connection, and drops what is unread.
pub fn disconnect(socket: &TcpSocket) -> Result<()> {
    // The lock is held across the call, so that no other thread upgrades the old connection again.
    let mut connection = socket.lock_and_take_proxy();
    if connection.owner().proxy().is_some()
        && !connection.can_never_upgrade()
        && !sandbox::has_kill_filter()
    {
        // The real socket has the port and the network namespace that the next connection needs.
        let _ = connection.regain_sole_ownership();
    }
    forget_connection(&mut connection);
    rustix::net::connect_unspec(sys::borrow(connection.host.file.fd()))
}

fn forget_connection(connection: &mut TcpConnection) {
    closing::disconnect(connection);
    if connection.host.proxy.real_inode.is_some() && !sandbox::has_kill_filter() {
        label::erase(connection.host.file.fd());
    }
    connection.host.proxy.real_info = None;
}

pub fn shutdown(socket: &Socket, how: c_int, kernel: impl Syscall) -> Result<usize> {
    match &mut socket.lock_and_take_proxy() {
        LockedSocket::Tcp(connection) => closing::shutdown(connection, how, kernel),
        LockedSocket::Native(native) => super::native::shutdown(native, how).map(|()| 0),
    }
}

/// Until when the `close` that has just ended the socket must wait for its NIC, because of `SO_LINGER`.
pub fn linger_deadline(socket: &LockedSocket<'_>) -> Option<Nanos> {
    match socket {
        LockedSocket::Tcp(connection) => match connection.life() {
            Life::ClosedInUse { linger_until } => linger_until,
            _ => None,
        },
        LockedSocket::Native(native) => native.linger_until,
    }
}

/// Waits for the NIC until the [`linger_deadline`]. No lock may be held.
pub fn linger(socket: &Socket, until: Nanos) {
    let signal_guard = SignalGuard::new();
    let is_closing = || match socket.lock_and_take_proxy() {
        LockedSocket::Tcp(connection) => connection.life().is_closed() && connection.is_on_nic(),
        LockedSocket::Native(native) => native.socket.is_closing(),
    };
    retry_until(|| !is_closing() || signal_guard.is_signalled() || clock::now() >= until);
    let Some(mut connection) = socket.tcp().map(TcpSocket::lock) else {
        return;
    };
    closing::stop_lingering(&mut connection);
    if closing::is_unused(&connection) {
        closing::finish_close(&mut connection);
        // The kernel lingers in turn, for the bytes on TCP.
        let fd = connection.host.take_keepalive_fd();
        drop((connection, signal_guard));
        fd.into_iter().for_each(private::close_lingering);
    }
}

/// The address to show the program in place of a proxy socket's. Any holder's disconnect erases the
/// proxy socket's label, so that decides, unless a seccomp filter could kill for reading it.
pub fn real_address(socket: &TcpSocket, end: Endpoint) -> Option<SocketAddr> {
    let connection = socket.lock_and_take_proxy();
    let (local, peer) = connection.owner().proxy().and(connection.addresses)?;
    match end {
        Endpoint::Local if sandbox::has_kill_filter() => Some(local),
        Endpoint::Peer if sandbox::has_kill_filter() => Some(peer),
        _ => end.behind_proxy(connection.host.file.fd()),
    }
}
