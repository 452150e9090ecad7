//! Erlang's VM defines its own `sigaction`, which the library must not mistake for libc's.

use rsocket_tests::harness::Job;

use crate::programs::mirror::Runtime::{Erlang, Tokio};
use crate::programs::mirror::converse;
use crate::programs::site::{ACCELERATED_EACH_WAY, Site};

#[test]
fn the_vm_starts_and_halts_with_the_library_on_or_off() {
    let site = Site::reserve();
    for setting in ["", "RSOCKET_MODE=off", "RSOCKET_PROGRAMS=-beam*"] {
        let line = format!("env {setting} erl -noshell -eval halt().");
        Job::run(&mut site.preloaded(&line)).assert_success();
    }
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn gen_tcp_is_accelerated_as_client_and_as_server() {
    for (client, server) in [(Erlang, Erlang), (Erlang, Tokio), (Tokio, Erlang)] {
        converse(client.build(), server.build(), "echo", ACCELERATED_EACH_WAY);
    }
}
