//! What a process does to its sockets at exit.

use super::inherited;
use crate::connection::closing;
use crate::fd::tags;
use crate::registry::nic_service;
use crate::registry::table::{self, each_connection, each_native};
use crate::runtime::signals::SignalGuard;
use crate::runtime::{config, process, stack};

/// Leaves the rings as `close` would, so that peers need not find out that we have gone.
pub fn before_exit() {
    // The handler of a fault in one of our own hooks may be calling, with a lock held.
    if tags::has_had_private() && !SignalGuard::is_held() && process::check_is_owner() {
        stack::run(|| {
            if config::may_use_service() {
                // The connections on a NIC then wait for one round trip, and not for one each.
                each_connection(|connection| _ = connection.start_leaving());
            }
            each_connection(closing::prepare_to_exit);
            each_native(|native| native.prepare_to_exit());
            table::all_listeners()
                .iter()
                .for_each(|listener| listener.lock().end_stats());
            nic_service::finish_closes(None);
            inherited::before_exit();
        });
    }
}
