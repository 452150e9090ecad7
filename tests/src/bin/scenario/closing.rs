//! A close or a shutdown while another thread is in a call on the same socket.

use std::mem::ManuallyDrop;
use std::sync::Barrier;
use std::thread;

use libc::*;
use rsocket_tests::sys::{Fd, RecvCall, SendCall};

use crate::connection::{Listener, Steps, connect, fresh_pair};
use crate::lane::{Lane, PING, upgraded_pair};
use crate::pattern::{KIB, pattern};
use crate::peer::{echo, stop_echo};
use crate::sleeper::{wait_until_asleep, while_asleep};
use crate::transcript::{fails, text};

/// Runs `call` on a descriptor that is closed under it, and then `wake`.
fn closed_under<T: Send>(socket: Fd, call: impl FnOnce(&Fd) -> T + Send, wake: impl FnOnce()) -> T {
    let number = ManuallyDrop::new(Fd::inherited(socket.number()));
    let close = |thread| {
        drop(socket);
        wait_until_asleep(thread);
        wake();
    };
    while_asleep(|| call(&number), close)
}

fn before_and_after(body: impl Fn(Fd, Fd)) {
    for make in [fresh_pair, upgraded_pair] {
        let (client, server) = make();
        body(client, server);
    }
}

#[scenario(native)]
fn a_blocked_recv_keeps_the_connection_open() {
    before_and_after(|client, server| {
        let send = || {
            expect!(client.recv_text(8, MSG_DONTWAIT), fails(EAGAIN));
            client.put("late");
        };
        let received = closed_under(server, |server| server.recv_text(8, 0), send);
        expect!(received, text("late"));
        expect!(client.recv_text(8, 0), text(""));
    });
}

#[scenario(native)]
fn a_blocked_recv_keeps_what_it_has_and_waits_for_all() {
    before_and_after(|client, server| {
        client.deliver(&server, "half");
        let recv_all = |server: &Fd| server.recv_text(8, MSG_WAITALL);
        let received = closed_under(server, recv_all, || client.put("full"));
        expect!(received, text("halffull"));
    });
}

#[scenario(native, nic_sample)]
fn a_blocked_recv_sees_the_peer_close() {
    before_and_after(|client, server| {
        let received = closed_under(server, |server| server.recv_text(8, 0), || drop(client));
        expect!(received, text(""));
    });
}

#[scenario(native)]
fn a_blocked_recv_never_reads_its_fds_next_owner() {
    before_and_after(|client, server| {
        let (number, (reader, writer)) = (server.number(), Fd::pipe());
        let mut successor = None;
        let reuse_then_send = || {
            successor = reader.dup_by_fcntl(F_DUPFD, number).ok();
            expect!(writer.send_by(SendCall::Write, b"piped"), Ok(5));
            client.put("late");
        };
        let received = closed_under(server, |server| server.recv_text(8, 0), reuse_then_send);
        expect!(received, text("late"));
        let successor = successor.expect("F_DUPFD");
        expect!(successor.number(), number);
        expect!(successor.recv_by(RecvCall::Read, &mut [0; 8]), Ok(5));
    });
}

#[scenario(native)]
fn a_blocked_recv_outlasts_dup2_onto_its_fd() {
    before_and_after(|client, server| {
        let replace_then_send = |thread| {
            Fd::pipe().0.dup2(server.number()).expect("dup2").leak();
            wait_until_asleep(thread);
            client.put("late");
        };
        let received = while_asleep(|| server.recv_text(8, 0), replace_then_send);
        expect!(received, text("late"));
        expect!(client.recv_text(8, 0), text(""));
    });
}

#[scenario(native)]
fn a_blocked_send_finishes_before_end_of_file() {
    let (client, server) = upgraded_pair();
    let (unread, last) = (client.fill(), pattern(0, 1000 * KIB));
    let read_all = || {
        server.drain(unread);
        server.take(last);
    };
    let sent = closed_under(client, |client| client.send(last, 0), read_all);
    expect!(sent, Ok(last.len()));
    expect!(server.recv_text(8, 0), text(""));
}

#[scenario(native, c_api)]
fn shutdown_ends_a_blocked_send() {
    let (client, server) = upgraded_pair();
    let (unread, last) = (client.fill(), pattern(0, 1000 * KIB));
    let shut = |_| client.shutdown(SHUT_WR).expect("shutdown");
    // Whether some of it still fitted depends on how the kernel counts its buffers.
    let sent = while_asleep(|| client.send(last, MSG_NOSIGNAL), shut);
    assert!(
        sent == fails(EPIPE) || sent.is_ok_and(|sent| sent < last.len()),
        "{sent:?}"
    );
    server.drain(unread);
    server.take(&last[..sent.unwrap_or(0)]);
    expect!(server.recv_text(8, 0), text(""));
}

/// Each round takes more round trips than the last, so closes meet every step of the upgrade.
#[scenario(native, c_api)]
fn eight_threads_close_as_their_server_does() {
    const THREADS: usize = 8;
    let listener = Listener::open();
    for round in 0..10 {
        let pairs = (0..THREADS).map(|_| (connect(listener.address), listener.accept()));
        let together = &Barrier::new(2 * THREADS);
        thread::scope(|scope| {
            for (thread, (client, server)) in pairs.enumerate() {
                scope.spawn(move || {
                    echo(&server);
                    together.wait();
                });
                scope.spawn(move || {
                    for _ in 0..round * THREADS + thread {
                        client.put(PING);
                        client.take(PING);
                    }
                    stop_echo(&client);
                    together.wait();
                    drop(client);
                });
            }
        });
    }
    Lane::Ring.prove(&connect(listener.address), &listener.accept());
}
