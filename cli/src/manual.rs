//! Man pages, shell completions and the manual's table of settings, from the command's own tables.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use rsocket_core::config::settings::{VARIABLES, Variable};

use crate::output;

/// Without the subcommands that are not for users, which completions would offer.
fn command() -> Command {
    let whole = crate::Arguments::command();
    let shown = whole
        .get_subcommands()
        .filter(|action| !action.is_hide_set());
    Command::new("rsocket")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .subcommand_required(true)
        .subcommands(shown.cloned())
}

pub fn print_completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "rsocket", &mut script);
    output::print(script)
}

/// A man page for the command and for each subcommand, and `settings.md`.
pub fn write_pages(folder: &Path) -> Result<()> {
    let write = || {
        fs::create_dir_all(folder)?;
        clap_mangen::generate_to(command(), folder)?;
        let mut first_page = Vec::new();
        Man::new(command()).render(&mut first_page)?;
        environment().to_writer(&mut first_page)?;
        fs::write(folder.join("rsocket.1"), first_page)?;
        fs::write(folder.join("settings.md"), settings_table())
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}

/// Its meaning and its default, as a sentence.
pub fn describe(variable: &Variable) -> String {
    let (first, rest) = variable.meaning.split_at(1);
    let default = match variable.default {
        "" => String::new(),
        value => format!(" [default: {value}]"),
    };
    format!("{}{rest}{default}", first.to_uppercase())
}

fn environment() -> Roff {
    let mut section = Roff::new();
    section.control("SH", ["ENVIRONMENT"]);
    for variable in &VARIABLES {
        let value = roman(format!("={}", variable.placeholder));
        section.control("TP", []).text([bold(variable.name), value]);
        section.text([roman(describe(variable))]);
    }
    section
}

fn settings_table() -> String {
    let row = |variable: &Variable| {
        let Variable {
            name,
            flag,
            meaning,
            ..
        } = variable;
        let default = match variable.default {
            "" => "unset".to_owned(),
            value => format!("`{value}`"),
        };
        format!("| `{name}` | `--{flag}` | {meaning} | {default} |\n")
    };
    let rows = VARIABLES.each_ref().map(row).concat();
    format!("| variable | flag | meaning | default |\n|---|---|---|---|\n{rows}")
}
