//! The `RSOCKET_` environment variables, parsed into [`Settings`].

mod environment;
mod filter;
mod table;
mod text;
mod values;

pub use environment::{REPORTED, SUMMARY, SettingError, UnknownName, unknown_names, variable};
pub use filter::{Ports, Programs};
pub use table::{
    INLINE_CALLS, KEY_FILE, LOG, MODE, NETWORKS, PROVIDERS, VARIABLES, Variable, providers_named,
};
pub use text::size;
pub use values::{InlineCalls, Level, Mode, Settings, Upgrade};
