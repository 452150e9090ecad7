//! What a process does at exit.

use crate::descriptors::each_socket;
use crate::fd::tags;
use crate::runtime::config;
use crate::runtime::process::owns_memory;
use crate::runtime::signals::Shield;
use crate::socket::State;

/// Leaves the rings as `close` would, so that peers need not find out that we have gone.
pub fn before_exit() {
    // The handler of a fault in one of our own hooks may be calling, with a lock held.
    if tags::has_had_private() && !Shield::is_raised() && owns_memory() {
        crate::runtime::stack::run(|| {
            if config::may_use_service() {
                each_socket(|state| _ = state.start_leaving());
            }
            each_socket(State::prepare_to_exit);
            crate::socket::finish_closes(None);
            crate::inherited::before_exit();
        });
    }
}
