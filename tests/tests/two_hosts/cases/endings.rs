//! `close`, `shutdown` and a fall-back return while the peer's NIC cannot answer, and lose nothing.

use crate::host::{Family::V4, Host, eventually};
use crate::library::Provider;
use crate::link::Outage;
use crate::peer::{MIB, Pair, Peer};
use std::time::{Duration, Instant};

/// A thread that waits until its NIC gives up sleeps some hundreds of times.
const FEW_SLEEPS: u64 = 40;

type Connect = fn(Provider) -> Pair;

cases! {
    exit_just_after_close [ibverbs_full_run, rxe] |provider| after_close(provider, Pair::upgraded, "_exit");
    exit_just_after_a_native_close [ibverbs_full_run, rxe_full_run] |provider| after_close(provider, Pair::native, "_exit");
    exec_just_after_close [rxe_full_run] |provider| after_close(provider, Pair::upgraded, "exec");
    exec_just_after_a_native_close [rxe_full_run] |provider| after_close(provider, Pair::native, "exec");
    fork_just_after_close [rxe_full_run] |provider| after_close(provider, Pair::upgraded, "fork-to-child");
    a_closed_socket_leaves_its_epoll_set [kernel_tcp_full_run, rxe_full_run] leaves_epoll_set;
    a_reset_frees_its_port_at_once [kernel_tcp_full_run, rxe_full_run] frees_port;
}

mod disruptive_on_soft_roce {
    use super::*;

    cases! {
        close_in_an_outage [ibverbs, rxe_full_run] |provider| end_in_outage(provider, Pair::upgraded, "close-and-reuse");
        native_close_in_an_outage [ibverbs_full_run, rxe_full_run] |provider| end_in_outage(provider, Pair::native, "close-and-reuse");
        shutdown_in_an_outage [ibverbs_full_run, rxe_full_run] |provider| end_in_outage(provider, Pair::upgraded, "shutdown broken-pipe nothing-to-read");
        full_shutdown_in_an_outage [rxe_full_run] |provider| end_in_outage(provider, Pair::upgraded, "shutdown-both broken-pipe eof");
        native_full_shutdown_in_an_outage [rxe_full_run] |provider| end_in_outage(provider, Pair::native, "shutdown-both broken-pipe eof");
        fall_back_in_an_outage_by_poll [ibverbs_full_run] |provider| fall_back_in_outage(provider, "use-poll");
        fall_back_in_an_outage_by_epoll [rxe_full_run] |provider| fall_back_in_outage(provider, "use-epoll");
        close_on_a_dead_link [ibverbs_full_run] |provider| close_on_dead_link(provider, Pair::upgraded);
        native_close_on_a_dead_link [rxe_full_run] |provider| close_on_dead_link(provider, Pair::native);
        close_lingers_if_asked [rxe_full_run] |provider| lingers(provider, Pair::upgraded);
        native_close_lingers_if_asked [rxe_full_run] |provider| lingers(provider, Pair::native);
    }
}

/// Returns what the steps report.
#[track_caller]
fn without_waiting(peer: &mut Peer, steps: &str) -> Vec<u64> {
    let reports = peer.run(&format!("sleeps {steps} sleeps"));
    let [before, others @ .., after] = &reports[..] else {
        panic!("no counts of sleeps");
    };
    assert!(
        after - before < FEW_SLEEPS,
        "slept {} times",
        after - before
    );
    others.to_vec()
}

/// A FIN that went before the NIC's last message would give the peer a reset.
fn end_in_outage(provider: Provider, connect: Connect, steps: &str) {
    let mut pair = connect(provider);
    let mut outage = Outage::start(Host::Far);
    without_waiting(&mut pair.client, steps);
    outage.end();
    pair.server.run("eof");
}

/// Each end falls back, the server because of an option and the client because the server has.
fn fall_back_in_outage(provider: Provider, waiting: &str) {
    let mut pair = Pair::upgraded(provider);
    pair.run(waiting, waiting);
    let mut outage = Outage::start(Host::Far);
    without_waiting(&mut pair.server, "pace nothing-to-read");
    let taken = without_waiting(&mut pair.client, "nothing-to-read try-send 1000")[0];
    pair.client.begin("send 2000");
    outage.end();
    pair.server.run(&format!("receive {}", taken + 2000));
    pair.client.finish();
    pair.exchange(MIB);
    pair.close();
}

fn holdings(peer: &mut Peer) -> Vec<u64> {
    peer.run("holdings")
}

/// The service thread gives up, and lets go of all that the connection had.
fn close_on_dead_link(provider: Provider, connect: Connect) {
    let mut pair = connect(provider);
    let fresh = holdings(&mut Peer::start(Host::Near, &provider.auto(V4)));
    let _outage = Outage::start(Host::Far);
    without_waiting(&mut pair.client, "close-and-reuse");
    eventually("the client has let go", || {
        let held = holdings(&mut pair.client);
        held.iter().zip(&fresh).all(|(held, fresh)| held <= fresh)
    });
    pair.server.assert_fails("eof", "ECONNRESET");
}

/// The wait ends before the NIC gives up, so the stream can still end well.
fn lingers(provider: Provider, connect: Connect) {
    let mut pair = connect(provider);
    let (mut outage, start) = (Outage::start(Host::Far), Instant::now());
    pair.client.run("linger 1 close");
    let waited = start.elapsed();
    outage.end();
    assert!(waited >= Duration::from_secs(1), "it waited {waited:?}");
    pair.server.run("eof");
}

/// `step` follows at once, while the service thread has the close.
fn after_close(provider: Provider, connect: Connect, step: &str) {
    let mut pair = connect(provider);
    pair.client.begin(&format!("send {MIB} close {step}"));
    pair.server.run(&format!("receive {MIB} eof"));
}

/// The server's bytes and FIN would be events, if our own fd kept the registration.
fn leaves_epoll_set(provider: Provider) {
    let mut pair = Pair::upgraded(provider);
    pair.client.run("use-epoll");
    pair.chat();
    pair.server.run("send 1000 shutdown");
    pair.client.run("receive 1000 eof close no-events");
    pair.server.run("eof");
}

fn frees_port(provider: Provider) {
    let mut pair = Pair::upgraded(provider);
    let address = format!("{} {}", Host::Near.address(V4), pair.source_port);
    pair.client.run(&format!("linger 0 close bind {address}"));
    pair.server.assert_fails("eof", "ECONNRESET");
}
