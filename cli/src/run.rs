//! `rsocket run`: becomes the program, so its pid, exit status and signals are its own.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use rsocket::key::Key;
use rsocket::settings::{KEY_FILE, Mode, Settings};

use crate::library::Library;
use crate::{complain, sys};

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
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(arguments: &Arguments) -> u8 {
    let library = match Library::find() {
        Ok(library) => library,
        Err(error) => {
            complain(error);
            return OWN_FAILURE;
        }
    };
    sys::set_variable("LD_PRELOAD", library.added_to(&Library::inherited_list()));
    retire_bad_settings();
    check_key_file();

    let error = sys::exec(&arguments.command);
    let program = Path::new(&arguments.command[0]);
    let name = program.display();
    if error.kind() != ErrorKind::NotFound {
        complain(format_args!("cannot execute {name}: {error}"));
        return NOT_EXECUTABLE;
    }
    if program.components().count() > 1 && program.exists() {
        complain(format_args!("{name}: its interpreter was not found"));
    } else {
        complain(format_args!("{name}: command not found"));
    }
    NOT_FOUND
}

/// Reports each bad setting once, here. Left in place, every process in the tree would report it.
fn retire_bad_settings() {
    let mut found_one = false;
    while let Err(error) = Settings::from_env() {
        complain(format_args!("{error}; running on TCP"));
        sys::remove_variable(error.name());
        found_one = true;
    }
    if found_one {
        sys::set_variable("RSOCKET_MODE", "off");
    }
}

/// The setting stays even if the file is no good, or `RSOCKET_NETWORKS` alone would admit peers.
fn check_key_file() {
    let settings = Settings::from_env().unwrap_or_default();
    let Some(path) = settings.key_file else {
        return;
    };
    match (settings.mode, Key::load(&path)) {
        (Mode::Native, _) => complain(format_args!("native mode does not use {KEY_FILE}")),
        (Mode::Auto, Err(error)) => complain(format_args!(
            "{error}; connections between hosts stay on TCP"
        )),
        _ => {}
    }
    // The program's children may start in other directories.
    if let Ok(path) = std::path::absolute(path) {
        sys::set_variable(KEY_FILE, path);
    }
}
