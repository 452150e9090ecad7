//! What the library cannot follow sends a connection back to TCP, with its stream whole.

use libc::*;
use rsocket_tests::sys::{Fd, WaitCall};

use crate::connection::{SOON, Steps};
use crate::lane::{Lane, upgraded_pair};
use crate::transcript::text;

/// Runs `cause` with bytes unread both ways, which must come before those sent after it.
fn falls_back(cause: impl FnOnce(&Fd, &Fd)) {
    let (client, server) = upgraded_pair();
    let directions = [(&client, &server), (&server, &client)];
    directions
        .iter()
        .for_each(|(sender, receiver)| sender.deliver(receiver, "before, "));
    cause(&client, &server);
    for (sender, receiver) in directions {
        sender.put("after");
        receiver.take("before, after");
    }
    Lane::Tcp.prove(&client, &server);
}

#[scenario]
fn urgent_data() {
    falls_back(|client, server| {
        expect!(client.send(b"!", MSG_OOB), Ok(1));
        expect!(
            WaitCall::Poll.wait_for(server, EPOLLPRI, SOON),
            Ok(EPOLLPRI)
        );
        expect!(server.recv_text(1, MSG_OOB), text("!"));
    });
}

#[scenario]
fn signal_driven_input() {
    falls_back(|_, server| server.set_status_flag(O_ASYNC, true));
}

#[scenario(nic_sample)]
fn an_unknown_option() {
    falls_back(|client, _| expect!(client.setsockopt(SOL_SOCKET, SO_TIMESTAMP, 1), Ok(())));
}

#[scenario]
fn shutting_down_reading() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "unread");
    expect!(server.shutdown(SHUT_RD), Ok(()));
    expect!(server.recv_text(16, 0), text("unread"));
    expect!(server.recv_text(16, 0), text(""));
    // Linux goes on delivering what arrives later.
    client.deliver(&server, "later");
    expect!(server.recv_text(16, 0), text("later"));
}

#[scenario]
fn a_stdio_stream() {
    let (client, server) = upgraded_pair();
    server.put("before, ");
    let stream = server.fdopen();
    client.put("a line\n");
    expect!(stream.fgets(), Some("a line\n".into()));
    expect!(stream.put_and_flush(c"printed"), Ok(()));
    drop(stream);
    expect!(client.recv_text(32, MSG_WAITALL), text("before, printed"));
}

#[scenario]
fn becoming_standard_input() {
    let (client, server) = upgraded_pair();
    Lane::Tcp.prove(&client, &server.dup2(STDIN_FILENO).expect("dup2"));
}

#[scenario]
fn passing_over_a_unix_socket() {
    let (client, server) = upgraded_pair();
    let (left, right) = Fd::unix_pair();
    server.put("before");
    let passed = left.pass_descriptor(&server, &right).expect("SCM_RIGHTS");
    drop(server);
    client.take("before");
    Lane::Tcp.prove(&client, &passed);
}
