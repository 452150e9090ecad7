//! Go and static programs make their own system calls. They work on TCP against a preloaded peer,
//! whether or not they are started under the library themselves.

use rsocket_tests::harness::Job;

use crate::programs::mirror::Runtime::{self, GoWithCgo, GoWithoutCgo, StaticC, Tokio};
use crate::programs::mirror::{Mirror, converse};
use crate::programs::site::{ON_TCP, Site};

fn works_on_tcp(mirror: Mirror, protocol: &str) {
    let peer = Tokio.build();
    for (client, server) in [(mirror, peer), (peer, mirror)] {
        converse(client, server, protocol, ON_TCP)
            .assert_logged(&["on TCP, because the peer has not answered"]);
    }
}

/// Only a library that has been loaded can complain of a wrong setting. The client then stops for
/// want of its file.
fn loads_the_library(runtime: Runtime) -> bool {
    let (mirror, site) = (runtime.build(), Site::reserve());
    let mut client = mirror.command(&site, "client", "echo", site.free_port());
    let finished = Job::run(client.env("RSOCKET_MODE", "wrong"));
    finished.stderr.contains("RSOCKET_MODE")
}

#[test]
fn go_with_cgo_loads_the_library_and_works() {
    assert!(loads_the_library(GoWithCgo));
    works_on_tcp(GoWithCgo.build(), "echo");
}

#[test]
fn a_static_binary_ignores_the_library_and_works() {
    assert!(!loads_the_library(StaticC));
    works_on_tcp(StaticC.build(), "echo");
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn go_without_cgo_ignores_the_library_and_works() {
    assert!(!loads_the_library(GoWithoutCgo));
    works_on_tcp(GoWithoutCgo.build(), "echo");
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn go_speaks_http() {
    works_on_tcp(GoWithCgo.build(), "http");
    works_on_tcp(GoWithoutCgo.build(), "http");
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn each_works_when_only_its_peer_is_preloaded() {
    for runtime in [GoWithCgo, GoWithoutCgo, StaticC] {
        works_on_tcp(runtime.build().without_library(), "echo");
    }
}
