//! `TCP_INFO`, `SIOCOUTQ` and `SIOCOUTQNSD`, as they would be had the bytes on the shared rings crossed
//! TCP. Behind a [proxy socket](proxy), they describe the real socket.

use std::os::fd::RawFd;

use rsocket_core::config::stats::diag::{self, TcpInfo};
use zerocopy::{FromZeros, IntoBytes};

use crate::connection::{HeldBytes, RingTotals};
use crate::fd::tags;
use crate::registry::{Socket, TcpConnection, TcpSocket, proxy};
use crate::runtime::sandbox;
use crate::share::relay::RealSocketInfo;
use crate::share::relay::addresses::{Endpoint, is_proxy};
use crate::sys::tcp;

/// The socket, if it has ever had rings.
fn if_upgraded(socket: &Socket, fd: RawFd) -> Option<&TcpSocket> {
    socket.tcp().filter(|_| tags::get(fd) & tags::UPGRADED != 0)
}

/// Corrects what the kernel has just given for `TCP_INFO`, of whatever length. `socket` is `None` for
/// an fd that came from another program.
pub fn correct(fd: RawFd, socket: Option<&Socket>, given: &mut [u8]) {
    let info = match socket.map(|socket| if_upgraded(socket, fd)) {
        _ if given.len() <= std::mem::offset_of!(TcpInfo, last_data_sent) => None,
        Some(Some(socket)) if sandbox::has_kill_filter() => {
            add_totals(&socket.lock_and_take_proxy(), given)
        }
        Some(Some(socket)) => poll_info(&mut socket.lock_and_take_proxy()).map(|(info, _)| info),
        None if !sandbox::has_kill_filter() => inherited_info(fd),
        _ => None,
    };
    if let Some(info) = info {
        let len = given.len().min(size_of::<TcpInfo>());
        given[..len].copy_from_slice(&info.as_bytes()[..len]);
    }
}

/// `SIOCOUTQ`, or `SIOCOUTQNSD` for `unsent`. `None` if the kernel's answer is right.
pub fn output_queue(fd: RawFd, socket: &Socket, unsent: bool) -> Option<u32> {
    let (info, queued) = poll_info(&mut if_upgraded(socket, fd)?.lock_and_take_proxy())?;
    Some(if unsent { info.not_sent_bytes } else { queued })
}

/// `TCP_INFO` and `SIOCOUTQ`. `None` if no byte has been on a ring.
fn poll_info(connection: &mut TcpConnection) -> Option<(TcpInfo, u32)> {
    connection.refresh_kernel_state_if_due();
    connection.poll_ring();
    let totals = proxy::ring_totals(connection)?;
    let (mut info, queued) = kernel_info(connection)?;
    // An acknowledgement may be delayed while the reader goes far ahead.
    let link = connection.link_mut();
    let local_link = link.filter(|link| queued > 0 && !link.stream.is_on_nic());
    if let Some(cursor) = local_link.and_then(|link| link.stream.fetch_peer_cursor()) {
        let history = &mut connection.history;
        history.peer_read = history.totals.sent.bytes.saturating_add(cursor.ring);
    }
    let (history, tcp_written) = (&connection.history, connection.counters.tcp_written);
    let ring_bytes_behind = |tcp_bytes: u32| {
        let passed = tcp_written.saturating_sub(info.without_fin(tcp_bytes).into());
        history.ring_bytes_after(passed, totals.sent.bytes)
    };
    let unacknowledged = ring_bytes_behind(queued);
    let waiting = HeldBytes {
        unsent: ring_bytes_behind(info.not_sent_bytes).min(unacknowledged),
        unacknowledged,
        out_of_order: ring_bytes_out_of_order(connection),
    };
    totals.add_to(&mut info, waiting);
    Some((info, queued + unacknowledged as u32))
}

/// Ring bytes that have come ahead of TCP bytes which precede them.
fn ring_bytes_out_of_order(connection: &mut TcpConnection) -> u64 {
    let (unread, fd) = (connection.unread(), connection.host.file.fd());
    let queued = if unread > 0 { tcp::queued(fd) } else { 0 };
    (unread + queued).saturating_sub(connection.deliverable(queued)) as u64
}

/// The real socket's `TCP_INFO` and `SIOCOUTQ`.
fn kernel_info(connection: &TcpConnection) -> Option<(TcpInfo, u32)> {
    let fd = connection.host.file.fd();
    let (mut info, queued) = (tcp::info(fd).ok()?, tcp::unacknowledged(fd) as u32);
    if connection.owner().proxy().is_some() {
        // This fails if another holder has disconnected the socket, since the totals are then stale.
        return behind_proxy(fd, info, queued);
    }
    if proxy::are_counts_cleared(&info) {
        let held = info.without_fin(queued);
        info.bytes_sent = connection.counters.tcp_written.saturating_sub(held.into());
        info.bytes_acknowledged = info.bytes_sent;
        info.bytes_received = connection.counters.tcp_read;
    }
    Some((info, queued))
}

/// Corrects the program's own result with no system call.
fn add_totals(connection: &TcpConnection, given: &[u8]) -> Option<TcpInfo> {
    let totals = Some(connection.history.totals).filter(|totals| !totals.is_empty())?;
    let (mut info, len) = (TcpInfo::new_zeroed(), given.len().min(size_of::<TcpInfo>()));
    info.as_mut_bytes()[..len].copy_from_slice(&given[..len]);
    if let Some(real) = &connection.host.proxy.real_info {
        real.add_to(&mut info);
    }
    totals.add_to(&mut info, HeldBytes::default());
    Some(info)
}

fn inherited_info(fd: RawFd) -> Option<TcpInfo> {
    let (totals, mut info) = (RingTotals::attached_to(fd)?, tcp::info(fd).ok()?);
    if is_proxy(fd) {
        info = behind_proxy(fd, info, tcp::unacknowledged(fd) as u32)?.0;
    }
    totals.add_to(&mut info, HeldBytes::default());
    Some(info)
}

/// The real socket's `TCP_INFO` and `SIOCOUTQ`, from those of its proxy socket. `None` unless `fd` is a proxy socket.
fn behind_proxy(fd: RawFd, mut proxy: TcpInfo, queued: u32) -> Option<(TcpInfo, u32)> {
    let real = RealSocketInfo::attached_to(fd)?;
    find_real(fd, real.cookie, &proxy, queued).or_else(|| {
        real.add_to(&mut proxy);
        Some((proxy, queued))
    })
}

/// Asks `sock_diag`, which fails if the real socket has gone or is in another network namespace. What
/// the proxy socket holds counts as not yet sent.
fn find_real(fd: RawFd, cookie: u64, proxy: &TcpInfo, queued: u32) -> Option<(TcpInfo, u32)> {
    let address = |end: Endpoint| end.behind_proxy(fd);
    let ends = [address(Endpoint::Local)?, address(Endpoint::Peer)?];
    let found = diag::find(ends.map(|end| (end.ip().to_canonical(), end.port())), 0);
    let real = found.ok()?.filter(|real| real.cookie == cookie)?;
    let mut info = real.info?;
    let held = info.without_fin(real.unacknowledged);
    info.not_sent_bytes = info.without_fin(info.not_sent_bytes) + proxy.without_fin(queued);
    info.state = proxy.state;
    Some((info, held + queued))
}
