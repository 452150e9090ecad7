//! A stream stays exact when its socket passes to a process that cannot use the device's queues.

use self::Other::{Busy, Idle, Stopped};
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
        reading_from_a_stopped_peer [kernel_tcp_full_run, ibverbs_full_run, rxe] reader Stopped;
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
        with_nothing_unread [ibverbs_full_run, rxe_full_run] between_messages Idle;
        with_nothing_unread_from_a_stopped_peer [ibverbs_full_run, rxe_full_run] between_messages Stopped;
        reading [kernel_tcp_full_run, ibverbs, rxe_full_run] reader Busy;
        reading_from_an_idle_peer [ibverbs_full_run, rxe_full_run] reader Idle;
        writing [ibverbs_full_run, rxe_full_run] writer Busy;
        writing_to_an_idle_peer [ibverbs_full_run, rxe_full_run] writer Idle;
    }
    a_vfork_childs_program_goes_on "vfork-exec" {
        with_nothing_unread [ibverbs_full_run, rxe_full_run] between_messages Idle;
        reading [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] reader Busy;
        reading_from_an_idle_peer [ibverbs_full_run, rxe_full_run] reader Idle;
        writing [ibverbs_full_run, rxe] writer Busy;
        writing_to_an_idle_peer [ibverbs_full_run, rxe_full_run] writer Idle;
    }
    another_user_goes_on "setuid" {
        reading [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] reader Busy;
        writing [ibverbs_full_run, rxe_full_run] writer Busy;
    }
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
    goes_on(pair);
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
    goes_on(pair);
}

/// The server takes `step` when it has read all that was sent.
fn between_messages(provider: Provider, step: &str, other: Other) {
    let mut pair = Pair::upgraded(provider);
    if other == Stopped {
        pair.client.program.signal(libc::SIGSTOP);
    }
    pair.server.run(step);
    pair.client.program.signal(libc::SIGCONT);
    goes_on(pair);
}

fn goes_on(mut pair: Pair) {
    pair.chat();
    pair.exchange(MIB);
    pair.close();
}
