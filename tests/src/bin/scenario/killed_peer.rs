//! A peer that is killed with SIGKILL gives what it gives on TCP, never a hang.

use std::os::unix::process::ExitStatusExt;
use std::thread;

use libc::{EAGAIN, ECONNRESET, EPIPE, MSG_DONTWAIT, MSG_NOSIGNAL};
use rsocket_tests::sys::process::Forked;
use rsocket_tests::sys::{Errno, Fd, Result, WaitCall};
use rsocket_tests::wait_until;

use crate::connection::Steps;
use crate::lane::Lane;
use crate::peer::{echo, forked_client, stop_echo};
use crate::sleeper::{Block, while_asleep};
use crate::transcript::{fails, text};

/// An upgraded connection to a process that sends `last_words` and then reads no more.
fn connect_to_victim(last_words: &str) -> (Fd, Forked) {
    let (socket, victim) = forked_client(|socket| {
        echo(&socket);
        socket.put(last_words);
        loop {
            thread::park();
        }
    });
    Lane::Ring.prove_with_echo(&socket);
    stop_echo(&socket);
    wait_until("the last words arrive", || {
        socket.fionread() == Ok(last_words.len())
    });
    (socket, victim)
}

fn kill(victim: Forked) {
    victim.kill();
    assert_eq!(victim.wait().signal(), Some(libc::SIGKILL));
}

fn wakes_the_survivor(block: Block) {
    for (unread, ending) in [("", text("")), ("unread", fails(ECONNRESET))] {
        let (socket, victim) = connect_to_victim("");
        socket.put(unread);
        let wait_then_recv = || {
            if let Block::In(_) = block {
                observe!(block.until_ending(&socket)).expect("the wait");
            }
            socket.recv_text(16, 0)
        };
        expect!(while_asleep(wait_then_recv, |_| kill(victim)), ending);
        expect!(socket.recv_text(16, 0), text(""));
    }
}

#[scenario(
    native,
    c_api,
    not_on_nic = "a killed peer gives a reset on a NIC, which two_hosts tests"
)]
fn wakes_a_survivor_in_recv() {
    wakes_the_survivor(Block::InRecv);
}

#[scenario(
    native,
    c_api,
    not_on_nic = "a killed peer gives a reset on a NIC, which two_hosts tests"
)]
fn wakes_a_survivor_in_poll() {
    wakes_the_survivor(Block::In(WaitCall::Poll));
}

#[scenario(
    native,
    c_api,
    not_on_nic = "a killed peer gives a reset on a NIC, which two_hosts tests"
)]
fn wakes_a_survivor_in_select() {
    wakes_the_survivor(Block::In(WaitCall::Select));
}

#[scenario(
    native,
    c_api,
    not_on_nic = "a killed peer gives a reset on a NIC, which two_hosts tests"
)]
fn wakes_a_survivor_in_epoll() {
    wakes_the_survivor(Block::In(WaitCall::EpollWait));
}

#[scenario(native, c_api)]
fn fails_a_blocked_sender() {
    let (socket, victim) = connect_to_victim("");
    socket.fill();
    let send_until_failure = || loop {
        if let Err(error) = socket.send(&[0; 1 << 16], MSG_NOSIGNAL) {
            break error;
        }
    };
    expect!(
        while_asleep(send_until_failure, |_| kill(victim)),
        Errno(ECONNRESET)
    );
    expect!(socket.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
}

#[scenario(native, c_api, nic_sample)]
fn fails_a_sender_that_never_waits() {
    let (socket, victim) = connect_to_victim("");
    socket.put("unread");
    kill(victim);
    let mut sent = Ok(0);
    // A byte a millisecond would take minutes to fill a ring.
    wait_until("a send fails", || {
        sent = socket.send(b"x", MSG_NOSIGNAL);
        sent.is_err()
    });
    expect!(sent, fails(ECONNRESET));
    expect!(socket.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
}

fn recv_without_waiting(socket: &Fd) -> Result<String> {
    let mut received = fails(EAGAIN);
    wait_until("recv has an answer", || {
        received = socket.recv_text(16, MSG_DONTWAIT);
        received != fails(EAGAIN)
    });
    received
}

#[scenario(
    native,
    c_api,
    not_on_nic = "a killed peer gives a reset on a NIC, which two_hosts tests"
)]
fn leaves_its_last_words_to_a_reader_that_never_waits() {
    let (socket, victim) = connect_to_victim("last words");
    kill(victim);
    expect!(recv_without_waiting(&socket), text("last words"));
    expect!(recv_without_waiting(&socket), text(""));
}
