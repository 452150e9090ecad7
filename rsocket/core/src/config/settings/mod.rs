//! The `RSOCKET_` environment variables.

mod choice;
mod table;
mod text;

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::path::PathBuf;

pub use choice::{Ports, Programs};
use ipnet::IpNet;
use rsocket_providers::Selection;
pub use table::{
    INLINE_CALLS, KEY_FILE, LOG, MODE, NETWORKS, PROVIDERS, VARIABLES, Variable, providers_named,
};
pub use text::size;

const PREFIX: &str = "RSOCKET_";
/// `rsocket run` passes these to the library: where `--summary` is gathered, and the unknown names
/// that it has reported already.
pub const SUMMARY: &str = "RSOCKET_RUN_SUMMARY";
pub const REPORTED: &str = "RSOCKET_RUN_REPORTED";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Start on TCP and upgrade.
    #[default]
    Auto,
    /// RDMA alone, as librdmacm does.
    Native,
    Off,
}

/// When a connection starts to look for its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Upgrade {
    #[default]
    Busy,
    Eager,
}

/// What to do about system calls that a program makes without libc.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InlineCalls {
    /// Look for them, and keep a process that has any on TCP.
    #[default]
    Check,
    /// The user knows that they touch no socket.
    Trust,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub mode: Mode,
    pub upgrade: Upgrade,
    pub inline_calls: InlineCalls,
    pub ports: Ports,
    pub programs: Programs,
    pub providers: Selection,
    /// Where peers are trusted to be who their addresses say.
    pub networks: Vec<IpNet>,
    /// With it a peer on another host must show the key, and `networks` only narrows who is asked.
    pub key_file: Option<PathBuf>,
    pub log_level: Level,
    /// Standard error when `None`.
    pub log_file: Option<PathBuf>,
    /// How many connections a process may upgrade, and how many bytes their rings may take.
    pub max_connections: usize,
    pub max_memory: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            upgrade: Upgrade::default(),
            inline_calls: InlineCalls::default(),
            ports: Ports::default(),
            programs: Programs::default(),
            providers: Selection::default(),
            networks: Vec::new(),
            key_file: None,
            log_level: Level::default(),
            log_file: None,
            // Each has two mappings, which leaves the program half of the usual `vm.max_map_count`.
            max_connections: 16_384,
            max_memory: 1 << 30,
        }
    }
}

/// A variable whose value is not one of its choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: {expected}")]
pub struct SettingError {
    pub name: &'static str,
    value: String,
    pub expected: String,
}

/// A variable that looks like one of ours, and is not.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not a setting, and is ignored: choose from {}", name.escape_debug(), table::names())]
pub struct UnknownName {
    pub name: String,
}

impl Settings {
    pub fn from_env() -> Result<Self, SettingError> {
        Self::from_lookup(variable)
    }

    /// What one variable gives. A mistake in another is no concern of a linked program's.
    pub fn from_variable(only: &str) -> Result<Self, SettingError> {
        Self::from_lookup(|name| variable(name).filter(|_| name == only))
    }

    pub fn providers_from_env() -> Result<Selection, SettingError> {
        Self::from_variable(PROVIDERS).map(|settings| settings.providers)
    }

    pub fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        for variable in &VARIABLES {
            if let Some(value) = lookup(variable.name) {
                settings.set(variable, &value)?;
            }
        }
        Ok(settings)
    }

    /// An empty value changes nothing.
    pub fn set(&mut self, variable: &Variable, value: &OsStr) -> Result<(), SettingError> {
        let parsed = match value.to_str().map(text::bare) {
            Some("") => Ok(()),
            Some(text) => (variable.parse)(self, text),
            None => Err("use UTF-8 text".to_owned()),
        };
        parsed.map_err(|expected| SettingError {
            name: variable.name,
            value: value.to_string_lossy().into_owned(),
            expected,
        })
    }

    /// Whether any connection may upgrade through an RDMA device.
    pub fn allows_other_hosts(&self) -> bool {
        self.key_file.is_some() || !self.networks.is_empty()
    }

    /// Whether a connection to `peer` may.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.networks.iter().any(|network| network.contains(&peer))
            || self.networks.is_empty() && self.key_file.is_some()
    }
}

pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|_| !is_privileged())
}

/// Those that `rsocket run` has yet to report. They are no error, since a later release or another
/// product may own them.
pub fn unknown_names() -> Vec<UnknownName> {
    let reported = variable(REPORTED).unwrap_or_default();
    let reported = reported.to_string_lossy();
    let is_unknown = |name: &String| {
        (name.get(..PREFIX.len())).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
            && VARIABLES.iter().all(|variable| variable.name != name)
            && ![SUMMARY, REPORTED].contains(&name.as_str())
            && !reported.split('=').any(|known| known == name)
            && !is_privileged()
    };
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let unknown = names.filter(is_unknown);
    unknown.map(|name| UnknownName { name }).collect()
}

/// The environment of a set-user-ID program is its caller's, and not to be obeyed.
#[allow(unsafe_code)]
fn is_privileged() -> bool {
    // SAFETY: it only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}
