//! The ways of carrying a workload's bytes that are compared.

use std::ffi::OsString;
use std::process::Command;

use serde::Serialize;

/// The two values of `LD_PRELOAD` that are compared.
pub struct PreloadLists {
    pub with_library: OsString,
    pub without_library: OsString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Tcp,
    Rsocket,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Rsocket => "rsocket",
        }
    }

    /// Makes `command` use this transport.
    pub fn apply(self, command: &mut Command, lists: &PreloadLists) {
        match self {
            // The mode stops a copy that is loaded under another name, or for the whole system.
            Self::Tcp => command
                .env("LD_PRELOAD", &lists.without_library)
                .env("RSOCKET_MODE", "off"),
            Self::Rsocket => command.env("LD_PRELOAD", &lists.with_library),
        };
    }
}
