//! Users who go round the library to get a privileged port in native mode.

use std::net::SocketAddr;

use rsocket_tests::harness::{Job, Launcher};
use rsocket_tests::sys::family::has_root_for;
use rsocket_tests::sys::process::enter_private_network;

use super::strangers::{STRANGER, as_stranger};
use crate::rogue::{Visitor, assert_caller_sent_nothing, listen_at};
use crate::victim::Victim;
use crate::wire;

#[test]
fn a_caller_sends_nothing_to_an_unprivileged_listener() {
    if !has_root_for("a stranger's listener on a privileged port") {
        return;
    }
    enter_private_network().unwrap();
    for host in ["127.0.0.1", "0.0.0.0", "[::]"] {
        let name = wire::abstract_name(&format!("rsocket/listen/{host}:22"));
        let impostor = as_stranger(|| listen_at(&name)).unwrap();
        let steps = format!("{} connect 127.0.0.1 22", env!("PEER_PROGRAM"));
        let mut command = Launcher::LdPreload.command_line(&steps);
        command.envs([("RSOCKET_MODE", "native"), ("RSOCKET_LOG", "warn")]);
        let call = Job::run(&mut command);
        let reason = format!("user {STRANGER} listens on the privileged port 22");
        assert!(call.stderr.contains(&reason), "{}", call.stderr);
        assert!(call.output().starts_with("> failed EACCES"));
        assert_caller_sent_nothing(&impostor);
    }
}

#[test]
fn a_caller_with_no_proc_refuses_an_unprivileged_listener_too() {
    if !has_root_for("a stranger's listener on a privileged port") {
        return;
    }
    enter_private_network().unwrap();
    let name = wire::abstract_name("rsocket/listen/127.0.0.1:22");
    let _impostor = as_stranger(|| listen_at(&name)).unwrap();
    // A trial bind succeeds for the first caller whatever the threshold is.
    for wrapper in ["env", "setpriv --bounding-set=-net_bind_service"] {
        let script =
            format!("mount -t tmpfs none /proc && exec {wrapper} \"$0\" connect 127.0.0.1 22");
        let mut command = Launcher::LdPreload.command("unshare");
        command.args(["--mount", "sh", "-c", &script, env!("PEER_PROGRAM")]);
        let call = Job::run(command.env("RSOCKET_MODE", "native"));
        assert!(call.output().starts_with("> failed EACCES"));
    }
}

#[test]
fn an_unprivileged_caller_cannot_claim_a_privileged_source_port() {
    if !has_root_for("a stranger's call from a privileged port") {
        return;
    }
    enter_private_network().unwrap();
    let mut victim = Victim::named("native_epoll");
    let address = victim.server.address;
    for port in [0, 1, 1023] {
        let mut visitor = as_stranger(|| Visitor::native(address));
        let source = SocketAddr::new(address.ip(), port);
        wire::put_address(&mut visitor.message, wire::SOURCE, source);
        visitor.speak();
        let (bytes, descriptors) = visitor.hear();
        assert!(bytes.is_empty() && descriptors.is_empty());
        victim.server.assert_says("a privileged source port");
        victim.assert_recovers();
    }
    as_stranger(|| Visitor::native(address)).link().upgrade();
}
