//! Reads [`Settings`] from the process's environment, and finds misspelt `RSOCKET_` variables.

use std::ffi::{OsStr, OsString};

use rsocket_providers::Selection;

use super::table::{self, PROVIDERS, VARIABLES, Variable};
use super::text;
use super::values::Settings;

const PREFIX: &str = "RSOCKET_";
/// From `rsocket run --summary` to the library: where to find the shared statistics board.
pub const SUMMARY: &str = "RSOCKET_RUN_SUMMARY";
/// From `rsocket run` to the library: the unknown names that it has warned of already.
pub const REPORTED: &str = "RSOCKET_RUN_REPORTED";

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

    /// Reads one variable, so that a mistake in a setting that a linked program does not use is harmless.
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

    /// Parses and stores one variable's value. An empty value changes nothing.
    pub fn set(&mut self, variable: &Variable, value: &OsStr) -> Result<(), SettingError> {
        let parsed = match value.to_str().map(text::unquote) {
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
}

/// Reads an environment variable, unless the program is set-user-ID or the like.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|_| !is_privileged())
}

/// The unknown `RSOCKET_` variables that `rsocket run` has not warned of. They are no error, since a
/// later release or another product may own them.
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
    // SAFETY: `getauxval` only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}
