//! The event loops of Node.js, Java, asyncio and tokio are accelerated, as clients and as servers.

use crate::mirror::Runtime::{self, Asyncio, Java, Node, Tokio};
use crate::mirror::converse;
use crate::site::{ACCELERATED, ON_TCP};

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
