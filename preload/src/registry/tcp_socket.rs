//! A TCP connection behind its lock, and the changes to its fds.
//!
//! Waiting for the peer's program happens outside the lock. Under it are only brief work, a NIC's
//! round trip that cannot be put off, and a request to a [relay](super::proxy).

use std::os::fd::RawFd;

use super::holding::reacquire_holder_lock;
use super::locked::Locked;
use super::os::{Os, TcpConnection, registrations};
use super::proxy;
use crate::connection::{Connection, Life, Owner, closing, sharing};
use crate::fd::tags;
use crate::runtime::lock::Lock;
use crate::runtime::sandbox;
use crate::stats::reason::Reason;

pub struct TcpSocket {
    connection: Lock<TcpConnection>,
    /// Held by a write that drops the connection's lock midway, to keep other threads' bytes out of it.
    pub writer: Lock<()>,
}

impl TcpSocket {
    pub fn new(fd: RawFd, reason: Reason) -> Self {
        Self {
            connection: Lock::new(Connection::new(Os::new(fd), reason)),
            writer: Lock::new(()),
        }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_, TcpConnection> {
        Locked::new(&self.connection)
    }

    /// Locks, and points the fds at the proxy socket of any relay that a holder has started. Whatever
    /// goes on to use the kernel's socket needs that.
    #[inline(always)]
    pub fn lock_and_take_proxy(&self) -> Locked<'_, TcpConnection> {
        let mut connection = self.lock();
        if !matches!(connection.owner(), Owner::Sole) {
            proxy::take_any_proxy(&mut connection);
        }
        connection
    }

    pub fn is_locked(&self) -> bool {
        self.connection.is_held()
    }

    #[inline(always)]
    pub fn try_receive_fast(&self, into: &mut [u8]) -> usize {
        self.connection.lock().try_receive_fast(into)
    }

    #[inline(always)]
    pub fn try_send_fast(&self, bytes: &[u8]) -> bool {
        let mut connection = self.connection.lock();
        !self.writer.is_held() && connection.try_send_fast(bytes)
    }

    /// Call this in a forked child. Another of the parent's threads may have been in the middle of a write.
    pub fn leave_parent(&self) {
        self.writer.reset();
        let mut connection = self.lock_and_take_proxy();
        sharing::leave_parent(&mut connection);
        reacquire_holder_lock(&mut connection);
    }
}

/// Records that the program has made `copy` another fd for the socket.
pub(super) fn add_fd(connection: &mut TcpConnection, copy: RawFd) {
    proxy::align_copy(connection, copy);
    connection.host.file.fds.push(copy);
    if connection.reads_ring() {
        tags::set(copy, tags::RING);
    }
    if connection.host.proxy.real_inode.is_some() {
        tags::set(copy, tags::UPGRADED);
    }
    if let Some(reason) = Reason::for_streams_on(copy) {
        proxy::leave_hooks(connection, reason);
    }
}

/// Forgets `fd`, which is about to be closed. If it is not `is_valid`, it was closed unseen.
pub(super) fn remove_fd(connection: &mut TcpConnection, fd: RawFd, is_valid: bool) {
    if is_valid {
        proxy::before_close(connection, fd);
    } else {
        connection.host.file.abandon(fd);
    }
    if connection.host.file.has_other_fd(fd) {
        let doorbell = connection.doorbell();
        let purged = registrations(connection).purge_deleted(fd, doorbell);
        if purged.is_err() {
            connection.fall_back(Reason::NO_REGISTRATIONS);
        }
        if connection.host.file.would_registration_outlive(fd) {
            let reason = Reason::Feature("an epoll registration that outlives its descriptor");
            proxy::leave_hooks(connection, reason);
        }
    } else {
        closing::close(connection, is_valid);
        // While the relay has a copy of the proxy socket, epoll sets go on reporting it.
        let os = &connection.host;
        if let (Life::Closed, Some(ticket)) = (connection.life(), connection.owner().proxy())
            && (os.holder_lock.is_some() || !os.file.registrations.is_empty())
            && !sandbox::has_kill_filter()
        {
            ticket.release_proxy();
        }
        // A keep-alive fd is not the program's, and must not count as a copy that outlives this one.
        connection.host.file.registrations.close(fd);
    }
    connection.host.file.remove(fd);
}
