//! What `rsocket ss` and the log say of each socket: its byte counts, and why it is on TCP.

pub mod board;
pub mod coverage;
pub mod reason;
pub mod record;
