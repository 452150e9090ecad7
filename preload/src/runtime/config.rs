//! The settings in force.

use once_cell::race::OnceBox;
use rsocket::settings::{Mode, SettingError, Settings};

use crate::sys;

struct Loaded {
    settings: Settings,
    error: Option<SettingError>,
}

/// Never blocks. Another library's constructor may need it before ours has run.
static LOADED: OnceBox<Loaded> = OnceBox::new();

fn loaded() -> &'static Loaded {
    LOADED.get_or_init(|| {
        // The environment of a set-user-ID program is its caller's, and not to be obeyed.
        let read = if sys::is_privileged() {
            Ok(Settings::default())
        } else {
            Settings::from_env()
        };
        let off = |_| Settings {
            mode: Mode::Off,
            ..Settings::default()
        };
        Box::new(Loaded {
            error: read.as_ref().err().cloned(),
            settings: read.unwrap_or_else(off),
        })
    })
}

pub fn settings() -> &'static Settings {
    &loaded().settings
}

/// False while it is too early to tell: a program's `preinit` functions run before libc has an environment.
pub fn is_on() -> bool {
    (LOADED.get().is_some() || sys::has_environment()) && settings().mode != Mode::Off
}

/// Whether the settings allow anything that the service thread takes part in.
pub fn may_use_service() -> bool {
    is_native() || is_on() && !settings().networks.is_empty()
}

pub fn is_native() -> bool {
    is_on() && settings().mode == Mode::Native
}

/// The mistake that has turned the library off, if there was one.
pub fn error() -> Option<&'static SettingError> {
    loaded().error.as_ref()
}
