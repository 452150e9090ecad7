//! Support for the whole-system tests, which take kernel TCP as their oracle.
//!
//! Nothing here links the product: it is only ever reached through `LD_PRELOAD` or the command.

pub mod harness;
pub mod scenario;
pub mod supervision;
pub mod sys;

use std::time::{Duration, Instant};

/// Starts each transcript line that records a proof of the *lane*: whether bytes took TCP or the ring.
pub const LANE_PROOF: &str = "lane proved:";

/// The file name of the preloaded library.
pub const LIBRARY: &str = "librsocket_preload.so";

/// The file name of the C library.
pub const C_LIBRARY: &str = "librsocket.so";

/// A variable that tells a scenario, and its oracle, that the sockets under test are native ones. Those
/// have no upgrade, and no TCP under them.
pub const NATIVE_SOCKETS: &str = "SCENARIO_NATIVE";

/// Variables that make scenarios connect on an RDMA NIC's addresses instead of loopback.
pub const NIC_ADDRESS: &str = "SCENARIO_ADDRESS";
pub const NIC_ADDRESS6: &str = "SCENARIO_ADDRESS6";

/// A variable that gives a sequence so many seconds for a step, instead of [`TIMEOUT`].
pub const SEQUENCE_TIMEOUT: &str = "SEQUENCE_TIMEOUT";

/// Starts each line of a sequence's transcript that lists edge-triggered events. The number of
/// fallbacks so far comes next, and then the events.
pub const EDGES: &str = "  edges";

/// Starts the last line of a sequence's transcript, which goes on with `BYTES of BYTES`.
pub const RING_BYTES: &str = "# bytes on the ring:";

/// Long enough for anything that happens at once on an idle machine to happen on a loaded one.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Polls until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The number in an environment variable, if that is set.
pub fn number_setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    let number = value.parse();
    Some(number.unwrap_or_else(|_| panic!("{name}={value} is not a number")))
}

/// How many seeds each random test should try.
pub fn seeds() -> u64 {
    number_setting("TEST_SEEDS").unwrap_or(2)
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Whether this process runs under the library, or under the C library.
pub fn preloaded() -> bool {
    std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains(LIBRARY) || list.contains(C_LIBRARY))
}

/// See [`NATIVE_SOCKETS`].
pub fn tests_native_sockets() -> bool {
    std::env::var_os(NATIVE_SOCKETS).is_some()
}

/// Unwinding would join threads that wait for the failed one, and turn a failure into a hang.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        sys::process::exit_at_once(101);
    }));
}
