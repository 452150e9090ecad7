//! Closes, shutdowns and resets, while a program has inherited the socket with bytes unread.

use std::thread;
use std::time::Duration;

use libc::*;
use rsocket_tests::sys::WaitCall;
use rsocket_tests::sys::family::{adopt_orphans, outlive_all_children};

use crate::connection::{BRIEFLY, Steps};
use crate::pattern::{KIB, pattern};
use crate::proxies::{Bystander, give_proxy, pair_with_unread};
use crate::steps::MoreSteps;
use crate::transcript::{fails, text};

#[scenario]
fn a_close_afterwards_gives_end_of_file() {
    let (client, server) = pair_with_unread();
    give_proxy(&server);
    server.take("unread");
    crate::lane::Lane::Ring.prove(&client, &server);
    drop(server);
    expect!(client.recv_text(8, 0), text(""));
}

#[scenario]
fn the_peer_hears_of_a_close_only_from_the_last_holder() {
    adopt_orphans();
    let (client, server) = pair_with_unread();
    let bystander = Bystander::inheriting(&server);
    server.take("unread");
    server.put("last");
    drop(server);
    client.take("last");
    expect!(WaitCall::Poll.wait_for(&client, EPOLLIN, BRIEFLY), Ok(0));
    drop(bystander);
    expect!(client.recv_text(8, 0), text(""));
    expect!(client.send(b"x", 0), Ok(1));
    client.await_reset();
    drop(client);
    outlive_all_children();
}

#[scenario]
fn bytes_that_nobody_reads_reset_the_peer() {
    let (client, server) = pair_with_unread();
    let bystander = Bystander::inheriting(&server);
    server.put("last");
    client.take("last");
    drop((server, bystander));
    expect!(client.recv_text(8, 0), fails(ECONNRESET));
}

#[scenario]
fn a_close_delivers_all_that_a_slow_peer_has_not_read() {
    let (client, server) = pair_with_unread();
    let bystander = Bystander::inheriting(&server);
    server.take("unread");
    let sent = server.fill();
    drop((server, bystander));
    client.drain(sent);
    expect!(client.recv_text(8, 0), text(""));
}

#[scenario]
fn a_shutdown_from_before_still_holds() {
    let (client, server) = pair_with_unread();
    expect!(server.shutdown(SHUT_WR), Ok(()));
    let _bystander = Bystander::inheriting(&server);
    expect!(server.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
    expect!(client.recv_text(8, 0), text(""));
    client.put(", and more");
    server.take("unread, and more");

    let (_client, server) = pair_with_unread();
    expect!(server.shutdown(SHUT_RD), Ok(()));
    let _bystander = Bystander::inheriting(&server);
    server.take("unread");
    server.set_status_flag(O_NONBLOCK, true);
    expect!(server.recv_text(8, 0), text(""));
}

#[scenario]
fn an_abort_reaches_a_peer_that_is_not_reading() {
    let (client, server) = pair_with_unread();
    let bystander = Bystander::inheriting(&server);
    server.take("unread");
    server.fill();
    server.set_linger(0);
    drop((server, bystander));
    client.await_reset();
}

#[scenario(long)]
fn a_late_reader_gets_every_byte_after_writing_to_a_closed_peer() {
    let (client, server) = pair_with_unread();
    // The kernel holds this much for a reader only when asked to, and a new socket holds less.
    expect!(
        server.setsockopt(SOL_SOCKET, SO_RCVBUF, 200 * KIB as c_int),
        Ok(())
    );
    let upload = pattern(0, 180 * KIB);
    client.put(upload);
    server.await_unread("unread".len() + upload.len());
    drop(client);
    let _bystander = Bystander::inheriting(&server);
    // Long enough for anything that carries the bytes to tire of a holder that only writes.
    for _ in 0..15 {
        let _ = server.send(b"progress", MSG_NOSIGNAL);
        thread::sleep(Duration::from_millis(100));
    }
    server.take("unread");
    server.take(upload);
    expect!(server.recv_text(8, 0), text(""));
}
