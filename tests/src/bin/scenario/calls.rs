//! The calls that move data, and their flags.

use libc::{EAGAIN, EPOLLIN, MSG_DONTWAIT, MSG_MORE, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use rsocket_tests::Random;
use rsocket_tests::sys::{Errno, RecvCall, SendCall, WaitCall};

use crate::connection::{SOON, Steps, fresh_pair};
use crate::lane::{Lane, PING, before_and_after_upgrade, prove_share};
use crate::pattern::{MIB, pattern};
use crate::peer::{echo, forked_client};
use crate::sleeper::while_asleep;
use crate::stages::{at_every_stage, scaled};
use crate::transcript::{fails, text};

#[scenario(native, c_api, nic_sample)]
fn every_send_call_reaches_every_recv_call() {
    before_and_after_upgrade(|client, server| {
        for send in SendCall::ALL {
            for recv in RecvCall::ALL {
                let message = format!("{send:?} to {recv:?}");
                let mut buffer = [0; 40];
                println!("{message}");
                expect!(client.send_by(send, message.as_bytes()), Ok(message.len()));
                expect!(server.recv_by(recv, &mut buffer), Ok(message.len()));
                assert!(
                    buffer.starts_with(message.as_bytes()),
                    "{}",
                    buffer.escape_ascii()
                );
            }
        }
    });
}

#[scenario(native)]
fn empty_buffers_move_nothing() {
    at_every_stage(|client, server| {
        expect!(
            SendCall::ALL.map(|call| client.send_by(call, b"")),
            [Ok(0); 9]
        );
        expect!(server.recv_text(16, MSG_DONTWAIT), fails(EAGAIN));
        expect!(server.recv_by(RecvCall::Read, &mut []), Ok(0));
        client.deliver(server, "kept");
        expect!(
            RecvCall::ALL.map(|call| server.recv_by(call, &mut [])),
            [Ok(0); 12]
        );
        expect!(server.recv_text(16, 0), text("kept"));
    });
}

#[scenario(native)]
fn message_batches_cut_the_stream_by_their_buffers() {
    at_every_stage(|client, server| {
        let mut buffer = [b'.'; 16];
        expect!(
            client.sendmmsg(&[b"abc", b"defgh", b"ij"]),
            Ok(vec![3, 5, 2])
        );
        expect!(
            server.recv_text(10, MSG_PEEK | MSG_WAITALL),
            text("abcdefghij")
        );
        expect!(
            server.recvmmsg(&mut buffer, 4, libc::MSG_WAITFORONE),
            Ok(vec![4, 4, 2])
        );
        expect!(&buffer, b"abcdefghij......");
        expect!(server.recvmmsg(&mut buffer, 4, MSG_DONTWAIT), fails(EAGAIN));
    });
}

#[scenario(native, c_api)]
fn peek_leaves_the_bytes_unread() {
    at_every_stage(|client, server| {
        client.deliver(server, "one ");
        client.deliver(server, "two");
        expect!(server.recv_text(2, MSG_PEEK), text("on"));
        expect!(server.recv_text(16, MSG_PEEK), text("one two"));
        expect!(server.recv_text(5, 0), text("one t"));
        expect!(server.recv_text(16, MSG_PEEK), text("wo"));
        expect!(server.recv_text(16, 0), text("wo"));
        expect!(server.recv_text(16, MSG_PEEK | MSG_DONTWAIT), fails(EAGAIN));
    });
}

#[scenario(native, c_api)]
fn waitall_waits_for_the_rest_or_the_end() {
    before_and_after_upgrade(|client, server| {
        let recv_eight = || server.recv_text(8, MSG_WAITALL);
        client.deliver(server, "half");
        expect!(
            while_asleep(recv_eight, |_| client.put("fullmore")),
            text("halffull")
        );
        expect!(
            server.recv_text(8, MSG_WAITALL | MSG_DONTWAIT),
            text("more")
        );
        client.deliver(server, "end");
        let finish = |_| client.shutdown(libc::SHUT_WR).expect("shutdown");
        expect!(while_asleep(recv_eight, finish), text("end"));
    });
}

#[scenario(native)]
fn trunc_discards_without_copying() {
    at_every_stage(|client, server| {
        let mut buffer = *b"....";
        client.deliver(server, "dropkept");
        expect!(server.recv(&mut buffer, MSG_TRUNC), Ok(4));
        expect!(&buffer, b"....");
        expect!(server.recv_text(16, 0), text("kept"));
    });
}

#[scenario(native, c_api)]
fn more_joins_the_next_send() {
    at_every_stage(|client, server| {
        expect!(client.send(b"head ", MSG_MORE), Ok(5));
        client.put("body");
        expect!(server.recv_text(9, MSG_WAITALL), text("head body"));
    });
}

/// Programs do rely on this, and the sizes walk over the ring's end many times.
#[scenario(native, c_api)]
fn small_writes_arrive_whole() {
    let (server, client) = forked_client(|socket| echo(&socket));
    Lane::Ring.prove_with_echo(&server);
    let mut random = Random(0);
    let (before, mut total) = (server.tcp_bytes_written(), 0);
    while total < scaled(4 * MIB, MIB / 4) {
        let (message, mut buffer) = (pattern(total, 1 + random.below(1400)), [0; 2048]);
        assert_eq!(
            server.send_by(random.choose(&SendCall::ALL), message),
            Ok(message.len())
        );
        assert_eq!(
            server.recv(&mut buffer, 0),
            Ok(message.len()),
            "after {total} bytes"
        );
        assert!(buffer.starts_with(message), "wrong bytes after {total}");
        total += message.len();
    }
    prove_share(server.tcp_bytes_written() - before, total, total / 10);
    drop(server);
    expect!(client.wait().code(), Some(0));
}

#[scenario(native, c_api)]
fn success_leaves_errno_alone() {
    const MARK: Errno = Errno(libc::EDOM);
    let (client, server) = fresh_pair();
    let mut random = Random(0);
    MARK.make_current();
    Lane::Ring.prove_by(&client, || {
        for (sender, receiver) in [(&client, &server), (&server, &client)] {
            let (send, recv) = (random.choose(&SendCall::ALL), random.choose(&RecvCall::ALL));
            let wait = random.choose(&WaitCall::ALL);
            assert_eq!(
                (sender.send_by(send, PING.as_bytes()), Errno::current()),
                (Ok(4), MARK),
                "{send:?}"
            );
            assert_eq!(
                (wait.wait_for(receiver, EPOLLIN, SOON), Errno::current()),
                (Ok(EPOLLIN), MARK),
                "{wait:?}"
            );
            assert_eq!(
                (receiver.recv_by(recv, &mut [0; 4]), Errno::current()),
                (Ok(4), MARK),
                "{recv:?}"
            );
        }
    });
    drop((client, server));
    expect!(Errno::current(), MARK);
}

#[scenario]
fn formatted_output_joins_the_stream() {
    at_every_stage(|client, server| {
        client.put("before, ");
        expect!(client.dprintf(c"answer", 42), Ok(9));
        client.put(", after");
        server.take("before, answer=42, after");
    });
}
