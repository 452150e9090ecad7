//! `RSOCKET_PORTS` and `RSOCKET_PROGRAMS` choose which connections may upgrade.

use rsocket_tests::sys::process::enter_private_network;
use serde_json::Value;

use crate::status::situation::{CHAT_BYTES, Situation};

#[test]
fn what_is_chosen_and_not_excluded_is_accelerated() {
    for setting in [
        "PORTS=1024-65535,-22",
        "PORTS=!22",
        "PROGRAMS=nginx;PYTHON3",
        "PROGRAMS=/usr/*,!sh",
    ] {
        Situation::new(&format!("RSOCKET_{setting} busy")).assert_accelerated();
    }
}

#[test]
fn an_exclusion_wins_and_every_byte_stays_on_tcp() {
    for setting in [
        "PORTS=1-65535,-1024-65535",
        "PROGRAMS=py*,-python3",
        "PROGRAMS=nginx",
    ] {
        let socket = Situation::new(&format!("RSOCKET_{setting} busy")).socket();
        assert_eq!(socket["bytes"]["tcp_sent"], CHAT_BYTES, "{setting}");
    }
}

#[test]
fn a_listener_says_at_once_that_its_port_is_left_out() {
    Situation::new("RSOCKET_PORTS=1 listening").assert_reason("port", "RSOCKET_PORTS");
    assert_eq!(Situation::new("listening").socket()["reason"], Value::Null);
}

#[test]
fn in_native_mode_a_port_that_is_left_out_is_the_kernels_tcp() {
    // The port that it is given is free for RDMA, and other tests may have used it for TCP.
    if let Err(error) = enter_private_network() {
        println!("on the machine's own ports: {error:?}");
    }
    let situation =
        Situation::new("RSOCKET_MODE=native RSOCKET_PORTS=1 registered_before_connecting");
    situation.assert_reason("port", "RSOCKET_PORTS");
    assert_eq!(situation.socket()["bytes"]["tcp_sent"], CHAT_BYTES);
    Situation::new("RSOCKET_MODE=native RSOCKET_PORTS=-1 busy").assert_accelerated();
}
