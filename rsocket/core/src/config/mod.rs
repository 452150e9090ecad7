//! What an operator sets and reads: settings, the log and statistics.

pub mod log;
pub mod settings;
pub mod stats;
