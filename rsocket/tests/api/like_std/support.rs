//! Connections whose carrier has been checked.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};

use super::{TcpListener, TcpStream};
use crate::harness::{Carried, any_port, pattern, unless_blocked};

pub fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind(any_port()).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

#[track_caller]
pub fn join(listener: &TcpListener, to: impl ToSocketAddrs) -> (TcpStream, TcpStream) {
    let client = TcpStream::connect(to).unwrap().proven();
    let (server, caller) = listener.accept().unwrap();
    assert_eq!(caller.port(), client.local_addr().unwrap().port());
    (client, server.proven())
}

pub fn pair() -> (TcpStream, TcpStream) {
    let (listener, address) = listen();
    join(&listener, address)
}

/// Writes the pattern until a write would block, and returns how much went.
pub fn fill(mut stream: &TcpStream) -> usize {
    let mut sent = 0;
    while let Some(len) = unless_blocked(stream.write(&pattern::bytes(sent, 50_000))) {
        assert!(len > 0);
        sent += len;
    }
    sent
}
