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
pub enum Start {
    /// The caller is about to become it.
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

/// Puts on TCP, for good, the sockets that a new program will inherit under these fds.
pub fn prepare_for_exec(mut sockets: Vec<(RawFd, ObjectRef<Socket>)>, start: Start) {
    // A socket that was locked again before its relay had started would wait for that in vain.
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
            give_to_program(
                &mut nic_service::lock_off_nic(socket, &Reason::Inherited),
                fd,
                start,
                relay,
            );
        }
    });
    rsocket_sys::fault_point!("proxy.relay_started");
    for (fd, socket) in sockets {
        let connection = socket.lock_and_take_proxy();
        proxy::reset_if_proxy_lost(&connection, fd);
        proxy::attach_ring_totals(&connection, fd);
        connection
            .host
            .holder_lock
            .iter()
            .for_each(|lock| lock.prepare_for_exec(fd));
    }
}

fn give_to_program(connection: &mut TcpConnection, fd: RawFd, start: Start, relay: &mut Relay) {
    connection.fall_back(Reason::Inherited);
    let has_other_holder =
        process::is_vfork_child() || start == Start::Exec && connection.host.holder_lock.is_some();
    holding::share(connection);
    match proxy::start_proxy(connection, fd, relay) {
        Ok(_) => {}
        // The new program gets an unconnected socket, and the bytes are left to the other holders.
        Err(errno) if has_other_holder => {
            let message =
                format_args!("withheld from a new program, which cannot have a stand-in: {errno}");
            connection.log(Level::Error, message);
            let (socket, fds) = (
                sys::inode(fd),
                connection.host.file.fds.iter().copied().chain([fd]),
            );
            withhold(fds.filter(|&fd| sys::inode(fd) == socket).collect());
        }
        Err(errno) => connection.abort(&format!("a new program cannot have a stand-in: {errno}")),
    }
}

/// Falls back everywhere, before a seccomp filter, a limit or a namespace that may rule a relay out, and
/// starts one for the unread bytes. The hooks go on seeing the sockets, so if none can start we do without.
pub fn relay_unread_bytes(reason: Reason) {
    nic_service::finish_closes(None);
    let can_relay =
        LazyCell::new(|| !namespaces::are_children_elsewhere() && Relay::probe_can_start());
    let sockets = with_relay(|relay| {
        let sockets = table::all_sockets();
        for socket in sockets.iter().filter_map(|socket| socket.tcp()) {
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

/// Takes back every real socket whose relay has nothing to deliver, and which no other holder or
/// reader needs. Returns whether there was any.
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

/// Leaves every socket to callers that no hook sees. `reason` must be the process's blind spot already.
pub fn expose_all(reason: &Reason) {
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
        for socket in sockets.iter().filter_map(|socket| socket.tcp()) {
            proxy::start_leaving_hooks(&mut socket.lock_and_take_proxy(), reason.clone(), relay);
        }
        sockets
    });
    for socket in sockets.iter().filter_map(|socket| socket.tcp()) {
        proxy::reset_if_proxy_lost(&socket.lock_and_take_proxy(), -1);
    }
    for listener in table::all_listeners() {
        listener.lock().leave_hooks(reason);
    }
}

/// Falls back wherever there are rings or a search for them, and leaves the other connections' reasons alone.
pub fn close_doorbells(reason: &Reason) {
    table::each_connection(|connection| {
        if connection.is_searching() || connection.has_rings() {
            connection.fall_back(reason.clone());
        }
    });
}
