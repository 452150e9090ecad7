//! Named socket scenarios, written with plain libc calls, which print what they observe.
//!
//! A scenario fails by panicking. It expects acceleration when `LD_PRELOAD` names the library, so
//! running one by hand needs nothing else:
//!
//! ```text
//! scenario --list
//! LD_PRELOAD=$PWD/target/release/librsocket_preload.so target/debug/scenario GROUP::NAME
//! ```
//!
//! `TEST_SEEDS=N` runs the random scenarios with N seeds, and `TEST_SEED=N` with seed N alone.

#[macro_use]
extern crate rsocket_tests_attribute;

#[macro_use]
mod registry;
#[macro_use]
mod transcript;

mod connection;
mod lane;
mod partner;
mod pattern;
mod peer;
mod pump;
mod sleeper;
mod stages;
mod steps;

mod addresses;
mod calls;
mod closing;
mod costs;
mod descriptors;
mod endings;
mod fall_back;
mod holders;
mod killed_peer;
mod leaks;
mod listeners;
mod modes;
mod next_reader;
mod options;
mod processes;
mod proxies;
mod proxy_endings;
mod sendfile;
mod signals;
mod splicing;
mod streams;
mod threads;
mod urgent;
mod waiting;

use std::process::ExitCode;

fn main() -> ExitCode {
    rsocket_tests::exit_on_panic();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--list"] => registry::list(),
        [peer::ECHO_CLIENT, address] => peer::run_echo_client(address),
        [peer::ECHO_SERVER] => peer::run_echo_server(),
        [costs::BURST_SENDER] => costs::run_burst_sender(),
        [costs::SHORT_CONNECTIONS] => costs::run_short_connections(),
        [lane::EXPECT_TCP] => lane::run_expecting_tcp(),
        [holders::FORWARDER, socket] => holders::run_forwarder(socket),
        [listeners::ACCEPTOR, listener] => listeners::run_acceptor(listener),
        [next_reader::NEXT_READER, ref task @ ..] => next_reader::run_next_reader(task),
        [wanted] => match registry::find(wanted) {
            Some(scenario) => (scenario.run)(),
            None => return usage(),
        },
        _ => return usage(),
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: scenario GROUP::NAME, one of those that `scenario --list` prints");
    ExitCode::from(2)
}
