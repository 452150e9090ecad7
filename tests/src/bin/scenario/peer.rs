//! Echo clients and servers in other processes, as the far end of a scenario's connection.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rsocket_tests::sys::Fd;
use rsocket_tests::sys::process::{Forked, fork};

use crate::connection::{Listener, Steps, connect};
use crate::pattern::LARGEST_PIECE;

pub const ECHO_CLIENT: &str = "--echo-client";
pub const ECHO_SERVER: &str = "--echo-server";

/// Makes `echo` return, once it has been echoed.
const STOP: &str = "stop echoing";

/// Sends back what arrives, until end of file or `stop_echo`.
pub fn echo(socket: &Fd) {
    let mut buffer = vec![0; LARGEST_PIECE];
    while let received @ 1.. = socket.recv(&mut buffer, 0).expect("recv") {
        socket.put(&buffer[..received]);
        if buffer[..received] == *STOP.as_bytes() {
            break;
        }
    }
}

pub fn stop_echo(socket: &Fd) {
    socket.put(STOP);
    socket.take(STOP);
}

/// Forks a client, which runs `body`. The connection is made after the fork, so it can upgrade.
pub fn forked_client(body: impl FnOnce(Fd)) -> (Fd, Forked) {
    let listener = Listener::open();
    let child = fork(|| body(connect(listener.address)));
    (listener.accept(), child)
}

pub fn this_program() -> Command {
    Command::new(std::env::current_exe().expect("this program's path"))
}

/// Starts `program` as an echoing client, and returns the server's end.
pub fn spawn_echo_client(mut program: Command) -> (Fd, Child) {
    let listener = Listener::open();
    program.args([ECHO_CLIENT, &listener.address.to_string()]);
    let child = program.spawn().expect("the client");
    (listener.accept(), child)
}

/// Starts `program` as an echoing server, and returns the client's end.
pub fn spawn_echo_server(mut program: Command) -> (Fd, Child) {
    let mut child = program
        .arg(ECHO_SERVER)
        .stdout(Stdio::piped())
        .spawn()
        .expect("the server");
    let mut output = BufReader::new(child.stdout.take().expect("a pipe")).lines();
    let address = output.next().expect("a line").expect("text");
    (connect(address.parse().expect("an address")), child)
}

pub fn run_echo_client(address: &str) {
    echo(&connect(address.parse().expect("an address")));
}

pub fn run_echo_server() {
    let listener = Listener::open();
    println!("{}", listener.address);
    echo(&listener.accept());
}
