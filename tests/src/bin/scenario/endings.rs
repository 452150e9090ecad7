//! Half-close, close, reset and exit.

use libc::*;
use rsocket_tests::sys::process::exit_at_once;
use rsocket_tests::sys::{SendCall, signal};

use crate::connection::Steps;
use crate::lane::{Lane, before_and_after_upgrade, upgraded_pair};
use crate::peer::{echo, forked_client, stop_echo};
use crate::signals::{count_signal, signals_counted};
use crate::sleeper::{Block, while_asleep};
use crate::stages::ending_at_every_stage;
use crate::steps::MoreSteps;
use crate::transcript::{fails, text};

#[scenario(native, c_api)]
fn a_half_closed_connection_still_carries_the_reply() {
    before_and_after_upgrade(|client, server| {
        client.put("request");
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(client.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
        expect!(server.recv_text(16, 0), text("request"));
        expect!(server.recv_text(16, 0), text(""));
        expect!(
            while_asleep(|| client.recv_text(16, 0), |_| server.put("reply")),
            text("reply")
        );
        expect!(server.shutdown(SHUT_WR), Ok(()));
        expect!(client.recv_text(16, 0), text(""));
    });
}

#[scenario(native, c_api)]
fn close_delivers_both_lanes_before_end_of_file() {
    let (client, server) = upgraded_pair();
    let unread = client.fill();
    drop(client);
    server.drain(unread);
    expect!(server.recv_text(16, 0), text(""));
}

#[scenario(native, c_api)]
fn close_wakes_the_peer() {
    for block in Block::EACH_KIND {
        let (client, server) = upgraded_pair();
        observe!(while_asleep(
            || block.until_ending(&server),
            |_| drop(client)
        ))
        .expect("a wait");
        expect!(server.recv_text(16, 0), text(""));
    }
}

#[scenario(native, c_api)]
fn shutdown_wakes_a_reader_of_the_same_socket() {
    for block in Block::EACH_KIND {
        let (_client, server) = upgraded_pair();
        let shut = |_| server.shutdown(SHUT_RDWR).expect("shutdown");
        observe!(while_asleep(|| block.until_ending(&server), shut)).expect("a wait");
        expect!(server.recv_text(16, 0), text(""));
    }
}

#[scenario(native, c_api)]
fn a_shutdown_of_reading_wakes_a_reader_of_the_same_socket() {
    for block in Block::EACH_KIND {
        let (_client, server) = upgraded_pair();
        let shut = |_| server.shutdown(SHUT_RD).expect("shutdown");
        observe!(while_asleep(|| block.until_ending(&server), shut)).expect("a wait");
        expect!(server.recv_text(16, 0), text(""));
    }
}

#[scenario(native)]
fn close_with_unread_bytes_resets() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "unread");
        server.deliver(&client, "sent first");
        drop(server);
        client.await_reset();
        expect!(client.recv_text(16, 0), text("sent first"));
        expect!(client.recv_text(16, 0), fails(ECONNRESET));
        expect!(client.recv_text(16, 0), text(""));
        expect!(client.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
    });
}

#[scenario(native, c_api)]
fn close_with_nothing_unread_gives_the_last_bytes_and_end_of_file() {
    ending_at_every_stage(|client, server| {
        client.put("last");
        drop(client);
        expect!(server.recv_text(16, MSG_WAITALL), text("last"));
        expect!(server.recv_text(16, 0), text(""));
        expect!(server.getsockopt(SOL_SOCKET, SO_ERROR), Ok(0));
    });
}

#[scenario(native, nic_sample)]
fn a_reset_fails_the_next_send_once() {
    ending_at_every_stage(|client, server| {
        client.deliver(&server, "unread");
        drop(server);
        client.await_reset();
        expect!(client.send(b"x", MSG_NOSIGNAL), fails(ECONNRESET));
        expect!(client.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
    });
}

#[scenario(native, c_api)]
fn close_without_lingering_resets() {
    let (client, server) = upgraded_pair();
    server.set_linger(0);
    drop(server);
    client.await_reset();
    expect!(client.getsockopt(SOL_SOCKET, SO_ERROR), Ok(ECONNRESET));
    expect!(client.getsockopt(SOL_SOCKET, SO_ERROR), Ok(0));
}

#[scenario(native)]
fn writing_to_a_closed_peer_works_once_then_raises_sigpipe() {
    signal::sigaction(SIGPIPE, count_signal, 0);
    let (client, server) = upgraded_pair();
    drop(server);
    expect!(client.send(b"x", 0), Ok(1));
    client.await_reset();
    expect!(
        (client.send(b"x", MSG_NOSIGNAL), signals_counted()),
        (fails(EPIPE), 0)
    );
    for (earlier, call) in SendCall::ALL.into_iter().enumerate() {
        expect!(
            (client.send_by(call, b"x"), signals_counted()),
            (fails(EPIPE), earlier + 1)
        );
    }
}

#[scenario(native, c_api)]
fn bytes_sent_just_before_exit_arrive() {
    let (socket, client) = forked_client(|socket| {
        echo(&socket);
        socket.put("goodbye");
        exit_at_once(7);
    });
    Lane::Ring.prove_with_echo(&socket);
    stop_echo(&socket);
    expect!(client.wait().code(), Some(7));
    expect!(socket.recv_text(16, 0), text("goodbye"));
    expect!(socket.recv_text(16, 0), text(""));
}
