//! What a connection costs in system calls, wake-ups and processor time.

use crate::connection::{FOREVER, Steps};
use crate::lane::{PING, preloaded, upgraded_pair};
use crate::peer::this_program;
use crate::sleeper::{Block, while_asleep};
use libc::{EAGAIN, EPOLLIN, MSG_DONTWAIT};
use rsocket_tests::harness::Scratch;
use rsocket_tests::sys::process::usage;
use rsocket_tests::sys::{Epoll, Errno, Fd, WaitCall};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

pub const BURST_SENDER: &str = "--burst-sender";

const BURST: usize = 64;
const MESSAGES: usize = 100 * BURST;

/// Looking this path up marks both ends of the counted calls in the trace.
const TRACE_MARK: &str = "/nonexistent/trace-mark";

/// Sends in bursts and lets the reader catch up between them. However slow tracing or the machine
/// is, the ring then never fills, and calls that are made by the clock come once in a burst.
pub fn run_burst_sender() {
    let (client, server) = upgraded_pair();
    let received = AtomicUsize::new(0);
    let spin_on_recv = || {
        while received.load(Ordering::Relaxed) < MESSAGES * PING.len() {
            match server.recv(&mut [0; 256], MSG_DONTWAIT) {
                Err(Errno(EAGAIN)) => thread::yield_now(),
                result => _ = received.fetch_add(result.expect("recv"), Ordering::Relaxed),
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(spin_on_recv);
        assert!(!Path::new(TRACE_MARK).exists());
        for sent in 1..=MESSAGES {
            client.put(PING);
            while sent % BURST == 0 && received.load(Ordering::Relaxed) < sent * PING.len() {
                std::hint::spin_loop();
            }
        }
        assert!(!Path::new(TRACE_MARK).exists());
    });
}

pub fn sending_to_a_spinning_reader_makes_no_system_call_per_message() {
    let scratch = Scratch::create();
    // Without -f only the main thread, which is the sender, is traced.
    let mut strace = Command::new("strace");
    strace.arg("-o").arg(scratch.path().join("trace"));
    strace.arg(this_program().get_program()).arg(BURST_SENDER);
    expect!(strace.status().expect("strace is needed").code(), Some(0));

    let trace = scratch.read("trace");
    let sections: Vec<_> = trace.split(TRACE_MARK).collect();
    assert_eq!(sections.len(), 3, "the trace lacks its two marks");
    let calls: Vec<_> = sections[1].lines().collect();
    let allowed = if preloaded() {
        0..MESSAGES / 10
    } else {
        MESSAGES..2 * MESSAGES
    };
    let sample = calls[..calls.len().min(20)].join("\n");
    assert!(
        allowed.contains(&calls.len()),
        "{} calls for {MESSAGES} messages:\n{sample}",
        calls.len()
    );
}

/// Requires the process to rest for a second, then sends a byte through `socket`.
fn rest_then_send(socket: &Fd) {
    let before = usage();
    thread::sleep(Duration::from_secs(1));
    let after = usage();
    let wake_ups = after.times_slept - before.times_slept;
    let busy = after.processor_time - before.processor_time;
    assert!(wake_ups <= 5, "woke {wake_ups} times in an idle second");
    assert!(
        busy < Duration::from_millis(50),
        "ran for {busy:?} of an idle second"
    );
    socket.put("!");
}

fn idle_connection_sleeps(block: Block) {
    let (client, server) = upgraded_pair();
    expect!(
        while_asleep(|| block.until_input(&server), |_| rest_then_send(&client)),
        Ok(EPOLLIN)
    );
}

pub fn an_idle_connection_sleeps_in_recv() {
    idle_connection_sleeps(Block::InRecv);
}

pub fn an_idle_connection_sleeps_in_poll() {
    idle_connection_sleeps(Block::In(WaitCall::Poll));
}

pub fn a_hundred_idle_connections_sleep_in_epoll() {
    let pairs: Vec<_> = (0..100).map(|_| upgraded_pair()).collect();
    let set = Epoll::create();
    for (token, (_, server)) in (0..).zip(&pairs) {
        set.add(server, EPOLLIN, token).expect("EPOLL_CTL_ADD");
    }
    let woken = while_asleep(|| set.wait(100, FOREVER), |_| rest_then_send(&pairs[42].0));
    expect!(woken, Ok(vec![(42, EPOLLIN)]));
}
