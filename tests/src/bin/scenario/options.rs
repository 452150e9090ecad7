//! Socket options and queue lengths.

use std::time::Duration;

use libc::*;
use rsocket_tests::sys::{Fd, WaitCall};
use rsocket_tests::wait_until;

use crate::connection::{BRIEFLY, Listener, SOON, Steps, connect};
use crate::lane::{Lane, before_and_after_upgrade, upgraded_pair};
use crate::pattern::{KIB, pattern};
use crate::sleeper::while_asleep;
use crate::stages::{at_every_stage, ending_at_every_stage};
use crate::steps::MoreSteps;
use crate::transcript::{fails, text};
use crate::waiting::epoll::{expect_event, watching};

// The first byte of `struct tcp_info`.
const ESTABLISHED: u8 = 1;
const CLOSED: u8 = 7;
const CLOSE_WAIT: u8 = 8;

#[scenario(native)]
fn everyday_ones_keep_the_ring() {
    before_and_after_upgrade(|client, server| {
        for (level, name, value) in [
            (SOL_SOCKET, SO_KEEPALIVE, 1),
            (SOL_SOCKET, SO_SNDBUF, 65536),
            (SOL_SOCKET, SO_RCVBUF, 65536),
            (SOL_SOCKET, SO_RCVLOWAT, 1),
            (SOL_SOCKET, SO_PRIORITY, 1),
            (IPPROTO_TCP, TCP_KEEPIDLE, 300),
            (IPPROTO_TCP, TCP_KEEPINTVL, 30),
            (IPPROTO_TCP, TCP_KEEPCNT, 3),
            (IPPROTO_TCP, TCP_USER_TIMEOUT, 60_000),
            (IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16384),
            (IPPROTO_TCP, TCP_CORK, 1),
            (IPPROTO_TCP, TCP_CORK, 0),
            (IPPROTO_IP, IP_TOS, 0x10),
        ] {
            expect!(client.setsockopt(level, name, value), Ok(()));
            observe!(client.getsockopt(level, name)).expect("getsockopt");
        }
        // Every kernel has Reno, and lets any user choose it.
        expect!(
            client.setsockopt(IPPROTO_TCP, TCP_CONGESTION, *b"reno"),
            Ok(())
        );
        expect!(
            client.option_bytes(IPPROTO_TCP, TCP_CONGESTION),
            Ok(*b"reno\0")
        );
        Lane::Ring.prove(client, server);
    });
}

#[scenario(native)]
fn a_refused_one_changes_nothing() {
    at_every_stage(|client, server| {
        expect!(client.setsockopt(IPPROTO_TCP, 9999, 1), fails(ENOPROTOOPT));
        expect!(
            client.setsockopt(SOL_SOCKET, SO_RCVLOWAT, 8_u8),
            fails(EINVAL)
        );
        expect!(
            client.setsockopt(SOL_SOCKET, SO_SNDLOWAT, 8),
            fails(ENOPROTOOPT)
        );
        expect!(client.setsockopt(SOL_SOCKET, SO_RCVTIMEO, 1), fails(EINVAL));
        server.put("!");
        client.take("!");
    });
}

#[scenario(native, c_api)]
fn the_socket_describes_itself_as_tcp() {
    at_every_stage(|client, _| {
        let names = [SO_TYPE, SO_DOMAIN, SO_PROTOCOL, SO_ACCEPTCONN, SO_ERROR];
        expect!(
            names.map(|name| client.getsockopt(SOL_SOCKET, name)),
            [SOCK_STREAM, AF_INET, IPPROTO_TCP, 0, 0].map(Ok)
        );
        let peer = client.getpeername().expect("getpeername");
        expect!(client.connect(peer), fails(EISCONN));
        expect!(client.listen(), fails(EINVAL));
        expect!(client.accept().map(drop), fails(EINVAL));
        client.put("still here");
    });
}

#[scenario]
fn tcp_info_follows_the_connections_state() {
    ending_at_every_stage(|client, server| {
        let state = || server.option_bytes(IPPROTO_TCP, TCP_INFO);
        expect!(state(), Ok([ESTABLISHED]));
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(server.recv_text(1, 0), text(""));
        expect!(state(), Ok([CLOSE_WAIT]));
        expect!(server.shutdown(SHUT_WR), Ok(()));
        wait_until("the connection closes", || state() == Ok([CLOSED]));
    });
}

#[scenario(native, c_api)]
fn corked_bytes_arrive_when_the_cork_is_pulled_or_by_themselves() {
    before_and_after_upgrade(|client, server| {
        let cork = |on: c_int| expect!(client.setsockopt(IPPROTO_TCP, TCP_CORK, on), Ok(()));
        cork(1);
        client.put("head ");
        client.put("body");
        cork(0);
        server.take("head body");
        cork(1);
        client.put("forgotten");
        server.take("forgotten");
    });
}

#[scenario(native, c_api)]
fn corked_bytes_stay_in_order_across_the_upgrade() {
    at_every_stage(|client, server| {
        expect!(client.setsockopt(IPPROTO_TCP, TCP_CORK, 1), Ok(()));
        for byte in pattern(0, 8).chunks(1) {
            client.put(byte);
            server.put(byte);
            client.take(byte);
        }
        expect!(client.setsockopt(IPPROTO_TCP, TCP_CORK, 0), Ok(()));
        server.take(pattern(0, 8));
    });
}

