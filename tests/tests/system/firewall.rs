//! A stateful firewall treats an upgraded connection as it does any other.

use std::process::Command;

use rsocket_tests::harness::{Job, Turn, compare};
use rsocket_tests::sys::family::has_root_for;
use rsocket_tests::sys::process::enter_private_network;

/// Only a SYN can start a flow.
const RULES: &str = "add table ip firewall
    add chain ip firewall input { type filter hook input priority 0; policy drop; }
    add chain ip firewall output { type filter hook output priority 0; }
    add rule ip firewall input ct state established accept
    add rule ip firewall input tcp flags syn / syn,ack accept";
const IDLE_SECONDS: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";

fn compare_behind_a_firewall(scenario: &str) {
    if !has_root_for("a firewall in a private network") {
        return;
    }
    let _turn = Turn::shared();
    enter_private_network().expect("a private network");
    Job::run(Command::new("nft").arg(RULES)).assert_success();
    std::fs::write(IDLE_SECONDS, "3").expect("connection tracking");
    compare(concat!(env!("C_PROGRAMS"), "/firewall"), scenario);
}

#[test]
fn a_busy_one_way_stream_is_remembered() {
    compare_behind_a_firewall("stream_for_longer_than_it_remembers");
}

#[test]
fn a_new_rule_makes_a_writer_time_out() {
    compare_behind_a_firewall("block_a_stream");
}

#[test]
fn a_new_rule_makes_a_wait_for_a_reply_time_out() {
    compare_behind_a_firewall("block_requests");
}

#[test]
fn a_connection_is_accelerated_again_once_a_rule_has_gone() {
    compare_behind_a_firewall("block_output_for_a_while");
}
