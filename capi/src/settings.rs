//! The two variables that the library heeds: `RSOCKET_PROVIDERS` and `RSOCKET_LOG`.

use std::fmt::Arguments;

use once_cell::race::OnceBox;
use rsocket_core::config::log::Log;
use rsocket_core::config::settings::{self, Level, Settings};
use rsocket_core::engine::native::{Options, Result};

use crate::table;

/// `RSOCKET_LOG`, which is read once, with no blocking. A forked child keeps the value.
static LOG_SETTINGS: OnceBox<Settings> = OnceBox::new();
const LOG: Log = Log(|fd| table::find(fd).object().is_some());

/// The options that a new socket starts with.
pub fn default_options() -> Result<Options> {
    let mut options = Options::new(Settings::providers_from_env()?);
    // `riomap` brings its own memory.
    options.params.mappable_bytes = 0;
    Ok(options)
}

#[cold]
pub fn log(level: Level, message: Arguments<'_>) {
    let read = || {
        let settings = Settings::from_variable(settings::LOG);
        let settings = settings.inspect_err(|error| LOG.write_always(format_args!("{error}")));
        Box::new(settings.unwrap_or_default())
    };
    LOG.write(LOG_SETTINGS.get_or_init(read), level, message);
}
