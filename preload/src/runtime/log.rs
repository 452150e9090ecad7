//! Messages for `RSOCKET_LOG`.

use std::ffi::c_long;
use std::fmt::Arguments;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::log::Log;
pub use rsocket_core::config::settings::Level;

use super::config;
use crate::fd::tags;

const LOG: Log = Log(|fd| tags::get(fd) & tags::SOCKET != 0);
static IS_SILENCED: AtomicBool = AtomicBool::new(false);

/// Runs a call after which a message could kill the program, unless it is negative and so has failed.
pub fn silence_by(call: impl FnOnce() -> c_long) -> c_long {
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

pub fn complain(message: Arguments<'_>) {
    LOG.complain(message);
}
