//! The [service thread](service)'s task for a socket on an RDMA NIC, and the calls that must wait for such tasks.
//!
//! The task takes the NIC's events, probes an idle link, and finishes a `close`, a `shutdown` or a
//! fallback that needs a round trip. It outlives the program's last fd for the socket.

use std::collections::BTreeMap;

use rsocket_core::engine::wait::retry::retry_until;

use super::locked::Locked;
use super::native::NativeState;
use super::open_file::OpenFile;
use super::os::TcpConnection;
use super::socket::{LockedSocket, Socket};
use super::table;
use super::tcp_socket::TcpSocket;
use crate::connection::{closing, idle};
use crate::fd::ObjectRef;
use crate::runtime::lock::Lock;
use crate::runtime::service::{self, Task, TaskContext, TaskId};
use crate::runtime::{config, process};
use crate::stats::reason::Reason;

/// The sockets that have a task. Those that the program has closed can be found only here. The lock
/// comes after the sockets', and a fork holds it.
pub static SERVED: Lock<BTreeMap<TaskId, ObjectRef<Socket>>> = Lock::new(BTreeMap::new());

struct SocketTask(TaskId, ObjectRef<Socket>);

impl Task for SocketTask {
    fn step(&mut self, context: &mut TaskContext<'_>) -> bool {
        let mut socket = self.1.lock_and_take_proxy();
        let goes_on = match &mut socket {
            LockedSocket::Tcp(connection) => step_connection(connection, context),
            LockedSocket::Native(native) => native.service_step(context),
        };
        if !goes_on {
            SERVED.lock().remove(&self.0);
        }
        goes_on
    }
}

/// Has the service thread step the socket now, and for as long as it needs that.
pub fn start_task(id: TaskId, file: &OpenFile) -> rustix::io::Result<()> {
    // An fd that is being closed has left the table already.
    if let Some(socket) = file.fds.iter().find_map(|&fd| table::socket_in_table(fd)) {
        service::submit(id, Box::new(SocketTask(id, socket.clone())))?;
        SERVED.lock().insert(id, socket);
    }
    Ok(())
}

/// Returns whether the connection is still on its NIC, and so needs more steps.
fn step_connection(connection: &mut TcpConnection, context: &mut TaskContext<'_>) -> bool {
    if let Some(link) = connection.link_mut().filter(|link| link.stream.is_on_nic()) {
        link.stream.process_events();
        link.stream.ping_if_idle();
        if link.must_fall_back {
            connection.leave_rings();
        }
        connection.poll_ring();
        connection.send_fin_if_acked();
        idle::shed_if_idle(connection).inspect(|&time| context.wake_at(time));
    }
    closing::close_now_if_unused(connection);
    let next_step = connection.next_service_step();
    next_step.inspect(|&time| context.wake_at(time));
    let link = connection.link().filter(|link| link.stream.is_on_nic());
    link.map(|link| context.watch(link.stream.id())).is_some()
}

fn served_sockets() -> Vec<ObjectRef<Socket>> {
    let may_have_any = config::may_use_service() && process::check_is_owner();
    let sockets = may_have_any.then(|| SERVED.lock().values().cloned().collect());
    sockets.unwrap_or_default()
}

/// Locks each native socket in turn, even one that is open only for a thread that waits on it.
pub fn each_native(mut work: impl FnMut(&mut NativeState)) {
    let sockets = table::distinct(table::all_sockets().into_iter().chain(served_sockets()));
    for socket in sockets.iter().filter_map(|socket| socket.native()) {
        work(&mut socket.lock());
    }
}

/// Waits for the NIC of a socket that the program has closed.
fn finish_closing(socket: &mut LockedSocket<'_>) {
    match socket {
        LockedSocket::Tcp(connection) if connection.life().is_closed() => {
            connection.drop_rings(false);
            closing::close_now_if_unused(connection);
        }
        LockedSocket::Tcp(_) => {}
        LockedSocket::Native(native) => native.finish_closing(),
    }
}

/// Takes every connection off its NIC, and waits for them all together.
pub fn leave_nics(reason: Reason) {
    let sockets = [table::all_sockets(), served_sockets()].concat();
    // Every `End` message is posted first, so that the sockets wait for one round trip and not one each.
    for socket in table::tcp_only(&sockets) {
        socket.lock().start_leaving();
    }
    for socket in &sockets {
        let mut socket = socket.lock_and_take_proxy();
        finish_closing(&mut socket);
        if let Some(connection) = socket.connection()
            && (connection.is_on_nic() || connection.is_searching_through_nic())
        {
            connection.fall_back(reason.clone());
        }
    }
}

/// Waits for every connection that has begun to leave its NIC, and so for their fds to close.
pub fn finish_leaving() {
    for socket in served_sockets() {
        let mut socket = socket.lock_and_take_proxy();
        if let Some(connection) = socket.connection()
            && connection.is_leaving()
        {
            connection.drop_rings(false);
        }
        finish_closing(&mut socket);
    }
}

/// Waits for the closes that the service thread has yet to finish: all, or those of connections
/// with `port` at either end.
pub fn finish_closes(port: Option<u16>) {
    for socket in served_sockets() {
        let mut socket = socket.lock_and_take_proxy();
        let addresses = match &socket {
            LockedSocket::Tcp(connection) => connection.addresses,
            LockedSocket::Native(native) => native.addresses(),
        };
        let ports = addresses.map(|(local, peer)| [local.port(), peer.port()]);
        if port.is_none_or(|port| ports.is_some_and(|ports| ports.contains(&port))) {
            finish_closing(&mut socket);
        }
    }
}

/// Locks a connection that is about to fall back for `reason`. The kernel takes no command for a NIC
/// from a `vfork` child, so for one of those the parent's service thread does the work first.
pub fn lock_off_nic<'a>(socket: &'a TcpSocket, reason: &Reason) -> Locked<'a, TcpConnection> {
    if socket.lock().is_on_nic() && !process::check_is_owner() {
        socket.lock().fall_back(reason.clone());
        retry_until(|| !socket.lock().is_on_nic());
    }
    socket.lock_and_take_proxy()
}
