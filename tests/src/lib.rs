//! Support for the whole-system tests, which take kernel TCP as their oracle.
//!
//! Nothing here links the product: it is only ever reached through `LD_PRELOAD` or the command.

mod catalog;
pub mod harness;
pub mod supervision;
pub mod sys;

use std::time::{Duration, Instant};

/// Starts each transcript line that records which lane the bytes were proved to take.
pub const LANE_PROOF: &str = "lane proved:";

/// The file name of the preloaded library.
pub const LIBRARY: &str = "librsocket_preload.so";

/// Variables that make scenarios connect on an RDMA card's addresses instead of loopback.
pub const CARD_ADDRESS: &str = "SCENARIO_ADDRESS";
pub const CARD_ADDRESS6: &str = "SCENARIO_ADDRESS6";

/// Long enough for anything that happens at once on an idle machine to happen on a loaded one.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Polls until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
