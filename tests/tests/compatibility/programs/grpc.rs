//! gRPC sets `TCP_INQ`, and reads again only if that says there is more.

use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher};

use crate::programs::site::{ACCELERATED, SOURCES, Site, TOOLS};

#[test]
fn grpcio_makes_3000_calls_off_tcp() {
    let site = Site::reserve();
    let port = site.free_port();
    let python = format!("{TOOLS}/python/bin/python");
    let script = format!("{SOURCES}/grpc_echo.py");
    let command = |role: &str| {
        site.command(
            Launcher::LdPreload,
            &[python.as_str(), &script, role, &port.to_string()],
        )
    };
    let _server = site.serve(&mut command("server"), port);
    site.assert_carried("grpcio", ACCELERATED, || {
        let finished = Job::start(&mut command("client")).finish_within(Duration::from_secs(300));
        finished.assert_success();
        finished.stdout.trim().parse().expect("a count of bytes")
    });
}
