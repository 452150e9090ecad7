//! `sendfile` into a socket, and out of one.

use std::fs::File;
use std::thread;

use libc::{EAGAIN, EBADF, EINVAL, EPIPE, MSG_WAITALL, O_NONBLOCK, SHUT_WR, SIGPIPE};
use rsocket_tests::sys::{Fd, RecvCall, SendCall, signal};

use crate::connection::Steps;
use crate::lane::{Lane, before_and_after_upgrade, prove_share, upgraded_pair};
use crate::pattern::pattern;
use crate::signals::{count_signal, signals_counted};
use crate::stages::at_every_stage;
use crate::transcript::{fails, text};

#[scenario(native, nic_sample)]
fn moves_the_offset_or_the_file_position() {
    at_every_stage(|client, server| {
        let (file, mut offset) = (Fd::file_with(b"0123456789"), 6);
        expect!(client.sendfile(&file, Some(&mut offset), 3), Ok(3));
        expect!((offset, file.position()), (9, Ok(0)));
        expect!(client.sendfile(&file, None, 4), Ok(4));
        expect!(file.position(), Ok(4));
        expect!(client.sendfile(&file, Some(&mut offset), 100), Ok(1));
        expect!(client.sendfile(&file, Some(&mut offset), 100), Ok(0));
        expect!(server.recv_text(8, MSG_WAITALL), text("67801239"));
    });
}

#[scenario(native)]
fn carries_a_file_larger_than_the_ring() {
    let (client, server) = upgraded_pair();
    let contents = pattern(0, 1_000_000).repeat(16);
    let (file, before) = (Fd::file_with(&contents), client.tcp_bytes_written());
    thread::scope(|scope| {
        scope.spawn(|| server.take(&contents));
        while client
            .sendfile(&file, None, contents.len())
            .expect("sendfile")
            > 0
        {}
    });
    expect!(file.position(), Ok(contents.len()));
    prove_share(
        client.tcp_bytes_written() - before,
        contents.len(),
        contents.len() - 1,
    );
}

#[scenario(native)]
fn a_full_socket_moves_the_position_only_by_what_it_took() {
    let (client, server) = upgraded_pair();
    let contents = pattern(0, 1_000_000).repeat(16);
    let (file, mut sent) = (Fd::file_with(&contents), 0);
    client.set_status_flag(O_NONBLOCK, true);
    let refusal = loop {
        match client.sendfile(&file, None, contents.len()) {
            Ok(more @ 1..) => sent += more,
            other => break other,
        }
    };
    expect!(refusal, fails(EAGAIN));
    assert_eq!(file.position(), Ok(sent));
    server.take(&contents[..sent]);
    client.set_status_flag(O_NONBLOCK, false);
    Lane::Ring.prove(&client, &server);
}

#[scenario]
fn wrong_arguments_move_nothing() {
    before_and_after_upgrade(|client, server| {
        let (file, (reader, writer)) = (Fd::file_with(b"filed"), Fd::pipe());
        let folder = Fd::from(File::open("/").expect("the root folder"));
        expect!(writer.send_by(SendCall::Write, b"piped"), Ok(5));
        expect!(client.sendfile(&file, None, 0), Ok(0));
        expect!(client.sendfile(&file, Some(&mut -1), 4), fails(EINVAL));
        expect!(client.sendfile(&writer, None, 4), fails(EBADF));
        observe!(client.sendfile(&folder, None, 4)).expect_err("a folder");
        observe!(client.sendfile(&reader, None, 4)).expect_err("a pipe");
        observe!(client.sendfile(&reader, Some(&mut 0), 4)).expect_err("a pipe");
        expect!((file.position(), reader.fionread()), (Ok(0), Ok(5)));
        client.put("first");
        server.take("first");
    });
}

#[scenario(native)]
fn a_shut_socket_raises_sigpipe_and_keeps_the_position() {
    signal::sigaction(SIGPIPE, count_signal, 0);
    before_and_after_upgrade(|client, _| {
        let (file, before) = (Fd::file_with(b"filed"), signals_counted());
        expect!(client.shutdown(SHUT_WR), Ok(()));
        expect!(client.sendfile(&file, None, 4), fails(EPIPE));
        expect!((signals_counted() - before, file.position()), (1, Ok(0)));
    });
}

#[scenario(native)]
fn reads_a_socket_into_a_pipe() {
    before_and_after_upgrade(|client, server| {
        let ((reader, writer), mut piped) = (Fd::pipe(), [0; 6]);
        client.deliver(server, "unread, kept");
        expect!(writer.sendfile(server, None, 6), Ok(6));
        expect!(reader.recv_by(RecvCall::Read, &mut piped), Ok(6));
        expect!(&piped, b"unread");
        server.take(", kept");
    });
}
