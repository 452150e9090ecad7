//! Runs a scenario through an RDMA device, on `ibverbs`. Both ends use this host's address on the device.

use std::path::Path;

use libtest_mimic::Trial;
use rsocket_tests::LANE_PROOF;
use rsocket_tests::harness::{Setting, compare_with};
use rsocket_tests::scenario::Scenario;

/// `tests/run-on-device` chooses tests by the words in these names.
pub fn tests(scenario: &Scenario) -> Vec<Trial> {
    if scenario.not_on_nic.is_some() {
        return Vec::new();
    }
    let mut name = scenario.test.clone();
    if scenario.is_in_c {
        let file = scenario.program.file_name().expect("a program's name");
        name = format!("in_c::{}::{name}", file.display());
    }
    let test = |prefix: &str| {
        let scenario = scenario.clone();
        let run = move || {
            compare(&scenario.program, &scenario.argument);
            Ok(())
        };
        Trial::test(format!("{prefix}::{name}"), run).with_ignored_flag(true)
    };
    let mut tests = vec![test("on_device_of_either_host_full_run")];
    if scenario.is_nic_sample {
        tests.push(test("on_device_of_either_host"));
    }
    tests
}

/// A proof of the ring takes 50 round trips.
const PACKETS_OF_A_PROOF: u64 = 100;

/// By the device's own count, which Soft-RoCE keeps under another name than a NIC.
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
    let transcript = compare_with(&[Setting::Nic], program, scenario);
    if transcript.contains(&format!("{LANE_PROOF} Ring")) {
        rsocket_tests::wait_until("the device has counted the packets", || {
            packets_sent() - before >= PACKETS_OF_A_PROOF
        });
    }
}
