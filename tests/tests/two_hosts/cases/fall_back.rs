//! A stream stays exact when its socket passes to a process that cannot use the device's queues.

use std::time::{Duration, Instant};

use self::Other::{Busy, Idle, Stopped};
use crate::host::Family::V4;
use crate::library::Provider;
use crate::peer::{MIB, Pair};

/// What the other end is doing at that moment.
#[derive(Clone, Copy, PartialEq)]
enum Other {
    Busy,
    Idle,
    Stopped,
}

macro_rules! changes {
    ($($name:ident $step:literal { $($case:ident $tests:tt $role:ident $other:ident;)* })*) => {$(
        mod $name {
            use super::*;
            cases! { $($case $tests |provider| $role(provider, $step, $other);)* }
        }
    )*};
}

changes! {
    a_forked_child_goes_on "fork-to-child" {
        reading [kernel_tcp_full_run, ibverbs, rxe_full_run] reader Busy;
        reading_from_an_idle_peer [ibverbs_full_run, rxe_full_run] reader Idle;
        reading_from_a_stopped_peer [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] reader Stopped;
        writing [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] writer Busy;
        writing_to_an_idle_peer [ibverbs_full_run, rxe_full_run] writer Idle;
        writing_to_a_stopped_peer [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] writer Stopped;
    }
    a_forking_parent_goes_on "fork-and-stay" {
        reading [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] reader Busy;
        reading_from_an_idle_peer [ibverbs_full_run, rxe_full_run] reader Idle;
        reading_from_a_stopped_peer [ibverbs_full_run, rxe_full_run] reader Stopped;
        writing [ibverbs_full_run, rxe_full_run] writer Busy;
        writing_to_an_idle_peer [ibverbs_full_run, rxe_full_run] writer Idle;
        writing_to_a_stopped_peer [ibverbs_full_run, rxe_full_run] writer Stopped;
    }
    a_new_program_goes_on "exec" {
        reading [ibverbs_full_run] reader Busy;
        reading_from_a_stopped_peer [kernel_tcp_full_run, rxe_full_run] reader Stopped;
        with_nothing_unread [ibverbs_full_run, rxe_full_run] between_messages Idle;
        with_nothing_unread_from_a_stopped_peer [ibverbs_full_run, rxe_full_run] between_messages Stopped;
        writing [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] writer Busy;
        writing_to_an_idle_peer [ibverbs_full_run, rxe_full_run] writer Idle;
    }
    a_vfork_childs_program_goes_on "vfork-exec" {
        with_nothing_unread [ibverbs_full_run, rxe_full_run] between_messages Idle;
        writing [ibverbs_full_run, rxe_full_run] writer Busy;
        writing_to_an_idle_peer [ibverbs_full_run, rxe_full_run] writer Idle;
    }
    another_user_goes_on "setuid" {
        reading [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] reader Busy;
        writing [ibverbs_full_run, rxe_full_run] writer Busy;
    }
}

cases! {
    unread_ring_bytes_cross_exec [ibverbs_full_run, rxe] |provider| unread_bytes_arrive(provider, "exec");
    unread_ring_bytes_reach_a_vfork_childs_program [ibverbs_full_run, rxe_full_run] |provider| unread_bytes_arrive(provider, "vfork-exec");
    vfork_during_the_search_keeps_the_connection_on_tcp [ibverbs_full_run] vfork_while_searching;
    a_thread_from_before_a_setuid_can_shut_down [rxe_full_run] older_thread;
}

/// A new program cannot read the ring, and these bytes are proved to be on it.
fn unread_bytes_arrive(provider: Provider, step: &str) {
    let mut pair = Pair::upgraded(provider);
    assert_eq!(
        pair.on_tcp_during(|pair| _ = pair.client.run("send 3000")),
        0
    );
    pair.server
        .run(&format!("receive 1000 {step} receive 2000"));
    goes_on(provider, step, pair);
}

/// The parent goes on holding the socket, and its search began just before.
fn vfork_while_searching(provider: Provider) {
    let mut settings = provider.auto(V4);
    settings.push("RSOCKET_UPGRADE=eager".into());
    let mut pair = Pair::start(&settings, &settings).connect(V4);
    pair.run("ping 1 1", "pong 1 1 vfork-exec-and-hold");
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(6) {
        assert_eq!(pair.on_tcp_during(|pair| _ = pair.chat()), Pair::CHAT_BYTES);
    }
    let log = pair.server.program.output();
    let mut log = log
        .iter()
        .skip_while(|line| !line.contains("may have inherited it"));
    assert!(log.next().is_some(), "the log gives no reason");
    assert!(!log.any(|line| line.contains("upgraded")));
}

/// The kernel takes no command for the connection from that thread.
fn older_thread(provider: Provider) {
    let settings = provider.auto(V4);
    let mut pair = Pair::start(&settings, &settings);
    pair.client.run("park-thread setuid");
    let mut pair = pair.connect(V4);
    pair.upgrade(provider);
    pair.run("send 3000 shutdown-by-thread", "receive 3000 eof");
    pair.run("receive 3000 eof close", "send 3000 close");
}

/// The server takes `step` with bytes unread.
fn reader(provider: Provider, step: &str, other: Other) {
    let mut pair = Pair::upgraded(provider);
    if other == Busy {
        let steps = format!("receive {MIB} {step} receive {}", 2 * MIB);
        pair.run(&format!("send {}", 3 * MIB), &steps);
    } else {
        pair.client.run("send 30000");
        if other == Stopped {
            pair.client.program.signal(libc::SIGSTOP);
        }
        pair.server
            .run(&format!("receive 1000 {step} receive 29000"));
        pair.client.program.signal(libc::SIGCONT);
    }
    goes_on(provider, step, pair);
}

/// The client takes `step` between two writes.
fn writer(provider: Provider, step: &str, other: Other) {
    let mut pair = Pair::upgraded(provider);
    if other == Busy {
        let steps = format!("send {MIB} {step} send {}", 2 * MIB);
        pair.run(&steps, &format!("receive {}", 3 * MIB));
    } else {
        if other == Stopped {
            pair.server.program.signal(libc::SIGSTOP);
        }
        pair.client.run(&format!("send 15000 {step} send 15000"));
        pair.server.program.signal(libc::SIGCONT);
        pair.server.run("receive 30000");
    }
    goes_on(provider, step, pair);
}

/// The server takes `step` when it has read all that was sent.
fn between_messages(provider: Provider, step: &str, other: Other) {
    let mut pair = Pair::upgraded(provider);
    if other == Stopped {
        pair.client.program.signal(libc::SIGSTOP);
    }
    pair.server.run(step);
    pair.client.program.signal(libc::SIGCONT);
    goes_on(provider, step, pair);
}

/// After a fork one holder is left, so the connection must upgrade again.
fn goes_on(provider: Provider, step: &str, mut pair: Pair) {
    pair.chat();
    if step.starts_with("fork") {
        pair.upgrade(provider);
    }
    pair.exchange(MIB);
    pair.close();
}
