//! The two variables that the library heeds: `RSOCKET_PROVIDERS` and `RSOCKET_LOG`.

use std::fmt::Arguments;
use std::os::fd::BorrowedFd;

use once_cell::race::OnceBox;
use rsocket::settings::{Level, Settings};
use rsocket::socket::{Options, Result};
use rustix::fs::{Mode, OFlags};

use crate::table;

/// Read once, and never blocks. A forked child keeps it.
static LOG: OnceBox<Settings> = OnceBox::new();

/// What a new socket starts with.
pub fn default_options() -> Result<Options> {
    let mut options = Options::new(Settings::providers_from_env()?);
    // `riomap` brings its own memory.
    options.plan.mappable_bytes = 0;
    Ok(options)
}

fn log_settings() -> &'static Settings {
    LOG.get_or_init(|| {
        Box::new(
            Settings::from_variable("RSOCKET_LOG").unwrap_or_else(|error| {
                to_standard_error(&format!("rsocket: {error}\n"));
                Settings::default()
            }),
        )
    })
}

/// Each message is one line and one `write`, and no descriptor stays open.
#[cold]
pub fn log(level: Level, message: Arguments<'_>) {
    let settings = log_settings();
    if level > settings.log_level {
        return;
    }
    let line = format!("rsocket[{}]: {message}\n", std::process::id());
    let Some(path) = &settings.log_file else {
        return to_standard_error(&line);
    };
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOCTTY;
    let written = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))
        .and_then(|file| rustix::io::write(file, line.as_bytes()));
    if let Err(errno) = written {
        let path = path.display();
        to_standard_error(&format!("rsocket: cannot write to {path}: {errno}\n{line}"));
    }
}

fn to_standard_error(text: &str) {
    // A program that has closed it may have an rsocket there, whose descriptor would raise SIGPIPE.
    if table::find(libc::STDERR_FILENO).object().is_none() {
        // SAFETY: if it is closed, the write fails, and there is nowhere left to report that.
        let standard_error = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
        let _ = rustix::io::write(standard_error, text.as_bytes());
    }
}
