//! `rsocket bench`: runs the same programs on TCP, under the preloaded library and on the Rust
//! API, and compares.
//!
//! It never links that library and never takes its word: the kernel says which bytes crossed TCP.
//! The servers run on this host, or under the server half on another.
//!
//! **This Rust interface is internal to the `rsocket` command** and may change in any release.
//! The command's flags and its JSON are the stable interface.

mod comparison;
mod endpoint;
mod environment;
mod interruption;
mod listener;
mod machine;
mod measurement;
mod metric;
mod options;
mod plot;
mod process;
mod remote;
mod report;
mod round;
mod saving;
mod selection;
mod server;
mod sys;
mod table;
mod traffic;
mod transport;
mod workload;

#[doc(hidden)]
pub use {
    comparison::{Findings, compare},
    endpoint::Endpoint,
    environment::PreloadLists,
    interruption::obey_any_signal,
    options::Options,
    remote::{restate_message, serve},
};
