//! Runs programs on kernel TCP and under the library, and judges what they did.

pub mod census;
mod differential;
mod job;
mod launcher;
mod loopback;
mod setting;
mod turn;

pub use differential::{compare, compare_transcripts, compare_with};
pub use job::{Finished, Job, Scratch};
pub use launcher::{Launcher, library, library_with_fault_points, rsocket_command};
pub use loopback::{Loopback, bytes_carried};
pub use setting::Setting;
pub use turn::Turn;
