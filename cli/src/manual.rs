//! Man pages, shell completions and the manual's table of settings, from the command's own tables.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use rsocket_core::config::settings::{VARIABLES, Variable};

use crate::output;
use crate::settings::describe;

/// A copy of `whole` without the hidden subcommands, which completions would offer.
fn public(whole: &Command) -> Command {
    let shown = whole.get_subcommands().filter(|it| !it.is_hide_set());
    Command::new("rsocket")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .subcommand_required(true)
        .subcommands(shown.cloned())
}

pub fn print_completions(whole: &Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public(whole), "rsocket", &mut script);
    output::print(script)
}

/// Writes a man page for the command and for each subcommand, and `settings.md`.
pub fn write_pages(whole: &Command, folder: &Path) -> Result<()> {
    let write = || {
        fs::create_dir_all(folder)?;
        clap_mangen::generate_to(public(whole), folder)?;
        let mut first_page = Vec::new();
        Man::new(public(whole)).render(&mut first_page)?;
        environment().to_writer(&mut first_page)?;
        fs::write(folder.join("rsocket.1"), first_page)?;
        fs::write(folder.join("settings.md"), settings_table())
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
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
        let (name, flag, meaning) = (variable.name, variable.flag, variable.meaning);
        let default = match variable.default {
            "" => "unset".to_owned(),
            value => format!("`{value}`"),
        };
        format!("| `{name}` | `--{flag}` | {meaning} | {default} |\n")
    };
    let rows = VARIABLES.each_ref().map(row).concat();
    format!("| variable | flag | meaning | default |\n|---|---|---|---|\n{rows}")
}
