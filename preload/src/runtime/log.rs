//! The preloaded library's messages, at the level and to the place that `RSOCKET_LOG` sets.

use std::ffi::c_long;
use std::fmt::Arguments;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::log::Log;
pub use rsocket_core::config::settings::Level;

use super::{config, upcalls};

const LOG: Log = Log(|fd| upcalls::get().is_some_and(|upcalls| (upcalls.is_socket)(fd)));
static IS_SILENCED: AtomicBool = AtomicBool::new(false);

/// Runs a call that installs a seccomp filter, under which a message could kill the program. The log stays
/// silent from then on, unless the call fails with a negative result.
pub fn silence_after(call: impl FnOnce() -> c_long) -> c_long {
    IS_SILENCED.store(true, Relaxed);
    let result = call();
    IS_SILENCED.store(result >= 0, Relaxed);
    result
}

pub fn log(level: Level, message: Arguments<'_>) {
    if !IS_SILENCED.load(Relaxed) {
        LOG.write(config::settings(), level, message);
    }
}

/// Writes to standard error even if the log is off.
pub fn complain(message: Arguments<'_>) {
    LOG.write_always(message);
}
