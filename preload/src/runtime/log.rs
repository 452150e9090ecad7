//! Messages for `RSOCKET_LOG`. Each is one line and one `write`, and no descriptor stays open.

use std::ffi::c_long;
use std::fmt::Arguments;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use rsocket::settings::Level;
use rsocket_verbs::Descriptor;
use rustix::fs::{Mode, OFlags};

use super::config;
use crate::descriptors;
use crate::sys::{self, quiet};

static IS_SILENCED: AtomicBool = AtomicBool::new(false);

/// Runs a call after which a message could kill the program, unless it is negative and so has failed.
pub fn silence_by(call: impl FnOnce() -> c_long) -> c_long {
    IS_SILENCED.store(true, Relaxed);
    let result = call();
    IS_SILENCED.store(result >= 0, Relaxed);
    result
}

pub fn log(level: Level, message: Arguments<'_>) {
    let settings = config::settings();
    if level > settings.log_level || IS_SILENCED.load(Relaxed) {
        return;
    }
    let line = format!(
        "rsocket[{}]: {message}\n",
        rustix::process::getpid().as_raw_pid()
    );
    let Some(path) = &settings.log_file else {
        return to_standard_error(&line);
    };
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY;
    let written = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))
        .and_then(|file| quiet::write(Descriptor::transient(file), line.as_bytes()));
    if let Err(errno) = written {
        to_standard_error(&format!(
            "rsocket: cannot write to {}: {errno}\n{line}",
            path.display()
        ));
    }
}

pub fn to_standard_error(text: &str) {
    // A peer must never get a byte of ours.
    if !descriptors::is_socket(libc::STDERR_FILENO) {
        // There is nowhere left to report a failure.
        let _ = quiet::write(sys::borrow(libc::STDERR_FILENO), text.as_bytes());
    }
}
