//! Connections across `fork`, `exec` and the calls that wrap them.

use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{EAGAIN, EPOLLIN, F_SETFD, MSG_DONTWAIT, MSG_WAITALL};
use rsocket_tests::sys::process::{fork, system, wordexp};
use rsocket_tests::sys::{Epoll, Fd};

use crate::connection::{Listener, SOON, Steps, connect, fresh_pair};
use crate::lane::{Lane, PING, upgraded_pair};
use crate::partner::Partner;
use crate::pattern::pattern;
use crate::peer::{echo, forked_client, stop_echo};
use crate::transcript::{fails, text};

#[scenario]
fn unread_bytes_reach_either_holder_once_after_fork() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "parent child parent");
    server.take("parent ");
    expect!(fork(|| server.take("child ")).wait().code(), Some(0));
    client.put(" again");
    expect!(server.recv_text(12, MSG_WAITALL), text("parent again"));
    expect!(server.recv_text(12, MSG_DONTWAIT), fails(EAGAIN));
}

#[scenario]
fn a_child_goes_on_after_its_parent_closes() {
    let (socket, server) = forked_client(|socket| {
        echo(&socket);
        socket.take("fork");
        let worker = fork(|| echo(&socket));
        drop(socket);
        assert!(worker.wait().success());
    });
    Lane::Ring.prove_with_echo(&socket);
    stop_echo(&socket);
    socket.put("fork, with this unread");
    socket.take(", with this unread");
    for message in (0..300).map(|index| format!("message {index}")) {
        socket.put(&message);
        socket.take(&message);
    }
    drop(socket);
    expect!(server.wait().code(), Some(0));
}

#[scenario]
fn a_connection_with_two_holders_is_on_tcp() {
    let (client, server) = upgraded_pair();
    let child = fork(|| echo(&server));
    Lane::Tcp.prove_with_echo(&client);
    stop_echo(&client);
    expect!(child.wait().code(), Some(0));
}

#[scenario]
fn the_parent_writes_and_the_child_reads() {
    for make in [fresh_pair, upgraded_pair] {
        let (client, server) = make();
        let requests = || pattern(0, 4000).chunks(8);
        let reader = fork(|| requests().for_each(|request| client.take(request)));
        for request in requests() {
            client.put(request);
            server.take(request);
            server.put(request);
        }
        reader.join();
        Lane::Ring.prove(&client, &server);
    }
}

#[scenario]
fn a_busy_server_forks_a_child_that_touches_nothing() {
    let pairs: Vec<_> = (0..20).map(|_| upgraded_pair()).collect();
    let set = Epoll::create();
    for (token, (client, server)) in (0..).zip(&pairs) {
        set.add(server, EPOLLIN, token).expect("EPOLL_CTL_ADD");
        client.deliver(server, PING);
    }
    let serve = |token: usize| {
        let (client, server) = &pairs[token];
        assert_eq!(set.wait(20, SOON), Ok(vec![(token as u64, EPOLLIN)]));
        server.take(PING);
        server.put(PING);
        client.take(PING);
    };
    let snapshot = Partner::idle();
    expect!(set.wait(20, SOON).map(|events| events.len()), Ok(20));
    pairs.iter().for_each(|(_, server)| server.take(PING));
    let prove = |lane: Lane, token: usize| {
        lane.prove_by(&pairs[token].0, || {
            pairs[token].0.put(PING);
            serve(token);
        });
    };
    prove(Lane::Tcp, 0);
    snapshot.dismiss();
    (0..20).for_each(|token| prove(Lane::Ring, token));
}

#[scenario]
fn both_holders_write_in_turn() {
    let (client, server) = upgraded_pair();
    client.put("before, ");
    expect!(fork(|| client.put("child, ")).wait().code(), Some(0));
    client.put("after");
    drop(client);
    expect!(
        server.recv_text(64, MSG_WAITALL),
        text("before, child, after")
    );
}

#[scenario]
fn an_inherited_listener_accelerates_in_child_and_parent() {
    let _earlier = upgraded_pair();
    let listener = Listener::open();
    let worker = fork(|| echo(&listener.accept()));
    Lane::Ring.prove_with_echo(&connect(listener.address));
    expect!(worker.wait().code(), Some(0));
    Lane::Ring.prove(&connect(listener.address), &listener.accept());
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/bash");
    command.args(["-c", script]);
    command
}

/// `Command` uses `posix_spawn` here.
#[scenario]
fn spawning_spares_close_on_exec_connections() {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "unread");
    expect!(system("exit 3").code(), Some(3));
    expect!(shell("exit 4").status().expect("bash").code(), Some(4));
    server.take("unread");
    Lane::Ring.prove(&client, &server);
}

/// Lets `run` start a shell script that answers through the socket that it inherits.
fn serve_from_another_program(run: impl FnOnce(&str) -> Option<i32>) {
    let (client, server) = upgraded_pair();
    expect!(server.fcntl(F_SETFD, 0), Ok(0));
    server.put("before, ");
    let script = format!(
        "printf started >&{0}; head -c 5 <&{0} >&{0}",
        server.number()
    );
    std::thread::scope(|scope| {
        scope.spawn(|| answer_script(&client));
        assert_eq!(run(&script), Some(0));
    });
    Lane::Tcp.prove(&client, &server);
}

fn answer_script(socket: &Fd) {
    socket.take("before, started");
    socket.put("hello");
    socket.take("hello");
}

#[scenario]
fn a_program_from_system_uses_an_inherited_connection() {
    serve_from_another_program(|script| system(&format!("bash -c '{script}'")).code());
}

#[scenario]
fn a_program_from_wordexp_uses_an_inherited_connection() {
    serve_from_another_program(|script| Some(wordexp(&format!("$(bash -c '{script}')"))));
}

#[scenario]
fn a_program_from_posix_spawn_uses_an_inherited_connection() {
    serve_from_another_program(|script| {
        shell(script)
            .env_remove("LD_PRELOAD")
            .status()
            .expect("bash")
            .code()
    });
}

#[scenario(nic_sample)]
fn a_connection_crosses_exec() {
    let (socket, client) = forked_client(|socket| {
        echo(&socket);
        socket.fcntl(F_SETFD, 0).expect("F_SETFD");
        let script = format!(
            "printf started >&{0}; exec cat <&{0} >&{0}",
            socket.number()
        );
        panic!("exec failed: {}", shell(&script).exec());
    });
    Lane::Ring.prove_with_echo(&socket);
    stop_echo(&socket);
    socket.take("started");
    Lane::Tcp.prove_with_echo(&socket);
    drop(socket);
    expect!(client.wait().code(), Some(0));
}
