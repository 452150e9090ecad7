//! Closes the process's rings and statistics records at exit.

use super::inherited;
use crate::connection::closing;
use crate::fd::tags;
use crate::registry::nic_service;
use crate::registry::table::{self, each_connection};
use crate::runtime::signals::SignalGuard;
use crate::runtime::{config, process, stack};

/// As [`before_exit`], for `_exit`, which runs no destructor.
pub fn before_immediate_exit() {
    before_exit();
    crate::share::relay::reaper::before_exit();
}

/// Leaves the rings as `close` would, so that peers need not detect that this process has gone.
pub fn before_exit() {
    // The handler of a fault in one of our own hooks may be calling, with a lock held.
    if tags::has_had_private() && !SignalGuard::is_held() && process::check_is_owner() {
        stack::run(|| {
            if config::may_use_service() {
                // Starting all the closes first lets the connections on a NIC share one round trip.
                each_connection(|connection| _ = connection.start_leaving());
            }
            each_connection(closing::prepare_to_exit);
            nic_service::each_native(|native| native.prepare_to_exit());
            table::each_listener(|listener| listener.end_stats());
            nic_service::finish_closes(None);
            inherited::before_exit();
        });
    }
}
