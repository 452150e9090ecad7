//! The settings in force, and whether the library is switched on in this process.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use rsocket_core::config::key_file::{self, KeyFileError};
use rsocket_core::config::settings::{Mode, SettingError, Settings};
use rsocket_core::config::stats::ProcessFlag;
use rsocket_core::protocol::key::Key;

use crate::sys;

struct Loaded {
    settings: Settings,
    error: Option<SettingError>,
    why_off: Option<ProcessFlag>,
    key: Option<Result<Key, KeyFileError>>,
}

/// Filled at start-up.
static LOADED: OnceBox<Loaded> = OnceBox::new();
/// Whether the hooks are in place and may track fds. A forked child inherits it.
static IS_ON: AtomicBool = AtomicBool::new(false);

fn loaded() -> &'static Loaded {
    LOADED.get_or_init(|| {
        let read = Settings::from_env();
        let error = read.as_ref().err().cloned();
        let mut settings = read.unwrap_or_default();
        let programs = &settings.programs;
        let why_off = if error.is_some() {
            Some(ProcessFlag::BadSetting)
        } else if settings.mode == Mode::Off {
            Some(ProcessFlag::Off)
        } else if !programs.is_everything() && !programs.allows(&sys::program_paths()) {
            Some(ProcessFlag::ProgramExcluded)
        } else {
            None
        };
        if why_off.is_some() {
            settings.mode = Mode::Off;
        }
        // A server may be about to give up the privilege that lets it read the file.
        let key_file = settings.key_file.as_deref();
        let key = key_file.filter(|_| settings.mode == Mode::Auto);
        Box::new(Loaded {
            key: key.map(key_file::load),
            settings,
            error,
            why_off,
        })
    })
}

pub fn settings() -> &'static Settings {
    &loaded().settings
}

#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub fn switch_on() {
    IS_ON.store(true, Relaxed);
}

pub fn switch_off() {
    IS_ON.store(false, Relaxed);
}

/// Whether the settings allow native mode or RDMA between hosts, which need the service thread.
pub fn may_use_service() -> bool {
    is_native() || is_on() && settings().allows_other_hosts()
}

pub fn is_native() -> bool {
    is_on() && settings().mode == Mode::Native
}

/// The mistake that has turned the library off, if there was one.
pub fn error() -> Option<&'static SettingError> {
    loaded().error.as_ref()
}

pub fn why_off() -> Option<ProcessFlag> {
    loaded().why_off
}

/// The key for connections between hosts. After an error none may use a NIC, whichever networks are trusted.
pub fn key() -> Result<Option<&'static Key>, &'static KeyFileError> {
    loaded().key.as_ref().map(Result::as_ref).transpose()
}
