//! What an operator sets and reads: settings, the key file, the log and statistics.

pub mod key_file;
pub mod log;
pub mod settings;
pub mod stats;
