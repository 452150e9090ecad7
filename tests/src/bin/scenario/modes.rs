//! Blocking modes, options, and how much a socket holds.

use std::time::{Duration, Instant};

use libc::*;
use rsocket_tests::sys::{Fd, RecvCall, WaitCall};
use rsocket_tests::wait_until;

use crate::connection::{BRIEFLY, Listener, SOON, Steps, connect, fresh_pair};
use crate::lane::{Lane, before_and_after_upgrade, upgraded_pair};
use crate::pattern::{KIB, pattern};
use crate::sleeper::while_asleep;
use crate::transcript::{fails, text};

const TIMEOUT: Duration = Duration::from_millis(50);

fn expect_nonblocking(socket: &Fd) {
    expect!(
        socket.fcntl(F_GETFL, 0).map(|flags| flags & O_NONBLOCK),
        Ok(O_NONBLOCK)
    );
    expect!(
        RecvCall::ALL.map(|call| socket.recv_by(call, &mut [0; 8])),
        [fails(EAGAIN); 12]
    );
}

fn expect_blocking(socket: &Fd, peer: &Fd) {
    expect!(
        while_asleep(|| socket.recv_text(8, 0), |_| peer.put("late")),
        text("late")
    );
}

#[scenario(native)]
fn fcntl_and_ioctl_switch_blocking() {
    before_and_after_upgrade(|client, server| {
        server.set_status_flag(O_NONBLOCK, true);
        expect_nonblocking(server);
        expect!(server.fionbio(false), Ok(()));
        expect_blocking(server, client);
        expect!(server.fionbio(true), Ok(()));
        expect_nonblocking(server);
        // The mode belongs to the socket, not to the descriptor.
        server
            .dup()
            .expect("dup")
            .set_status_flag(O_NONBLOCK, false);
        expect_blocking(server, client);
    });
}

#[scenario(native, c_api)]
fn dontwait_lasts_for_one_call() {
    before_and_after_upgrade(|client, server| {
        expect!(server.recv_text(8, MSG_DONTWAIT), fails(EAGAIN));
        expect_blocking(server, client);
    });
}

#[scenario(native, c_api)]
fn accept4_sets_the_mode_from_the_start() {
    let listener = Listener::open();
    let client = connect(listener.address);
    let server = listener.socket.accept4(SOCK_NONBLOCK).expect("accept4");
    Lane::Ring.prove_by(&client, || {
        client.put("ping");
        assert_eq!(WaitCall::Poll.wait_for(&server, EPOLLIN, SOON), Ok(EPOLLIN));
        server.take("ping");
        server.put("pong");
        client.take("pong");
    });
    expect_nonblocking(&server);
}

#[scenario(native, nic_sample)]
fn fionread_counts_unread_bytes() {
    before_and_after_upgrade(|client, server| {
        expect!(server.fionread(), Ok(0));
        client.put(pattern(0, 100));
        expect!(WaitCall::Poll.wait_for(server, EPOLLIN, SOON), Ok(EPOLLIN));
        expect!(server.fionread(), Ok(100));
        server.take(pattern(0, 40));
        expect!(server.fionread(), Ok(60));
    });
}

#[scenario(native, c_api)]
fn a_receive_timeout_ends_the_wait() {
    before_and_after_upgrade(|client, server| {
        server.set_timeout(SO_RCVTIMEO, TIMEOUT);
        let start = Instant::now();
        expect!(server.recv_text(8, 0), fails(EAGAIN));
        // The kernel counts in ticks, so it may be one early.
        assert!(
            start.elapsed() >= TIMEOUT / 2,
            "gave up after {:?}",
            start.elapsed()
        );
        client.deliver(server, "part");
        expect!(server.recv_text(8, MSG_WAITALL), text("part"));
        server.set_timeout(SO_RCVTIMEO, Duration::ZERO);
        expect_blocking(server, client);
    });
}

#[scenario(native)]
fn a_receive_timeout_ends_an_empty_recv() {
    before_and_after_upgrade(|_, server| {
        server.set_timeout(SO_RCVTIMEO, TIMEOUT);
        observe!(server.recv(&mut [], 0)).ok();
        expect!(server.recv(&mut [], MSG_DONTWAIT), fails(EAGAIN));
    });
}

#[scenario(native, c_api)]
fn an_accepted_socket_inherits_the_listeners_timeout() {
    let listener = Listener::open();
    listener
        .socket
        .set_timeout(SO_RCVTIMEO, Duration::from_millis(500));
    let (client, server) = (connect(listener.address), listener.accept());
    Lane::Ring.prove(&client, &server);
    expect!(server.recv_text(8, 0), fails(EAGAIN));
}

#[scenario(native, c_api)]
fn a_send_timeout_ends_the_wait() {
    let (client, _server) = upgraded_pair();
    client.fill();
    client.set_timeout(SO_SNDTIMEO, TIMEOUT);
    let mut sends = (0..100).map(|_| client.send(pattern(0, 64 * KIB), 0));
    expect!(sends.find(Result::is_err), Some(fails(EAGAIN)));
}

#[scenario(native)]
fn a_low_water_mark_delays_readiness_and_recv() {
    let (client, server) = upgraded_pair();
    expect!(server.setsockopt(SOL_SOCKET, SO_RCVLOWAT, 8), Ok(()));
    for call in WaitCall::ALL {
        client.deliver(&server, "half");
        expect!(call.wait_for(&server, EPOLLIN, BRIEFLY), Ok(0));
        client.put("full");
        expect!(call.wait_for(&server, EPOLLIN, SOON), Ok(EPOLLIN));
        server.take("halffull");
    }
    client.deliver(&server, "half");
    let received = while_asleep(|| server.recv_text(16, 0), |_| client.put(" and the rest"));
    expect!(received, text("half and the res"));
    expect!(server.recv_text(16, MSG_DONTWAIT), text("t"));
}

#[scenario]
fn both_ends_write_a_mebibyte_before_either_reads() {
    let (client, server) = upgraded_pair();
    let ends = [&client, &server];
    let pieces = || (0..16).map(|index| pattern(index * 64 * KIB, 64 * KIB));
    ends.iter()
        .for_each(|end| pieces().for_each(|piece| end.put(piece)));
    ends.iter()
        .for_each(|end| pieces().for_each(|piece| end.take(piece)));
    Lane::Ring.prove(&client, &server);
}

#[scenario(native, c_api)]
fn fifty_thousand_one_byte_writes_fit_unread() {
    let (client, server) = upgraded_pair();
    let bytes = pattern(0, 50_000);
    bytes.chunks(1).for_each(|byte| client.put(byte));
    wait_until("FIONREAD counts both lanes", || {
        server.fionread() == Ok(bytes.len())
    });
    let mut peeked = vec![0; bytes.len()];
    expect!(server.recv(&mut peeked, MSG_PEEK), Ok(bytes.len()));
    assert!(peeked == bytes, "MSG_PEEK gave wrong bytes");
    server.take(bytes);
    Lane::Ring.prove(&client, &server);
}

#[scenario(native, c_api)]
fn ten_thousand_requests_wait_for_a_server_that_is_not_reading() {
    const SIZE: usize = 24;
    for make in [fresh_pair, upgraded_pair] {
        let (client, server) = make();
        let requests = || pattern(0, 10_000 * SIZE).chunks(SIZE);
        requests().for_each(|request| client.put(request));
        for request in requests() {
            server.take(request);
            server.put(request);
        }
        requests().for_each(|reply| client.take(reply));
        Lane::Ring.prove(&client, &server);
    }
}
