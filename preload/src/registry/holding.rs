//! Keeps the `fcntl` record lock by which other processes see that this one is a *holder* of a shared
//! socket. A connection may leave TCP only while it has no other holder.
//!
//! A child inherits no record lock, and closing any copy of an fd drops the process's own, so both
//! must be followed by [`reacquire_holder_lock`].

use super::os::{Os, TcpConnection};
use crate::connection::sharing;
use crate::runtime::process;
use crate::share::holders::{self, SocketHolders};
use crate::stats::reason::Reason;

/// Call this before another process can get the socket.
pub fn share(connection: &mut TcpConnection) {
    if !sharing::share(connection) && connection.host.holder_lock.is_none() {
        return;
    }
    let (fd, os) = (connection.host.file.fd(), &mut connection.host);
    let lock = os.holder_lock.get_or_insert_with(SocketHolders::new);
    let mut locked = holders::prepare();
    // A `vfork` child's lock would be its own, and not its parent's.
    if locked.is_ok() && !lock.has_lock() && !process::is_vfork_child() {
        locked = lock.take_lock(fd);
    }
    locked.unwrap_or_else(|reason| connection.keep_on_tcp(reason));
}

pub fn reacquire_holder_lock(connection: &mut TcpConnection) {
    try_reacquire(&mut connection.host).unwrap_or_else(|reason| connection.keep_on_tcp(reason));
}

/// A failure also bars every holder from upgrading.
pub(super) fn try_reacquire(os: &mut Os) -> Result<(), Reason> {
    let (fd, lock) = (os.file.fd(), os.holder_lock.as_mut());
    lock.map_or(Ok(()), |lock| lock.take_lock(fd))
}

/// Warns the other holders that we have changed the socket's entry in a set that they may have too.
pub fn note_shared_registration(os: &Os) {
    if os.holder_lock.is_some() {
        holders::note_registration(os.file.fd());
    }
}

/// Returns whether the child must take a holder's lock.
pub fn prepare_to_fork(connection: &mut TcpConnection) -> bool {
    sharing::prepare_to_fork(connection);
    if connection.is_draining() {
        let file = &mut connection.host.file;
        for &fd in &file.fds {
            // With no doorbell to add again, this cannot fail.
            let _ = file.registrations.purge_deleted(fd, None);
        }
    }
    share(connection);
    connection.host.holder_lock.is_some()
}
