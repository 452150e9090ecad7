//! The scenarios give the same transcript through an RDMA device, on `ibverbs`, as on kernel TCP.
//!
//! Both ends are on one host, and use its address on the device.

use rsocket_tests::LANE_PROOF;
use rsocket_tests::harness::{Setting, compare_with};
use std::path::Path;

/// Makes the test of a scenario, unless it is one of those that cannot run through a card.
macro_rules! unless_left_out {
    // These are about loopback itself.
    (addresses ipv4_upgrades_between_two_loopback_addresses $test:item) => {};
    (addresses an_ipv4_client_of_a_wildcard_listener_upgrades $test:item) => {};

    ($group:ident $name:ident $test:item) => {
        $test
    };
}

/// A proof of the ring takes 50 round trips.
const PACKETS_OF_A_PROOF: u64 = 100;

/// By the device's own count, which Soft-RoCE keeps under another name than a card.
fn packets_sent() -> u64 {
    let device = std::env::var("TEST_DEVICE").expect("TEST_DEVICE names the device");
    let port = Path::new("/sys/class/infiniband")
        .join(device)
        .join("ports/1");
    let names = ["hw_counters/sent_pkts", "counters/port_xmit_packets"];
    let mut counters = names
        .iter()
        .map(|name| std::fs::read_to_string(port.join(name)));
    let packets = counters.find_map(Result::ok).expect("a packet counter");
    packets.trim().parse().expect("a number")
}

fn compare(program: &Path, scenario: &str) {
    let before = packets_sent();
    let transcript = compare_with(&[Setting::Card], program, scenario);
    if transcript.contains(&format!("{LANE_PROOF} Ring")) {
        rsocket_tests::wait_until("the device has counted the packets", || {
            packets_sent() - before >= PACKETS_OF_A_PROOF
        });
    }
}

macro_rules! test {
    ($group:ident $name:ident $program:expr, $scenario:expr) => {
        unless_left_out! {
            $group $name
            #[test]
            #[ignore = "needs an RDMA device"]
            fn $name() {
                crate::compare($program.as_ref(), $scenario);
            }
        }
    };
}

macro_rules! tests {
    ($($group:ident { $($(#[$attribute:meta])* $turn:ident $name:ident,)* })*) => {$(
        mod $group {$(
            test!($group $name env!("CARGO_BIN_EXE_scenario"), concat!(stringify!($group), "::", stringify!($name)));
        )*}
    )*};
}

macro_rules! c_tests {
    ($($source:ident { $($name:ident: $scenario:ident,)* })*) => {
        mod in_c {$(
            mod $source {$(
                test!($source $name concat!(env!("C_PROGRAMS"), "/", stringify!($source)), stringify!($scenario));
            )*}
        )*}
    };
}

mod on_device_of_either_host_full_run {
    rsocket_tests::catalog!(tests);
    rsocket_tests::waiting_catalog!(tests);
    rsocket_tests::c_catalog!(c_tests);
}
