//! Borrowed and owned halves.

use std::io::{ErrorKind, IoSlice, IoSliceMut};

use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest, Ready};
use tokio::task::JoinSet;

use super::support::{join, listen, pair};
use super::{TcpListener, cases};
use crate::harness::scaled;
use crate::tasks::{assert_waits, receive, send, text};

async fn borrowed_halves_stream_both_ways_in_one_task() {
    let (mut client, mut server) = pair().await;
    let (total, address) = (scaled(6 << 20, 700_000), client.local_addr().unwrap());
    let ((from_server, to_server), (from_client, to_client)) = (client.split(), server.split());
    assert_eq!(from_server.local_addr().unwrap(), address);
    assert_eq!(to_client.peer_addr().unwrap(), address);
    let outcome = tokio::join!(
        send(to_server, total),
        send(to_client, total + 1),
        receive(from_client),
        receive(from_server)
    );
    assert_eq!(outcome, ((), (), total, total + 1));
}

async fn owned_halves_stream_both_ways_in_four_tasks() {
    let (client, server) = pair().await;
    let (total, mut tasks) = (scaled(6 << 20, 700_000), JoinSet::new());
    for (reader, writer) in [client.into_split(), server.into_split()] {
        tasks.spawn(send(writer, total));
        tasks.spawn(async move { assert_eq!(receive(reader).await, total) });
    }
    tasks.join_all().await;
}

async fn a_dropped_writing_half_shuts_down_and_a_forgotten_one_does_not() {
    let (client, server) = pair().await;
    let ((mut from_server, to_server), (mut from_client, mut to_client)) =
        (client.into_split(), server.into_split());
    drop(to_server);
    assert_eq!(from_client.peek(&mut [0]).await.unwrap(), 0);
    to_client.write_all(b"!").await.unwrap();
    to_client.forget();
    assert_eq!(from_server.read_u8().await.unwrap(), b'!');
    assert_waits(from_server.read_u8()).await;
    drop(from_client);
    assert_eq!(text(from_server).await, "");
}

async fn halves_reunite_only_with_their_own() {
    let (client, server) = pair().await;
    let ((from_server, to_server), (mut from_client, to_client)) =
        (client.into_split(), server.into_split());
    assert_waits(from_client.read_u8()).await;
    let error = from_server.reunite(to_client).unwrap_err();
    let mut client = error.0.reunite(to_server).unwrap();
    let mut server = error.1.reunite(from_client).unwrap();
    let (read, written) = tokio::join!(server.read_u8(), client.write_u8(7));
    assert_eq!((read.unwrap(), written.unwrap()), (7, ()));
}

async fn halves_wait_for_readiness_and_try() {
    let (client, mut server) = pair().await;
    // tokio guesses that an accepted stream is readable, and one failed attempt may not undo that.
    assert_waits(server.peek(&mut [0])).await;
    let ((_from_server, to_server), (mut from_client, to_client)) =
        (client.into_split(), server.split());
    let refusal = from_client.try_read(&mut [0]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::WouldBlock);
    let both = Interest::READABLE | Interest::WRITABLE;
    assert_eq!(to_client.ready(both).await.unwrap(), Ready::WRITABLE);
    assert_waits(from_client.readable()).await;

    to_server.writable().await.unwrap();
    let parts = [IoSlice::new(b"a"), IoSlice::new(b"bc")];
    assert_eq!(to_server.try_write_vectored(&parts).unwrap(), 3);
    let ready = from_client.ready(Interest::READABLE).await.unwrap();
    assert_eq!(ready, Ready::READABLE);
    let (mut first, mut rest) = ([0; 2], [0; 2]);
    let mut parts = [IoSliceMut::new(&mut first), IoSliceMut::new(&mut rest)];
    assert_eq!(from_client.try_read_vectored(&mut parts).unwrap(), 3);
    assert_eq!([first, rest], [*b"ab", *b"c\0"]);

    assert!(from_client.try_read(&mut [0]).is_err());
    assert_waits(from_client.peek(&mut [0])).await;
    drop(to_server);
    let ready = from_client.ready(Interest::READABLE).await.unwrap();
    assert!(ready.is_read_closed());
}

async fn a_listener_leaves_the_runtime_and_comes_back() {
    let (listener, address) = listen().await;
    assert_waits(listener.accept()).await;
    let listener = TcpListener::from_std(listener.into_std().unwrap()).unwrap();
    join(&listener, address).await;
}

cases! {
    always: [owned_halves_stream_both_ways_in_four_tasks],
    others: [
        borrowed_halves_stream_both_ways_in_one_task,
        a_dropped_writing_half_shuts_down_and_a_forgotten_one_does_not,
        halves_reunite_only_with_their_own,
        halves_wait_for_readiness_and_try,
        a_listener_leaves_the_runtime_and_comes_back,
    ],
}
