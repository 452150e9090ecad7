//! Takes many connections off their rings at once, with one relay for all their unread bytes.
//!
//! A relay is the helper process that delivers such bytes through proxy sockets; see [`proxy`].

use std::cell::LazyCell;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use crate::connection::sharing;
use crate::eligibility::namespaces;
use crate::fd::{ObjectRef, tags};
use crate::registry::table::{self, TABLE};
use crate::registry::{Socket, TcpConnection, holding, nic_service, proxy};
use crate::runtime::log::Level;
use crate::runtime::process;
use crate::share::holders::{SocketHolders, has_others_registration};
use crate::share::relay::Relay;
use crate::share::withhold::withhold;
use crate::stats::reason::Reason;
use crate::sys::{self, tcp};

/// How a new program starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launch {
    /// The caller replaces itself with the new program.
    Exec,
    Child,
}

/// Runs `add` with forks held off, since a child would keep the relay's fds open, and starts the relay.
fn with_relay<T>(add: impl FnOnce(&mut Relay) -> T) -> T {
    let (_no_forks, mut relay) = (TABLE.lock(), Relay::default());
    let result = add(&mut relay);
    relay.start();
    result
}

/// Moves to TCP, for good, the sockets that a new program will inherit under these fds.
pub fn prepare_for_exec(mut sockets: Vec<(RawFd, ObjectRef<Socket>)>, launch: Launch) {
    // Each socket must come once: a second lock on it would wait for a relay that has not started yet.
    sockets.sort_unstable_by_key(|(_, socket)| socket.identity());
    sockets.dedup_by(|(_, one), (_, other)| one == other);
    for socket in sockets.iter().filter_map(|(_, socket)| socket.native()) {
        socket.lock().fall_back(Reason::Inherited);
    }
    let sockets: Vec<_> = sockets
        .iter()
        .filter_map(|(fd, socket)| Some((*fd, socket.tcp()?)))
        .collect();
    if sockets.is_empty() {
        return;
    }
    with_relay(|relay| {
        for &(fd, socket) in &sockets {
            let mut connection = nic_service::lock_off_nic(socket, &Reason::Inherited);
            give_to_program(&mut connection, fd, launch, relay);
        }
    });
    rsocket_sys::fault_point!("exec.relay_started");
    for (fd, socket) in sockets {
        let connection = socket.lock_and_take_proxy();
        proxy::reset_if_proxy_lost(&connection, fd);
        proxy::attach_ring_totals(&connection, fd);
        let lock = connection.host.holder_lock.as_ref();
        lock.inspect(|lock| lock.prepare_for_exec(fd));
    }
}

fn give_to_program(connection: &mut TcpConnection, fd: RawFd, launch: Launch, relay: &mut Relay) {
    connection.fall_back(Reason::Inherited);
    let has_other_holder = process::is_vfork_child()
        || launch == Launch::Exec && connection.host.holder_lock.is_some();
    holding::share(connection);
    match proxy::start_proxy(connection, fd, relay) {
        Ok(_) => {}
        // The new program gets an unconnected socket, and the bytes are left to the other holders.
        Err(errno) if has_other_holder => {
            let message = format_args!(
                "withheld from a new program, which cannot have a proxy socket: {errno}"
            );
            connection.log(Level::Error, message);
            let socket = sys::inode(fd);
            let fds = connection.host.file.fds.iter().copied().chain([fd]);
            withhold(fds.filter(|&fd| sys::inode(fd) == socket).collect());
        }
        Err(errno) => connection.abort(&format!(
            "a new program cannot have a proxy socket: {errno}"
        )),
    }
}

/// Makes every connection fall back, and starts a relay for the unread bytes. Call this before a seccomp filter, a
/// limit or a namespace may make a relay impossible. If none can start, the hooks still deliver the bytes.
pub fn relay_unread_bytes(reason: Reason) {
    nic_service::finish_closes(None);
    let can_relay =
        LazyCell::new(|| !namespaces::are_children_elsewhere() && Relay::probe_can_start());
    let sockets = with_relay(|relay| {
        let sockets = table::all_sockets();
        for socket in table::tcp_only(&sockets) {
            let mut connection = nic_service::lock_off_nic(socket, &reason);
            connection.fall_back(reason.clone());
            if sharing::pending_relay(&mut connection).is_some()
                || connection.unread() > 0 && *can_relay
            {
                let fd = connection.host.file.fd();
                let _ = proxy::start_proxy(&mut connection, fd, relay);
            }
        }
        sockets
    });
    sockets.iter().for_each(|socket| socket.take_proxy());
}

/// Recalls each real socket whose relay has nothing to deliver, and which no other process or reader needs.
/// Returns whether there was any.
pub fn recall_from_idle_relays() -> bool {
    let mut has_recalled = false;
    table::each_connection(|connection| {
        let fd = connection.host.file.fd();
        let is_alone = |lock: &SocketHolders| {
            lock.check_sole_holder(fd).is_ok() && !has_others_registration(fd)
        };
        if let Some(ticket) = connection.owner().proxy()
            && !connection.can_never_upgrade()
            && tcp::queued(fd) == 0
            && connection.host.holder_lock.iter().all(is_alone)
        {
            has_recalled |= connection.leave_proxy(ticket).is_ok();
        }
    });
    has_recalled
}

/// Makes every socket safe for calls that no hook sees. `reason` must already be recorded as the process's
/// blind spot.
pub fn leave_hooks(reason: &Reason) {
    // Pairs with the fence in `confirm_upgrade`.
    fence(SeqCst);
    // Our caller may hold the loader's lock, which a thread that starts the service thread waits for
    // with a socket's lock held. That socket has no rings yet, and will learn the reason itself.
    let may_lock = |fd, socket: &Socket| {
        (socket.tcp())
            .is_some_and(|socket| tags::get(fd) & tags::UPGRADED != 0 || !socket.is_locked())
    };
    let sockets = with_relay(|relay| {
        let lockable = |fd| table::socket_in_table(fd).filter(|socket| may_lock(fd, socket));
        let sockets = table::distinct(tags::fds_with(tags::SOCKET).filter_map(lockable));
        for socket in table::tcp_only(&sockets) {
            proxy::start_leaving_hooks(&mut socket.lock_and_take_proxy(), reason.clone(), relay);
        }
        sockets
    });
    for socket in table::tcp_only(&sockets) {
        proxy::reset_if_proxy_lost(&socket.lock_and_take_proxy(), -1);
    }
    table::each_listener(|listener| listener.leave_hooks(reason));
}

/// Closes every doorbell, the fd by which a peer wakes a ring's reader, by making each connection that has or
/// seeks rings fall back. The others keep their reasons.
pub fn close_doorbells(reason: &Reason) {
    table::each_connection(|connection| {
        if connection.is_searching() || connection.has_rings() {
            connection.fall_back(reason.clone());
        }
    });
}
