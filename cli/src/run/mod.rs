//! `rsocket run`: adds the library to `LD_PRELOAD` and execs the program, so that the pid, exit
//! status and signals are the program's own.

mod summary;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rsocket_core::config::key_file;
use rsocket_core::config::log::Log;
use rsocket_core::config::settings::{KEY_FILE, LOG, Level, MODE, Mode, Settings};
use rsocket_intercept::program::Mismatch;

use crate::library::{self, Library};
use crate::output::{escape, print_error};
use crate::settings::{SettingFlags, report_unknown_names};
use crate::{program, sys};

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
    flags: SettingFlags,
}

/// Returns an exit status. Without `--summary`, returns only if the program could not be started.
pub fn run(arguments: &Arguments) -> u8 {
    let Ok(library) = Library::find().inspect_err(|error| print_error(error)) else {
        return OWN_FAILURE;
    };
    sys::set_variable("LD_PRELOAD", library.preload_list());
    arguments.flags.export();
    remove_bad_settings();
    let settings = Settings::from_env().unwrap_or_default();
    check_key_file(&settings);
    make_paths_absolute(&settings);
    check_program(arguments, &library, &settings);
    if !arguments.summary {
        return execute(&arguments.command);
    }
    summary::run(|| execute(&arguments.command)).unwrap_or_else(|error| {
        print_error(format_args!("cannot make a summary: {error}"));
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
        match library::preload_list_without_library() {
            others if others.is_empty() => sys::remove_variable("LD_PRELOAD"),
            others => sys::set_variable("LD_PRELOAD", others),
        }
    }
    let name = escape(program.as_bytes());
    if matches!(mismatch, None | Some(Mismatch::Machine)) {
        return print_error(format_args!(
            "warning: {name} {why}, so its own connections stay on TCP"
        ));
    }
    let message = format_args!("{name} starts without the library, because it {why}");
    Log(|_| false).write(settings, Level::Info, message);
    if arguments.summary {
        print_error(message);
    }
}

fn execute(command: &[OsString]) -> u8 {
    let error = sys::exec(command);
    let (program, name) = (&command[0], escape(command[0].as_bytes()));
    if error.kind() != ErrorKind::NotFound {
        print_error(format_args!("cannot execute {name}: {error}"));
        return NOT_EXECUTABLE;
    }
    print_error(match program::exists(program) {
        true => format!("{name}: its interpreter was not found"),
        false => format!("{name}: command not found"),
    });
    NOT_FOUND
}

/// Reports and removes each bad setting, and turns the library off if there was one. Otherwise
/// every process in the tree would report it.
fn remove_bad_settings() {
    while let Err(error) = Settings::from_env() {
        print_error(format_args!("{error}; running on TCP"));
        sys::remove_variable(error.name);
        sys::set_variable(MODE, "off");
    }
    report_unknown_names();
}

/// Warns of an unusable key file. The setting stays, or `RSOCKET_NETWORKS` alone would admit peers.
fn check_key_file(settings: &Settings) {
    let key = settings.key_file.as_deref().map(key_file::load);
    match (settings.mode, key) {
        (Mode::Native, Some(_)) => print_error(format_args!("native mode does not use {KEY_FILE}")),
        (Mode::Auto, Some(Err(error))) => print_error(format_args!(
            "{error}; connections between hosts stay on TCP"
        )),
        _ => {}
    }
}

/// Rewrites relative paths in the settings, since the program may change directory.
fn make_paths_absolute(settings: &Settings) {
    let absolute = |path: &Option<PathBuf>| {
        std::path::absolute(path.as_ref().filter(|path| path.is_relative())?).ok()
    };
    if let Some(path) = absolute(&settings.key_file) {
        sys::set_variable(KEY_FILE, path);
    }
    if let Some(path) = absolute(&settings.log_file) {
        sys::set_variable(LOG, format!("{:?}:{}", settings.log_level, path.display()));
    }
}
