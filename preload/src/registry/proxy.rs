//! Giving a connection to a reader that the hooks cannot follow, such as stdio or a new program.
//!
//! If bytes on its shared ring are unread, a *relay* process takes them and the real socket, and that
//! reader gets a *proxy socket* from the relay. Nobody can know which of the socket's *holders* (the
//! processes that have it open) will read, so each one points its fds at the proxy socket at its next call.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use rsocket_core::config::stats::diag::TcpInfo;
use rsocket_sys::Descriptor;
use rustix::io::{Errno, Result};

use super::holding::{self, reacquire_holder_lock};
use super::os::{Os, TcpConnection, registrations};
use crate::connection::{Host, Owner, RingTotals, TcpFd, sharing};
use crate::eligibility::namespaces;
use crate::registration::{KernelSet, Registration};
use crate::runtime::log::Level;
use crate::runtime::soft_limit::{past_soft_limit, replace_fd};
use crate::runtime::{process, sandbox};
use crate::share::holders::fork_tree::{GapCursor, LockGap};
use crate::share::holders::{self, SocketHolders};
use crate::share::relay::{NewProxy, RealSocketInfo, Relay, RelayTicket, RelayedConnection};
use crate::stats::reason::Reason;
use crate::sys::{self, tcp};

/// A process that waited on such a set would take our entries' events, and know nothing of the rings.
pub const SHARED_SET: Reason = Reason::Interrupted("shared an epoll set with another process");

/// The caller's fds for the real socket, among the table's and `also`. A `vfork` child's may differ.
pub fn real_fds(os: &Os, also: RawFd) -> Vec<RawFd> {
    let is_real = |&fd: &RawFd| sys::inode(fd) == os.proxy.real_inode;
    let fds = os.file.fds.iter().copied().chain([also]);
    fds.filter(is_real).collect()
}

/// Falls back for a reader beyond the hooks, here or in the process that the socket is sent to.
pub fn leave_hooks(connection: &mut TcpConnection, reason: Reason) {
    let (mut relay, is_passed) = (Relay::default(), reason == Reason::Passed);
    let bars_holders = reason.outlasts_holder();
    let proxy = start_leaving_hooks(connection, reason, &mut relay);
    relay.start();
    if let Some(ticket) = sharing::pending_relay(connection) {
        take_proxy(connection, ticket, proxy);
    }
    reset_if_proxy_lost(connection, -1);
    if bars_holders {
        // The fallback has barred the real socket, and this is for any proxy socket.
        connection.host.bar_other_holders();
    }
    if is_passed {
        // The receiver's process shows the socket in `rsocket ss`.
        attach_ring_totals(connection, connection.host.file.fd());
        connection.stats.note_shared();
        connection.publish_stats();
    } else {
        // No hook may ever see the socket become busy.
        connection.start_stats();
    }
}

/// The first half of [`leave_hooks`], for a caller that gives many connections to one relay.
pub fn start_leaving_hooks(
    connection: &mut TcpConnection,
    reason: Reason,
    relay: &mut Relay,
) -> Option<Descriptor> {
    connection.fall_back(reason);
    start_proxy(connection, connection.host.file.fd(), relay).unwrap_or_else(|errno| {
        connection.abort(&format!("its next reader cannot have a proxy: {errno}"));
        None
    })
}

/// Falls back, and gives the kernel any unread ring bytes through a proxy socket.
#[cold]
pub fn fall_back_with_unread(connection: &mut TcpConnection, reason: Reason) {
    connection.fall_back(reason.clone());
    if needs_relay(connection) {
        leave_hooks(connection, reason);
    }
}

fn needs_relay(connection: &mut TcpConnection) -> bool {
    connection.unread() > 0 || sharing::pending_relay(connection).is_some()
}

