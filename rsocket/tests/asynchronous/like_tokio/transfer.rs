//! Reading, writing, readiness and endings.

use std::io::ErrorKind::*;
use std::io::IoSlice;
use std::pin::pin;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::cases;
use super::support::pair;
use crate::harness::{kind, pattern, scaled, unless_blocked};
use crate::tasks::{assert_waits, fill, receive, send, text};

async fn vectors_peeks_and_empty_buffers_keep_every_byte() {
    let (mut client, mut server) = pair().await;
    let mut seen = [0; 8];
    assert_waits(server.peek(&mut seen)).await;
    assert!(client.is_write_vectored());
    assert_eq!(client.write(&[]).await.unwrap(), 0);
    let parts = [&b""[..], b"ab", b"", b"cde"].map(IoSlice::new);
    assert_eq!(client.write_vectored(&parts).await.unwrap(), 5);
    client.flush().await.unwrap();
    while server.peek(&mut seen).await.unwrap() < 5 {}
    assert_eq!(&seen[..5], b"abcde");
    assert_eq!(server.read(&mut []).await.unwrap(), 0);
    drop(client);
    assert_eq!(text(&mut server).await, "abcde");
    assert_eq!(server.peek(&mut seen).await.unwrap(), 0);
}

async fn a_full_stream_holds_its_writer_until_the_peer_reads() {
    let (mut client, server) = pair().await;
    let sent = fill(&mut client).await;
    let rest = pattern::bytes(sent, scaled(12 << 20, 1 << 20));
    let total = sent + rest.len();
    let mut writer = tokio::spawn(async move { client.write_all(&rest).await });
    assert_waits(&mut writer).await;
    assert_eq!(receive(server).await, total);
    writer.await.unwrap().unwrap();
}

async fn readiness_and_attempts_carry_a_whole_stream() {
    let (client, server) = pair().await;
    assert_eq!(kind(server.try_read(&mut [0])), WouldBlock);
    // tokio guesses that an accepted stream is readable, and one failed attempt may not undo that.
    assert_waits(server.peek(&mut [0])).await;
    assert_waits(server.readable()).await;
    let total = scaled(12 << 20, 1 << 20);
    let writer = tokio::spawn(async move {
        let mut sent = 0;
        while sent < total {
            client.writable().await.unwrap();
            let bytes = pattern::bytes(sent, (total - sent).min(90_000));
            sent += unless_blocked(client.try_write(&bytes)).unwrap_or(0);
        }
    });
    let (mut buffer, mut got) = (vec![0; 30_000], 0);
    loop {
        server.readable().await.unwrap();
        match unless_blocked(server.try_read(&mut buffer)) {
            Some(0) => break,
            len => {
                pattern::check(got, &buffer[..len.unwrap_or(0)]);
                got += len.unwrap_or(0);
            }
        }
    }
    assert_eq!(got, total);
    writer.await.unwrap();
}

async fn a_shutdown_wakes_the_reader_and_leaves_the_other_way_open() {
    let (mut client, mut server) = pair().await;
    {
        let mut question = pin!(text(&mut server));
        client.write_all(b"question").await.unwrap();
        assert_waits(&mut question).await;
        client.shutdown().await.unwrap();
        assert_eq!(question.await, "question");
    }
    assert_eq!(kind(client.write(b"more").await), BrokenPipe);
    let total = scaled(1 << 20, 100_000);
    let (got, ()) = tokio::join!(receive(&mut client), send(server, total));
    assert_eq!(got, total);
    client.shutdown().await.unwrap();
}

async fn a_drop_delivers_every_byte_first() {
    let (mut client, server) = pair().await;
    let sent = fill(&mut client).await;
    drop(client);
    assert_eq!(receive(server).await, sent);
}

async fn a_reset_wakes_a_reader() {
    let (mut client, server) = pair().await;
    client.write_all(b"unread").await.unwrap();
    server.peek(&mut [0]).await.unwrap();
    let mut reader = tokio::spawn(async move { client.read_u8().await });
    assert_waits(&mut reader).await;
    drop(server);
    assert_eq!(kind(reader.await.unwrap()), ConnectionReset);
}

async fn a_reset_wakes_a_writer() {
    let (mut client, server) = pair().await;
    fill(&mut client).await;
    let mut endless = tokio::io::repeat(0);
    let mut writer = tokio::spawn(async move { tokio::io::copy(&mut endless, &mut client).await });
    assert_waits(&mut writer).await;
    server.peek(&mut [0]).await.unwrap();
    drop(server);
    assert_eq!(kind(writer.await.unwrap()), ConnectionReset);
}

cases! {
    always: [a_full_stream_holds_its_writer_until_the_peer_reads],
    others: [
        vectors_peeks_and_empty_buffers_keep_every_byte,
        readiness_and_attempts_carry_a_whole_stream,
        a_shutdown_wakes_the_reader_and_leaves_the_other_way_open,
        a_drop_delivers_every_byte_first,
        a_reset_wakes_a_reader,
        a_reset_wakes_a_writer,
    ],
}
