//! `rsocket run`: becomes the program, so its pid, exit status and signals are its own.

mod flags;
mod program;
mod summary;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use flags::Flags;
pub use program::linking;
use rsocket_core::config::log::Log;
use rsocket_core::config::settings::{self, KEY_FILE, LOG, Level, MODE, Mode, REPORTED, Settings};
use rsocket_core::protocol::key::Key;
use rsocket_intercept::program::Mismatch;

use crate::library::Library;
use crate::output::{complain, escape};
use crate::sys;

// The statuses of `env` and the shells.
const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the program's own; or 125 if the library cannot be \
    preloaded, 126 if the program cannot be executed, 127 if it is not found."
)]
pub struct Arguments {
    /// When the program ends, say how much was accelerated and why the rest was not
    #[arg(long, short)]
    summary: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    flags: Flags,
}

/// Without a summary, it returns only if the program could not be started.
pub fn run(arguments: &Arguments) -> u8 {
    let library = match Library::find() {
        Ok(library) => library,
        Err(error) => {
            complain(error);
            return OWN_FAILURE;
        }
    };
    sys::set_variable("LD_PRELOAD", library.added_to(&Library::inherited_list()));
    arguments.flags.export();
    report_mistakes();
    let settings = Settings::from_env().unwrap_or_default();
    check_key_file(&settings);
    anchor_files(&settings);
    check_program(arguments, &library, &settings);
    if !arguments.summary {
        return execute(&arguments.command);
    }
    summary::run(|| execute(&arguments.command)).unwrap_or_else(|error| {
        complain(format_args!("cannot make a summary: {error}"));
        OWN_FAILURE
    })
}

/// Says if the program will stay on TCP, and takes the library away from one that cannot load it.
fn check_program(arguments: &Arguments, library: &Library, settings: &Settings) {
    let program = &arguments.command[0];
    let Some(program::Obstacle { why, mismatch }) = program::obstacle(program, library.path())
    else {
        return;
    };
    if mismatch.is_some() {
        match library.removed_from(&Library::inherited_list()) {
            others if others.is_empty() => sys::remove_variable("LD_PRELOAD"),
            others => sys::set_variable("LD_PRELOAD", others),
        }
    }
    let name = escape(program.as_bytes());
    if matches!(mismatch, None | Some(Mismatch::Machine)) {
        return complain(format_args!(
            "warning: {name} {why}, so its own connections stay on TCP"
        ));
    }
    let message = format_args!("{name} starts without the library, because it {why}");
    Log(|_| false).write(settings, Level::Info, message);
    if arguments.summary {
        complain(message);
    }
}

fn execute(command: &[OsString]) -> u8 {
    let error = sys::exec(command);
    let (program, name) = (&command[0], escape(command[0].as_bytes()));
    if error.kind() != ErrorKind::NotFound {
        complain(format_args!("cannot execute {name}: {error}"));
        return NOT_EXECUTABLE;
    }
    if program::exists(program) {
        complain(format_args!("{name}: its interpreter was not found"));
    } else {
        complain(format_args!("{name}: command not found"));
    }
    NOT_FOUND
}

/// Reports each once, here. Otherwise every process in the tree would.
fn report_mistakes() {
    let mut found_one = false;
    while let Err(error) = Settings::from_env() {
        complain(format_args!("{error}; running on TCP"));
        sys::remove_variable(error.name);
        found_one = true;
    }
    if found_one {
        sys::set_variable(MODE, "off");
    }
    report_unknown_names();
}

/// These stay, since they may mean something to the program. No name has an equals sign.
pub fn report_unknown_names() {
    for unknown in settings::unknown_names() {
        complain(&unknown);
        let mut reported = settings::variable(REPORTED).unwrap_or_default();
        reported.push(unknown.name + "=");
        sys::set_variable(REPORTED, reported);
    }
}

/// The setting stays even if the file is no good, or `RSOCKET_NETWORKS` alone would admit peers.
fn check_key_file(settings: &Settings) {
    match (settings.mode, settings.key_file.as_deref().map(Key::load)) {
        (Mode::Native, Some(_)) => complain(format_args!("native mode does not use {KEY_FILE}")),
        (Mode::Auto, Some(Err(error))) => complain(format_args!(
            "{error}; connections between hosts stay on TCP"
        )),
        _ => {}
    }
}

/// The program, or its children, may change directory.
fn anchor_files(settings: &Settings) {
    let anchored = |path: &Option<PathBuf>| {
        std::path::absolute(path.as_ref().filter(|path| path.is_relative())?).ok()
    };
    if let Some(path) = anchored(&settings.key_file) {
        sys::set_variable(KEY_FILE, path);
    }
    if let Some(path) = anchored(&settings.log_file) {
        sys::set_variable(LOG, format!("{:?}:{}", settings.log_level, path.display()));
    }
}
