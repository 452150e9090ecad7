//! The changes of a connection's [`Owner`]: at a fork, and as a relay takes its unread ring bytes.
//!
//! The [parent module](super) defines the terms. The way back to a sole owner is part of the upgrade.

use rustix::io::Errno;

use super::host::Host;
use super::leftover::{Backlog, Unread};
use super::machines::Owner;
use super::state::{Calls, Connection, Path};
use crate::stats::reason::Reason;

/// Another process is about to get the socket. Returns whether its holders must be counted.
pub fn share<H: Host>(connection: &mut Connection<H>) -> bool {
    if connection.stats.note_shared() {
        connection.publish_stats();
    }
    // Every holder inherits a policy of never upgrading, so none will ask about the others.
    let needs_count = !connection.can_never_upgrade() || connection.unread() > 0;
    if needs_count && matches!(connection.owner, Owner::Sole) {
        connection.owner = Owner::Shared;
    }
    needs_count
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
    // The child shows the connection in `rsocket ss` only once it has used it.
    connection.stats = Default::default();
    connection.stats.note_shared();
}

/// Gives the unread ring bytes to the relay with this ticket. `None` if another holder has read
/// them, or given them to a relay of its own, since we looked.
pub fn give_to_relay<H: Host>(connection: &mut Connection<H>, to: H::Ticket) -> Option<Backlog> {
    let backlog = match &mut connection.path {
        Path::Tcp(_) => None,
        // A `vfork` child has only stopped the rings.
        Path::Rings(link) | Path::Leaving(link, _) => {
            Some(Unread::copied_from(&link.stream).take_backlog())
        }
        Path::Draining(leftover) => leftover.give_to_relay(to),
    };
    backlog.inspect(|_| connection.owner = Owner::ProxyPending(to))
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

/// Records that the proxy socket cannot be fetched. That matters only if this holder goes on to use the socket.
pub fn lose_proxy<H: Host>(connection: &mut Connection<H>, ticket: H::Ticket, cause: Errno) {
    connection.owner = Owner::ProxyLost(ticket, cause);
}
