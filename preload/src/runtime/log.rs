//! Messages for `RSOCKET_LOG`. Each is one line and one `write`, and no descriptor stays open.

use std::fmt::Arguments;

pub use rsocket::settings::Level;
use rsocket_verbs::Descriptor;
use rustix::fs::{Mode, OFlags};

use super::config;
use crate::{descriptors, sys};

pub fn log(level: Level, message: Arguments<'_>) {
    let settings = config::settings();
    if level > settings.log_level {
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
        .and_then(|file| rustix::io::write(Descriptor::transient(file), line.as_bytes()));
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
        let _ = rustix::io::write(sys::borrow(libc::STDERR_FILENO), text.as_bytes());
    }
}
