//! A command-line flag for each `RSOCKET_` setting, and reports of misspelt variables.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, ValueHint};
use rsocket_core::config::settings::{self, KEY_FILE, REPORTED, Settings, VARIABLES, Variable};

use crate::output::print_error;
use crate::sys;

/// The variables that flags have given, and their values.
pub struct SettingFlags(Vec<(&'static str, String)>);

impl SettingFlags {
    /// Sets the variables in the environment, replacing any that are there.
    pub fn export(&self) {
        for (name, value) in &self.0 {
            sys::set_variable(name, value);
        }
    }
}

fn flag(variable: &'static Variable) -> Arg {
    let check = |value: &str| {
        let checked = Settings::default().set(variable, value.as_ref());
        checked.map(|()| value.to_owned()).map_err(|it| it.expected)
    };
    let hint = match variable.name {
        KEY_FILE => ValueHint::FilePath,
        _ => ValueHint::Other,
    };
    Arg::new(variable.name)
        .long(variable.flag)
        .value_name(variable.placeholder)
        .value_hint(hint)
        .help(format!("{} [env: {}]", describe(variable), variable.name))
        .help_heading("Settings")
        // A list may start with an exclusion.
        .allow_hyphen_values(variable.is_filter())
        .value_parser(check)
}

impl Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(VARIABLES.iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |&Variable { name, .. }| Some((name, matches.get_one::<String>(name)?.clone()));
        Ok(Self(VARIABLES.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| self.0.extend(flags.0))
    }
}

/// A setting's meaning and default, as a sentence.
pub fn describe(variable: &Variable) -> String {
    let (first, rest) = variable.meaning.split_at(1);
    let default = match variable.default {
        "" => String::new(),
        value => format!(" [default: {value}]"),
    };
    format!("{}{rest}{default}", first.to_uppercase())
}

/// Warns of unknown `RSOCKET_` variables, and lists them in `REPORTED` so that child processes do
/// not warn again. They stay set, since they may mean something to the program.
pub fn report_unknown_names() {
    for unknown in settings::unknown_names() {
        print_error(&unknown);
        let mut reported = settings::variable(REPORTED).unwrap_or_default();
        // The separator is an equals sign, which no name can contain.
        reported.push(unknown.name + "=");
        sys::set_variable(REPORTED, reported);
    }
}
