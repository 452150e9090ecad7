//! `rsocket run`: becomes the program, so its pid, exit status and signals are its own.

mod flags;
mod program;
mod summary;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rsocket::key::Key;
use rsocket::settings::{self, KEY_FILE, LOG, MODE, Mode, REPORTED, Settings};

use crate::library::Library;
use crate::output::{complain, escape};
use crate::sys;
pub use flags::Flags;
pub use program::linking;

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
    let program = &arguments.command[0];
    if let Some(why) = program::find(program).and_then(|path| program::why_not_preloaded(&path)) {
        let name = escape(program.as_bytes());
        complain(format_args!(
            "warning: {name} {why}, so its own connections stay on TCP"
        ));
    }
    if !arguments.summary {
        return execute(&arguments.command);
    }
    summary::run(|| execute(&arguments.command)).unwrap_or_else(|error| {
        complain(format_args!("cannot make a summary: {error}"));
        OWN_FAILURE
    })
}

fn execute(command: &[OsString]) -> u8 {
    let error = sys::exec(command);
    let (program, name) = (&command[0], escape(command[0].as_bytes()));
    if error.kind() != ErrorKind::NotFound {
        complain(format_args!("cannot execute {name}: {error}"));
        return NOT_EXECUTABLE;
    }
    if program::find(program).is_some() {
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