#[scenario]
fn the_output_queue_empties_when_the_peer_has_the_bytes() {
    before_and_after_upgrade(|client, server| {
        client.deliver(server, "unread");
        wait_until("SIOCOUTQ gives 0", || client.siocoutq() == Ok(0));
        server.take("unread");
    });
    let (client, server) = upgraded_pair();
    let sent = client.fill();
    let queued = client.siocoutq().expect("SIOCOUTQ");
    assert!((1..sent).contains(&queued), "{queued} of {sent} are queued");
    wait_until("each byte counts at one end", || {
        Ok(sent)
            == client
                .siocoutq()
                .and_then(|queued| Ok(queued + server.fionread()?))
    });
    server.drain(sent);
    wait_until("SIOCOUTQ gives 0", || client.siocoutq() == Ok(0));
}

#[scenario(native)]
fn fionread_counts_neither_end_of_file_nor_a_reset() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "unread");
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(
            WaitCall::Poll.wait_for(&server, EPOLLRDHUP, SOON),
            Ok(EPOLLRDHUP)
        );
        expect!(server.fionread(), Ok(6));
        server.take("un");
        client.set_linger(0);
        drop(client);
        server.await_reset();
        expect!(server.fionread(), Ok(4));
    });
}

fn set_low_water_mark(socket: &Fd, bytes: c_int) {
    expect!(socket.setsockopt(SOL_SOCKET, SO_RCVLOWAT, bytes), Ok(()));
}

#[scenario(native)]
fn a_low_water_mark_keeps_tcp_until_it_is_lifted() {
    let listener = Listener::open();
    set_low_water_mark(&listener.socket, 4);
    let (client, server) = (connect(listener.address), listener.accept());
    for _ in 0..2 {
        Lane::Tcp.prove(&client, &server);
        set_low_water_mark(&server, 1);
        Lane::Ring.prove(&client, &server);
        set_low_water_mark(&server, 4);
    }
}

#[scenario(native)]
fn a_low_water_mark_counts_bytes_from_before_it_was_set() {
    for call in [WaitCall::Poll, WaitCall::Select, WaitCall::EpollWait] {
        let (client, server) = upgraded_pair();
        client.deliver(&server, "half");
        set_low_water_mark(&server, 8);
        expect!(call.wait_for(&server, EPOLLIN, BRIEFLY), Ok(0));
        let wait = || call.wait_for(&server, EPOLLIN, SOON);
        expect!(while_asleep(wait, |_| client.put("full")), Ok(EPOLLIN));
        expect!(server.recv_text(16, 0), text("halffull"));
    }
}

#[scenario(native)]
fn a_low_water_mark_holds_back_recv_of_bytes_from_before_it_was_set() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "half");
    set_low_water_mark(&server, 8);
    let received = while_asleep(|| server.recv_text(16, 0), |_| client.put(" and more"));
    expect!(received, text("half and more"));
}

#[scenario(native)]
fn lowering_a_low_water_mark_wakes_a_registration() {
    let (client, server) = upgraded_pair();
    let set = watching(&server, EPOLLIN);
    client.deliver(&server, "half");
    set_low_water_mark(&server, 8);
    expect!(set.wait(1, BRIEFLY), Ok(vec![]));
    set_low_water_mark(&server, 4);
    expect_event(&set, EPOLLIN);
}

#[scenario(native)]
fn a_low_water_mark_yields_to_a_short_buffer_a_timeout_and_end_of_file() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "short");
    set_low_water_mark(&server, 8);
    expect!(server.recv_text(2, 0), text("sh"));
    server.set_timeout(SO_RCVTIMEO, Duration::from_millis(10));
    expect!(server.recv_text(16, 0), text("ort"));
    expect!(server.recv_text(16, 0), fails(EAGAIN));
    server.set_timeout(SO_RCVTIMEO, Duration::ZERO);
    client.deliver(&server, "end");
    drop(client);
    expect!(WaitCall::Poll.wait_for(&server, EPOLLIN, SOON), Ok(EPOLLIN));
    expect!(server.recv_text(16, 0), text("end"));
}

#[scenario(native, c_api)]
fn a_lingering_close_delivers_everything() {
    for length in [100, 32 * KIB] {
        let (client, server) = upgraded_pair();
        client.set_linger(20);
        client.put(pattern(0, length));
        drop(client);
        server.take(pattern(0, length));
        expect!(server.recv_text(1, 0), text(""));
    }
}

#[scenario]
fn a_lingering_close_waits_for_a_slow_reader() {
    let (client, server) = upgraded_pair();
    let sent = client.fill();
    client.set_linger(20);
    while_asleep(|| drop(client), |_| server.drain(sent));
    expect!(server.recv_text(1, 0), text(""));
}

#[scenario(native, c_api, nic_sample)]
fn so_error_takes_a_reset_once_and_leaves_the_bytes() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "unread");
        client.set_linger(0);
        drop(client);
        server.await_reset();
        expect!(server.getsockopt(SOL_SOCKET, SO_ERROR), Ok(ECONNRESET));
        expect!(server.getsockopt(SOL_SOCKET, SO_ERROR), Ok(0));
        expect!(server.recv_text(16, 0), text("unread"));
        expect!(server.recv_text(16, 0), text(""));
        expect!(server.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
        expect!(server.shutdown(SHUT_WR), fails(ENOTCONN));
    });
}
