//! A flag for each setting, made from their table.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, ValueHint};
use rsocket_core::config::settings::{KEY_FILE, Settings, VARIABLES, Variable};

use crate::{manual, sys};

/// The variables that flags have given, and their values.
pub struct Flags(Vec<(&'static str, String)>);

impl Flags {
    /// Puts them in the environment, over what is there.
    pub fn export(&self) {
        for (name, value) in &self.0 {
            sys::set_variable(name, value);
        }
    }
}

fn flag(variable: &'static Variable) -> Arg {
    let check = |value: &str| {
        let checked = Settings::default().set(variable, value.as_ref());
        checked
            .map(|()| value.to_owned())
            .map_err(|error| error.expected)
    };
    Arg::new(variable.name)
        .long(variable.flag)
        .value_name(variable.placeholder)
        .value_hint(if variable.name == KEY_FILE {
            ValueHint::FilePath
        } else {
            ValueHint::Other
        })
        .help(format!(
            "{} [env: {}]",
            manual::describe(variable),
            variable.name
        ))
        .help_heading("Settings")
        // A list may start with an exclusion.
        .allow_hyphen_values(variable.is_choice())
        .value_parser(check)
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(VARIABLES.iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |&Variable { name, .. }| Some((name, matches.get_one::<String>(name)?.clone()));
        Ok(Self(VARIABLES.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| self.0.extend(flags.0))
    }
}
