//! What a connection costs in system calls, wake-ups and processor time.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use libc::{EAGAIN, EPOLLIN, MSG_DONTWAIT};
use rsocket_tests::harness::Scratch;
use rsocket_tests::sys::process::usage;
use rsocket_tests::sys::{Epoll, Errno, Fd, RecvCall, SendCall, WaitCall};

use crate::connection::{FOREVER, Listener, Steps, connect};
use crate::lane::{PING, preloaded, round_trip, upgraded_pair};
use crate::peer::this_program;
use crate::sleeper::{Block, while_asleep};
use crate::stages::scaled;

pub const BURST_SENDER: &str = "--burst-sender";
pub const SHORT_CONNECTIONS: &str = "--short-connections";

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

/// The system calls that the main thread of this program makes between its marks, as `role`.
fn traced(role: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Vec<String> {
    let scratch = Scratch::create();
    let mut strace = Command::new("strace");
    strace.arg("-o").arg(scratch.path().join("trace"));
    strace.arg(this_program().get_program()).arg(role);
    let ended = adjust(&mut strace).status().expect("strace is needed");
    expect!(ended.code(), Some(0));

    let trace = scratch.read("trace");
    let sections: Vec<_> = trace.split(TRACE_MARK).collect();
    assert_eq!(sections.len(), 3, "the trace lacks its two marks");
    sections[1].lines().map(String::from).collect()
}

/// Serves one request on each of many connections, and uses a pipe, beside an upgraded pair.
pub fn run_short_connections() {
    let (_bystanders, listener) = (upgraded_pair(), Listener::open());
    let (reader, writer) = Fd::pipe();
    assert!(!Path::new(TRACE_MARK).exists());
    for clients in [1, 10, 100] {
        let clients: Vec<_> = (0..clients).map(|_| connect(listener.address)).collect();
        for client in clients {
            round_trip(&client, &listener.accept());
            assert_eq!(writer.send_by(SendCall::Write, b"!"), Ok(1));
            assert_eq!(WaitCall::Poll.wait_for(&reader, EPOLLIN, 0), Ok(EPOLLIN));
            assert_eq!(reader.recv_by(RecvCall::Read, &mut [0]), Ok(1));
        }
    }
    assert!(!Path::new(TRACE_MARK).exists());
}

#[scenario]
fn short_connections_and_pipes_add_at_most_one_system_call_for_each_close() {
    let alone = traced(SHORT_CONNECTIONS, |strace| strace.env_remove("LD_PRELOAD"));
    let calls = traced(SHORT_CONNECTIONS, |strace| {
        strace.env_remove("RSOCKET_UPGRADE")
    });
    let closes = alone.iter().filter(|call| call.starts_with("close("));
    assert!(
        calls.len() <= alone.len() + closes.count() + 1,
        "{} calls, against {} alone:\n{}",
        calls.len(),
        alone.len(),
        calls[..40].join("\n")
    );
}

#[scenario(alone, not_on_nic = "each post on Soft-RoCE is a system call")]
fn sending_to_a_spinning_reader_makes_no_system_call_per_message() {
    let calls = traced(BURST_SENDER, |strace| strace);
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

#[scenario(alone)]
fn an_idle_connection_sleeps_in_recv() {
    idle_connection_sleeps(Block::InRecv);
}

#[scenario(alone, nic_sample)]
fn an_idle_connection_sleeps_in_poll() {
    idle_connection_sleeps(Block::In(WaitCall::Poll));
}

#[scenario(alone)]
fn a_hundred_idle_connections_sleep_in_epoll() {
    let pairs: Vec<_> = (0..scaled(100, 10)).map(|_| upgraded_pair()).collect();
    let set = Epoll::create();
    for (token, (_, server)) in (0..).zip(&pairs) {
        set.add(server, EPOLLIN, token).expect("EPOLL_CTL_ADD");
    }
    let woken = while_asleep(|| set.wait(100, FOREVER), |_| rest_then_send(&pairs[7].0));
    expect!(woken, Ok(vec![(7, EPOLLIN)]));
}
