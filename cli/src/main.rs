//! The `rsocket` command: starts programs under the preloaded library, and measures the gain.
//!
//! It never links that library, and never stands between a program and its caller.

// Rust's own start-up ignores SIGPIPE and reopens closed standard descriptors. A program that we
// exec would inherit both, so we start from C's `main` (in `sys`).
#![cfg_attr(not(test), no_main)]

mod bench;
mod devices;
mod library;
mod library_link;
mod run;
mod sys;

use std::fmt::Display;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
use rsocket_bench::Endpoint;

/// Moves unmodified TCP programs onto RDMA.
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
    /// List the providers and their devices, and say which would be used
    Devices(devices::Arguments),
    /// Compare TCP and rsocket, on this machine or between two
    Bench(rsocket_bench::Options),
    #[command(name = Endpoint::COMMAND, hide = true)]
    BenchEndpoint(Endpoint),
}

/// Does what the command line asks, and returns the exit status.
fn dispatch() -> u8 {
    let result = match Arguments::parse().action {
        Action::Run(arguments) => return run::run(&arguments),
        Action::Devices(arguments) => devices::run(&arguments),
        Action::Bench(options) => {
            let result = bench::run(&options);
            rsocket_bench::obey_any_signal();
            result
        }
        Action::BenchEndpoint(endpoint) => endpoint.run(),
    };
    match result {
        Ok(()) => 0,
        Err(error) => {
            complain(format_args!("{error:#}"));
            1
        }
    }
}

/// Unlike `eprintln!`, does not panic when nobody reads standard error.
fn complain(message: impl Display) {
    let line = format!("rsocket: {message}\n");
    let _ = io::stderr().write_all(line.as_bytes());
}
