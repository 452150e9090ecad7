//! The changes of a connection's [`Owner`]: at a fork, and as a relay takes its unread ring bytes.
//!
//! The way back to a sole owner is part of the upgrade.

use rustix::io::Errno;

use super::backlog::Backlog;
use super::host::Host;
use super::leftover::Unread;
use super::machines::Owner;
use super::state::{Calls, Connection, Path};
use crate::stats::reason::Reason;

/// Another process is about to get the socket. Returns whether its holders must be counted.
pub fn share<H: Host>(connection: &mut Connection<H>) -> bool {
    if connection.stats.note_shared() {
        connection.publish_stats();
    }
    // Every holder inherits a policy of never upgrading, so none will ask about the others.
    let is_settled = connection.can_never_upgrade() && connection.unread() == 0;
    if !is_settled {
        connection.owner.share();
    }
    !is_settled
}

/// Falls back, and lets parent and child read any unread bytes through one shared position.
pub fn prepare_to_fork<H: Host>(connection: &mut Connection<H>) {
    connection.fall_back(Reason::Forked);
    if let Path::Draining(leftover) = &mut connection.path
        && leftover.share().is_err()
    {
        connection.abort("the process has no memory left to share them with its child");
    }
}

/// In a forked child, lets go of what only the parent and its threads can use.
pub fn leave_parent<H: Host>(connection: &mut Connection<H>) {
    connection.calls = Calls::default();
    connection.stopped_links.clear();
    connection.stats.leave_parent();
}

/// Gives the unread ring bytes to the relay with this ticket. `None` if another holder has read
/// them, or given them to a relay of its own, since we looked.
pub fn give_to_relay<H: Host>(
    connection: &mut Connection<H>,
    ticket: H::Ticket,
) -> Option<Backlog> {
    let backlog = match &mut connection.path {
        Path::Tcp(_) => None,
        // A `vfork` child has only stopped the rings.
        Path::Rings(link) | Path::Leaving(link, _) => {
            Some(Unread::copied_from(&link.stream).take_backlog())
        }
        Path::Draining(leftover) => leftover.give_to_relay(ticket),
    };
    backlog.inspect(|_| connection.owner = Owner::ProxyPending(ticket))
}

/// The ticket of a relay, started by any holder, whose proxy socket this process has yet to fetch.
#[inline]
pub fn pending_relay<H: Host>(connection: &mut Connection<H>) -> Option<H::Ticket> {
    match (connection.owner, &mut connection.path) {
        (Owner::ProxyPending(ticket) | Owner::ProxyLost(ticket, _), _) => Some(ticket),
        (Owner::Shared, Path::Draining(leftover)) => leftover.relay(),
        _ => None,
    }
}

/// `install` points the program's fds at the proxy socket, which has the ring bytes from now on.
pub fn take_proxy<H: Host>(
    connection: &mut Connection<H>,
    ticket: H::Ticket,
    install: impl FnOnce(&mut H),
) {
    connection.forget_rings();
    install(&mut connection.host);
    connection.owner = Owner::Proxied(ticket);
    connection.stats.note_new_file(connection.host.fd());
    connection.publish_stats();
}

/// The proxy socket cannot be fetched. That matters only if this holder goes on to use the socket.
pub fn lose_proxy<H: Host>(connection: &mut Connection<H>, ticket: H::Ticket, cause: Errno) {
    connection.owner = Owner::ProxyLost(ticket, cause);
}
