//! The event loops of Node.js, Java, asyncio, uvloop and tokio are accelerated, as clients and as
//! servers.

use crate::programs::mirror::Runtime::{self, Asyncio, Java, Node, Node24, Tokio, Uvloop};
use crate::programs::mirror::{converse, has_node_24_for};
use crate::programs::site::{ACCELERATED, ACCELERATED_EACH_WAY, ON_TCP};

const RUNTIMES: [Runtime; 4] = [Asyncio, Java, Node, Tokio];

fn is_accelerated(client: Runtime, server: Runtime, protocol: &str) {
    converse(client.build(), server.build(), protocol, ACCELERATED);
}

#[test]
fn node_calls_java_for_an_echo() {
    is_accelerated(Node, Java, "echo");
}

#[test]
fn java_calls_asyncio_for_an_echo() {
    is_accelerated(Java, Asyncio, "echo");
}

#[test]
fn asyncio_calls_tokio_over_http() {
    is_accelerated(Asyncio, Tokio, "http");
}

#[test]
fn tokio_calls_node_over_http() {
    is_accelerated(Tokio, Node, "http");
}

/// Node.js 24's libuv submits `epoll_ctl` through io_uring.
#[test]
fn node_24_calls_itself_over_http() {
    if has_node_24_for("HTTP on Node.js 24") {
        converse(Node24.build(), Node24.build(), "http", ACCELERATED_EACH_WAY);
    }
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn node_24_calls_itself_for_an_echo() {
    if has_node_24_for("an echo on Node.js 24") {
        converse(Node24.build(), Node24.build(), "echo", ACCELERATED_EACH_WAY);
    }
}

/// The libuv in uvloop submits `epoll_ctl` through io_uring.
#[test]
#[ignore = "long: tests/run --full runs it"]
fn uvloop_calls_itself() {
    for protocol in ["echo", "http"] {
        converse(
            Uvloop.build(),
            Uvloop.build(),
            protocol,
            ACCELERATED_EACH_WAY,
        );
    }
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn each_runtime_calls_itself_for_an_echo() {
    for runtime in RUNTIMES {
        is_accelerated(runtime, runtime, "echo");
    }
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn each_runtime_calls_itself_over_http() {
    for runtime in RUNTIMES {
        is_accelerated(runtime, runtime, "http");
    }
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn each_runtime_works_on_tcp_with_a_peer_that_lacks_the_library() {
    let plain = Tokio.build().without_library();
    for runtime in RUNTIMES {
        converse(runtime.build(), plain, "echo", ON_TCP);
        converse(plain, runtime.build(), "echo", ON_TCP);
    }
}
