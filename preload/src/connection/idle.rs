//! When a connection counts as idle. An idle one is *shed*: it falls back to TCP, to free the memory
//! of its large shared rings.

use super::host::Host;
use super::link::is_backlogged;
use super::state::Connection;
use crate::budget::sweep_timer::IDLE_TIME;
use crate::runtime::clock::{MILLISECOND, Nanos};
use crate::runtime::log::Level;
use crate::stats::reason::Reason;

/// Connections that become idle this close together are shed at one time.
pub const BATCH: Nanos = 100 * MILLISECOND;
/// A ring with more unread bytes is in use. Falling back would only move them to the reader's heap.
pub const MAX_UNREAD: usize = 16 << 10;

/// Polls a connection that has a large ring, and says when it will count as idle. One with a backlog
/// does not until after `horizon`.
pub fn poll_idle_time<H: Host>(connection: &mut Connection<H>, horizon: Nanos) -> Option<Nanos> {
    if connection.is_leaving() || !connection.link()?.has_large_ring() {
        return None;
    }
    connection.poll_ring();
    let link = connection.link_mut()?;
    let (stream, last_write) = (&mut link.stream, link.sender.last_write);
    let idle_at = link.activity.update(stream, last_write, H::tick()) + IDLE_TIME;
    let is_too_many = |unread| unread > MAX_UNREAD as u64;
    let has_backlog = idle_at <= horizon
        && (stream.inbound().unread() > MAX_UNREAD
            || (stream.fetch_unread_by_peer()).map_or(is_backlogged(stream), is_too_many));
    let recheck_at = horizon.saturating_add(IDLE_TIME / 2);
    Some(if has_backlog { recheck_at } else { idle_at })
}

pub fn shed<H: Host>(connection: &mut Connection<H>) {
    connection.log(Level::Info, format_args!("on TCP, because it is idle"));
    connection.shed_rings(Reason::NotBusy);
}

/// For the service thread. Returns when to ask again.
pub fn shed_if_idle<H: Host>(connection: &mut Connection<H>) -> Option<Nanos> {
    let now = H::tick();
    let idle_at = poll_idle_time(connection, now)?;
    if idle_at <= now {
        shed(connection);
    }
    Some(idle_at.max(now + BATCH))
}