/// Gives `relay` any unread bytes of the socket that `fd` names. A `vfork` child has its proxy socket
/// at once. Any other process takes it once the relay has started, and may use the one returned.
pub fn start_proxy(
    connection: &mut TcpConnection,
    fd: RawFd,
    relay: &mut Relay,
) -> Result<Option<Descriptor>> {
    // Only a `vfork` child still has the rings here, and it may have the socket as `fd` alone.
    if connection.has_rings()
        && let Some(&real) = real_fds(&connection.host, fd).first()
        && let Some(link) = connection.link_mut()
    {
        link.overrides.drop_urgent_bytes(TcpFd(real), &link.stream);
    }
    if !needs_relay(connection) {
        return Ok(None);
    }
    let fds = real_fds(&connection.host, fd);
    let (Some(&real), Some(addresses)) = (fds.first(), connection.addresses) else {
        return Ok(None);
    };
    let proxy = match (sharing::pending_relay(connection), connection.owner()) {
        (Some(ticket), _) if process::is_vfork_child() => ticket.fetch_proxy()?,
        (Some(_), Owner::ProxyLost(_, errno)) => return Err(errno),
        (Some(_), _) => return Ok(None),
        (None, _) => {
            // Closing our copy of the socket drops this process's lock on it.
            let gap = LockGap::open();
            let added = add_to_relay(connection, real, addresses, relay);
            if !process::is_vfork_child() {
                reacquire_holder_lock(connection);
            }
            drop(gap);
            match added? {
                Some(proxy) => proxy,
                None => return start_proxy(connection, fd, relay),
            }
        }
    };
    if !process::is_vfork_child() {
        return Ok(Some(proxy));
    }
    fds.into_iter().for_each(|fd| replace_fd(fd, &proxy));
    Ok(None)
}

/// Returns the proxy socket. `None` if another holder has read the bytes, or relayed them, since we looked.
fn add_to_relay(
    connection: &mut TcpConnection,
    real: RawFd,
    addresses: (SocketAddr, SocketAddr),
    relay: &mut Relay,
) -> Result<Option<Descriptor>> {
    if namespaces::are_children_elsewhere() {
        return Err(Errno::CHILD);
    }
    let own_linger = connection.with_overrides(|own, socket| {
        own.restore_oob_inline(socket);
        own.own_linger
    });
    let holder_lock = connection.host.holder_lock.as_ref();
    let since = holder_lock.map_or_else(GapCursor::now, |lock| lock.since);
    let open = |relay: &mut Relay| {
        relay.reserve()?;
        RelayedConnection::new(real, addresses, since)
    };
    let (relayed, NewProxy { ticket, pin, proxy }) = open(relay).or_else(|_| {
        // The fds that we lack may be those of the connections that were added to the relay before.
        relay.start();
        past_soft_limit(&mut || open(relay))
    })?;
    rsocket_sys::fault_point!("proxy.made");
    own_linger.inspect(|&linger| _ = tcp::swap_linger(proxy.as_raw_fd(), linger));
    Ok(sharing::give_to_relay(connection, ticket).map(|backlog| {
        connection.host.proxy.pin = Some(pin);
        let own = &connection.counters;
        let counts = tcp_bytes_moved(real).unwrap_or((own.tcp_read, own.tcp_written));
        RealSocketInfo::new(real, counts, backlog.ring_bytes.len()).attach(proxy.as_raw_fd());
        relay.add(relayed, backlog);
        rsocket_sys::fault_point!("proxy.primed");
        proxy
    }))
}

/// Whether a reset of ours has cleared the kernel's counts.
pub fn are_counts_cleared(info: &TcpInfo) -> bool {
    info.state == tcp::CLOSED && info.bytes_sent + info.bytes_received == 0
}

/// The bytes that all its holders have read from a socket, and written to it.
fn tcp_bytes_moved(fd: RawFd) -> Option<(u64, u64)> {
    (0..8).find_map(|_| {
        let (before, queued, info) = (tcp::info(fd).ok()?, tcp::queued(fd), tcp::info(fd).ok()?);
        let unread = queued as u64 + u64::from(tcp::has_received_fin(fd, &info));
        (before.bytes_received == info.bytes_received && !are_counts_cleared(&info))
            .then(|| (info.bytes_received.saturating_sub(unread), info.written()))
    })
}

#[inline(never)]
pub(super) fn take_any_proxy(connection: &mut TcpConnection) {
    if let Some(ticket) = sharing::pending_relay(connection) {
        take_proxy(connection, ticket, None);
    }
}

/// Points the fds at the proxy socket of the relay with this ticket. The relay's starter has `proxy` already.
#[cold]
fn take_proxy(connection: &mut TcpConnection, ticket: RelayTicket, proxy: Option<Descriptor>) {
    if !process::check_is_owner() {
        return;
    }
    let pin = connection.host.proxy.pin.take();
    let proxy = match proxy.map_or_else(|| ticket.fetch_proxy(), Ok) {
        Ok(proxy) => proxy,
        Err(errno) => {
            sharing::lose_proxy(connection, ticket, errno);
            if pin.is_some() {
                // From now on it is a holder's lock that has the relay keep the proxy socket.
                (connection.host.holder_lock).get_or_insert_with(SocketHolders::new);
                reacquire_holder_lock(connection);
            }
            return;
        }
    };
    rsocket_sys::fault_point!("proxy.fetched");
    // An entry that was restored in an ancestor's set would be reported beside the proxy socket's.
    (registrations(connection).iter_mut()).for_each(Registration::withdraw);
    sharing::take_proxy(connection, ticket, |os| {
        os.proxy.real_info = RealSocketInfo::attached_to(proxy.as_raw_fd()).map(Box::new);
        replace_file(os, real_fds(os, -1), proxy, |_| ());
    });
    rsocket_sys::fault_point!("proxy.in_place");
    let message = format_args!("a relay delivers its unread bytes, through a proxy socket");
    connection.log(Level::Info, message);
}

