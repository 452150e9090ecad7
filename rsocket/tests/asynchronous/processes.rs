//! Peers that are killed or exit.

use std::process::exit;

use rsocket::tokio::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::process::{Peer, called_to};
use crate::harness::{Carried, assert_killed, on_providers, pattern};
use crate::rsocket_net::support::listen;
use crate::tasks::{assert_waits, receive};

async fn accept_peer() -> (Peer, Stream) {
    let (listener, address) = listen().await;
    (
        Peer::start(address),
        listener.accept().await.unwrap().0.proven(),
    )
}

async fn a_killed_peer_wakes_a_reader() {
    if let Some(address) = called_to() {
        let mut stream = Stream::connect(address).await.unwrap();
        stream.write_u8(1).await.unwrap();
        return std::future::pending().await;
    }
    let (mut peer, mut stream) = accept_peer().await;
    stream.read_u8().await.unwrap();
    let mut reader = tokio::spawn(async move { stream.read(&mut [0]).await });
    assert_waits(&mut reader).await;
    peer.kill();
    assert_killed(reader.await.unwrap());
}

async fn an_exit_finishes_the_close_that_a_drop_began() {
    if let Some(address) = called_to() {
        let mut stream = Stream::connect(address).await.unwrap();
        stream.write_all(&pattern::bytes(0, 400_000)).await.unwrap();
        drop(stream);
        exit(0);
    }
    let (mut peer, stream) = accept_peer().await;
    assert!(peer.0.wait().unwrap().success());
    assert_eq!(receive(stream).await, 400_000);
}

on_providers! {
    always: [],
    others: [a_killed_peer_wakes_a_reader, an_exit_finishes_the_close_that_a_drop_began],
}
