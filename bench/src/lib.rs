//! `rsocket bench`: runs the same programs on TCP, under the preloaded library and on the Rust
//! API, and compares them.
//!
//! This crate never links the preloaded library and never trusts its statistics: the kernel says
//! which bytes crossed TCP. The Rust interface is internal to the `rsocket` command and may change
//! in any release. The command's flags and its JSON are the stable interface.
//!
//! | term | meaning |
//! |---|---|
//! | workload | a server and a client to measure, such as `ping-pong` or `redis` |
//! | case | a workload with one message size and number of connections |
//! | transport | what carries the bytes, such as TCP or the preloaded library |
//! | round | one run of a case on one transport, which yields a sample |
//! | measurement | all the rounds of a case on one transport |
//! | server half, client half | `rsocket bench --server` and `--client`, usually on two hosts |

mod comparison;
mod endpoint;
mod environment;
mod interruption;
mod measurement;
mod metric;
mod options;
mod plot;
mod process;
mod remote;
mod report;
mod round;
mod sample;
mod selection;
mod sys;
mod table;
mod traffic;
mod transport;
mod workload;

pub use comparison::compare;
pub use endpoint::Endpoint;
pub use environment::PreloadLists;
pub use interruption::reraise_caught_signal;
pub use options::Options;
pub use remote::protocol::restate_message;
pub use remote::server::serve;
