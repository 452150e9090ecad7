//! Benchmarks between two hosts. The client half (`--client`) runs the comparison, and asks the
//! server half (`--server`), over a TCP control connection, to start and stop each round's server.

pub mod client;
pub mod protocol;
pub mod server;