/// Makes `fds` name `file`, and moves their epoll registrations to it. `meanwhile` runs while they have none.
pub fn replace_file(os: &mut Os, fds: Vec<RawFd>, file: Descriptor, meanwhile: fn(&[RawFd])) {
    let _gap = LockGap::open();
    os.proxy.former_inode = fds.first().and_then(|&fd| sys::inode(fd));
    (os.file.registrations.iter_mut()).for_each(Registration::withdraw);
    fds.into_iter().for_each(|fd| replace_fd(fd, &file));
    drop(file);
    // A failure bars the socket, which its next check of the holders finds.
    let _ = holding::try_reacquire(os);
    meanwhile(&os.file.fds);
    os.file.registrations.update_each(Registration::reinstate);
    if !os.file.registrations.is_empty() {
        holding::note_shared_registration(os);
    }
}

/// Points `copy` at the socket's present file. The kernel may have made it just before the other fds changed files.
pub fn align_copy(connection: &mut TcpConnection, copy: RawFd) {
    let former_inode = connection.host.proxy.former_inode;
    if former_inode.is_some() && sys::inode(copy) == former_inode {
        let _gap = LockGap::open();
        sys::replace(copy, sys::borrow(connection.host.file.fd()));
        reacquire_holder_lock(connection);
    }
}

/// Resets a connection whose proxy socket is lost, before a reader beyond the hooks gets it, perhaps as `fd`.
/// If the relay takes the reset's error, that reader gets `ENOTCONN`, where a shutdown would give an end of file.
pub fn reset_if_proxy_lost(connection: &TcpConnection, fd: RawFd) {
    if let Owner::ProxyLost(_, errno) = connection.owner()
        && let Some(&real) = real_fds(&connection.host, fd).first()
    {
        connection.log_lost_proxy(errno);
        let _ = rustix::net::connect_unspec(sys::borrow(real));
    }
}

/// The traffic of all the connection's rings, if there has been any and it can be reported.
pub fn ring_totals(connection: &TcpConnection) -> Option<RingTotals> {
    let mut totals = connection.history.totals;
    connection.link().inspect(|link| totals.add(link));
    (!totals.is_empty() && !sandbox::has_kill_filter()).then_some(totals)
}

/// Lets the program that is about to get the socket as `fd` count ring bytes in its `TCP_INFO`.
pub fn attach_ring_totals(connection: &TcpConnection, fd: RawFd) {
    ring_totals(connection).inspect(|totals| totals.attach(fd));
}

/// Call this before the program changes a registration in `set`, or closes its socket. Each holder
/// reports bytes that are left over from a fork by its own record of the registration, which would
/// then be stale or gone. So a relay takes those bytes.
pub fn before_registration_change(connection: &mut TcpConnection, set: &KernelSet) {
    if !connection.is_draining() || !set.sharing.has_crossed_fork() {
        return;
    }
    if connection.unread() == 0 {
        // The holder that read them has restored the program's entry, so the change must reach the kernel.
        connection.finish_draining();
    } else if set.sharing.has_forked_holder() {
        set.sharing.note_use();
        // An entry for the real socket that stayed in another set would be reported beside the proxy socket's.
        let adopted = registrations(connection).adopted();
        adopted.for_each(|entry| entry.set.sharing.note_use());
        leave_hooks(connection, SHARED_SET);
    }
}

/// Call this before the program closes `fd`. While another process has the socket, our sets go on reporting it.
pub fn before_close(connection: &mut TcpConnection, fd: RawFd) {
    let registrations = &connection.host.file.registrations;
    if connection.is_draining() && !registrations.is_empty() && holders::has_other_holder(fd) {
        let adopted = registrations.adopted().filter(|entry| !entry.is_deleted());
        let sets: Vec<_> = adopted.map(|entry| entry.set.clone()).collect();
        (sets.iter()).for_each(|set| before_registration_change(connection, set));
    }
}
