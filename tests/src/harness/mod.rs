//! Runs programs on kernel TCP and under the library, and judges what they did.

mod differential;
mod job;
mod launcher;
mod loopback;
pub mod process_info;
mod setting;
mod turn;

pub use differential::{compare, compare_transcripts, compare_with};
pub use job::{Finished, Job, Scratch};
pub use launcher::{
    Launcher, c_library, library, library_with_fault_points, profile, rsocket_command,
};
pub use loopback::{Loopback, bytes_carried};
pub use setting::Setting;
pub use turn::Turn;
