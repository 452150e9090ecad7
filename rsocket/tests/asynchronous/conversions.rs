//! Streams that go into a runtime, and out of it again.

use std::io::{Read, Write};

use rsocket::tokio::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::task::spawn_blocking;

use crate::harness::{BRIEF, on_providers};
use crate::rsocket_net::support::pair;
use crate::tasks::{assert_waits, text};

async fn a_stream_keeps_its_bytes_out_and_in() {
    let (mut client, mut server) = pair().await;
    assert_waits(server.read_u8()).await;
    let mut plain = server.into_std().unwrap();
    let refusal = plain.read(&mut [0]).unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::WouldBlock);
    plain.set_nonblocking(false).unwrap();
    let mut reader = spawn_blocking(move || {
        let mut byte = [0];
        plain.read_exact(&mut byte).unwrap();
        plain.write_all(&byte).unwrap();
        plain
    });
    assert_waits(&mut reader).await;
    client.write_all(b"abc").await.unwrap();
    assert_eq!(client.read_u8().await.unwrap(), b'a');

    let plain = reader.await.unwrap();
    plain.set_read_timeout(Some(BRIEF / 10)).unwrap();
    let mut server = Stream::from_std(plain).unwrap();
    assert_eq!(server.read_u16().await.unwrap().to_be_bytes(), *b"bc");
    assert_waits(server.read_u8()).await;
    assert_eq!(server.counters().bytes_read, 3);
}

async fn clones_wait_in_one_runtime_and_on_a_thread() {
    let (mut client, server) = pair().await;
    let plain = server.into_std().unwrap();
    plain.set_nonblocking(false).unwrap();
    let mut peekers = tokio::task::JoinSet::new();
    for _ in 0..2 {
        let clone = Stream::from_std(plain.try_clone().unwrap()).unwrap();
        peekers.spawn(async move { clone.peek(&mut [0; 2]).await.unwrap() });
    }
    peekers.spawn_blocking(move || plain.peek(&mut [0; 2]).unwrap());
    assert_waits(peekers.join_next()).await;
    client.write_all(b"!").await.unwrap();
    assert_eq!(peekers.join_all().await, [1; 3]);
}

async fn a_stream_that_has_ended_can_be_taken_over() {
    let (mut client, server) = pair().await;
    let plain = server.into_std().unwrap();
    client.write_all(b"last").await.unwrap();
    drop(client);
    while plain.write_mapped(0, &[]).is_ok() {
        tokio::time::sleep(BRIEF).await;
    }
    assert_eq!(text(Stream::from_std(plain).unwrap()).await, "last");
}

async fn a_stream_whose_runtime_has_gone_gives_an_error() {
    let make = || {
        Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(pair())
    };
    let (_client, mut orphan) = spawn_blocking(make).await.unwrap();
    let error = orphan.read_u8().await.unwrap_err();
    assert!(error.to_string().contains("shut"), "{error}");
}

on_providers! {
    always: [],
    others: [
        a_stream_keeps_its_bytes_out_and_in,
        clones_wait_in_one_runtime_and_on_a_thread,
        a_stream_that_has_ended_can_be_taken_over,
        a_stream_whose_runtime_has_gone_gives_an_error,
    ],
}
