//! What a connection does after the program has set a socket option that its shared rings must obey,
//! or that only TCP can.

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::link::Overrides;
use super::machines::{Obstacle, Policy};
use super::state::Connection;
use crate::stats::reason::Reason;
use crate::sys::option_table::OptionId;
use crate::sys::tcp::RESET_ON_CLOSE;

/// An option that needs TCP has been turned off. `find_other` names any other that is on. The search
/// keeps its back-off, so that a program which flips an option cannot make the connection churn.
pub fn after_option_off<H: Host>(
    connection: &mut Connection<H>,
    find_other: impl FnOnce() -> Option<OptionId>,
) {
    if connection.policy == Policy::BackingOff(Obstacle::Option) {
        connection.inherited_reason.forget_reversible();
        connection.keep_on_tcp(find_other().map_or(Reason::NotBusy, Reason::Option));
    }
}

/// `SO_RCVLOWAT` is now `bytes`. Returns whether the kernel must have every unread byte, since only
/// the kernel can hold a reader to that minimum.
pub fn after_low_water_mark<H: Host>(connection: &mut Connection<H>, bytes: i32) -> bool {
    if bytes > 1 {
        // The minimum holds nobody back once reading is shut down.
        return !connection.ending.is_read_shut;
    } else if connection.policy == Policy::BackingOff(Obstacle::LowWaterMark) {
        connection.resume_search();
    } else {
        // Linux wakes the waiters of a socket that has reached its new minimum.
        connection.raise_edge_if_unread();
    }
    false
}

/// Keeps the program's new `SO_LINGER` aside, if ours is in force.
pub fn after_linger<H: Host>(connection: &mut Connection<H>) {
    connection.with_overrides(|own, socket| {
        own.own_linger = own.own_linger.map(|_| socket.swap_linger(RESET_ON_CLOSE));
    });
}

/// Turns `SO_OOBINLINE` on again, if the program has turned it off while ring bytes need it.
pub fn after_oob_inline<H: Host>(connection: &mut Connection<H>) {
    if connection.has_rings() && connection.reads_ring() || connection.unread() > 0 {
        connection.with_overrides(Overrides::force_oob_inline);
    }
}
