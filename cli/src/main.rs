//! The `rsocket` command: starts programs under the preloaded library, shows what it does, and
//! measures the gain.
//!
//! The command never links that library. It stays as a program's parent only for `run --summary`.

// Rust's own start-up ignores SIGPIPE and reopens closed standard descriptors. A program that we
// exec would inherit both, so we start from C's `main`.
#![cfg_attr(not(test), no_main)]

mod bench;
mod devices;
mod doctor;
mod keygen;
mod library;
mod manual;
mod output;
mod program;
mod run;
mod settings;
mod ss;
mod sys;
mod systemd;

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use rsocket_bench::Endpoint;

use crate::library::Library;

/// Moves unmodified TCP programs onto RDMA
#[derive(Parser)]
#[command(name = "rsocket", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a program with its TCP connections accelerated
    Run(run::Arguments),
    /// Show which connections are accelerated, and why the others are not
    Ss(ss::Arguments),
    /// Check this host, and the path to another, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    /// List the providers and their devices, and say which would be used
    Devices(devices::Arguments),
    /// Make a key file, for connections between hosts
    Keygen(keygen::Arguments),
    /// Compare TCP and rsocket, on this machine or between two
    Bench(rsocket_bench::Options),
    /// Print the path of the library, for LD_PRELOAD
    Library,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual's generated pages
    #[command(hide = true)]
    Manual { folder: PathBuf },
    #[command(name = Endpoint::COMMAND, hide = true)]
    BenchEndpoint(Endpoint),
    #[command(name = doctor::Probe::COMMAND, hide = true)]
    DoctorProbe(doctor::Probe),
}

/// Does what the command line asks, and returns the exit status.
// SAFETY: the crate is `no_main`, so nothing else defines this symbol.
#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> std::ffi::c_int {
    let result = match Arguments::parse().action {
        Action::Run(arguments) => return run::run(&arguments).into(),
        Action::Ss(arguments) => ss::run(&arguments),
        Action::Doctor(arguments) => doctor::run(&arguments),
        Action::Devices(arguments) => devices::run(&arguments),
        Action::Keygen(arguments) => keygen::run(&arguments),
        Action::Bench(options) => {
            let result = bench::run(&options);
            rsocket_bench::reraise_caught_signal();
            result
        }
        Action::Library => print_library(),
        Action::Completions { shell } => manual::print_completions(&Arguments::command(), shell),
        Action::Manual { folder } => manual::write_pages(&Arguments::command(), &folder),
        Action::BenchEndpoint(endpoint) => endpoint.run(),
        Action::DoctorProbe(probe) => probe.run(),
    };
    match result {
        Ok(()) => 0,
        Err(error) => {
            output::print_error(format_args!("{error:#}"));
            1
        }
    }
}

fn print_library() -> Result<()> {
    output::print([Library::find()?.path().as_os_str().as_bytes(), b"\n"].concat())
}
