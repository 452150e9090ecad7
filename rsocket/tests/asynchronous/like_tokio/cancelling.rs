//! Futures that are dropped before they are ready.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::yield_now;

use super::support::{listen, pair};
use super::{TcpStream, cases};
use crate::harness::{Carried, pattern, scaled};
use crate::tasks::{assert_waits, fill, receive, send, text, within_polls};

async fn cancelled_reads_lose_nothing() {
    let (client, mut server) = pair().await;
    let (total, mut buffer) = (scaled(4 << 20, 700_000), vec![0; 50_000]);
    assert_waits(server.read(&mut buffer)).await;
    let (writer, mut got) = (tokio::spawn(send(client, total)), 0);
    for turn in 0.. {
        tokio::select! {
            len = server.read(&mut buffer[..pattern::size(turn, 50_000)]) => match len.unwrap() {
                0 => break,
                len => {
                    pattern::check(got, &buffer[..len]);
                    got += len;
                }
            },
            _ = within_polls(turn % 7, std::future::pending::<()>()) => {}
        }
    }
    assert_eq!(got, total);
    writer.await.unwrap();
}

async fn cancelled_writes_send_nothing() {
    let (mut client, server) = pair().await;
    let mut sent = fill(&mut client).await;
    let (total, reader) = (
        sent + scaled(4 << 20, 500_000),
        tokio::spawn(receive(server)),
    );
    let mut turn = 0;
    while sent < total {
        let bytes = pattern::bytes(sent, pattern::size(turn, 200_000));
        tokio::select! {
            len = client.write(&bytes) => sent += len.unwrap(),
            _ = within_polls(turn % 7, std::future::pending::<()>()) => {}
        }
        turn += 1;
    }
    drop(client);
    assert_eq!(reader.await.unwrap(), sent);
}

async fn cancelled_accepts_lose_no_caller() {
    let (listener, address) = listen().await;
    assert_waits(listener.accept()).await;
    let count = scaled(30, 4) as u8;
    let callers = tokio::spawn(async move {
        for number in 0..count {
            let mut client = TcpStream::connect(address).await.unwrap().proven();
            client.write_u8(number).await.unwrap();
        }
    });
    let mut numbers = Vec::new();
    while numbers.len() < count.into() {
        tokio::select! {
            accepted = listener.accept() => numbers.push(accepted.unwrap().0.read_u8().await.unwrap()),
            () = yield_now() => {}
        }
    }
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..count));
    callers.await.unwrap();
}

/// One that was cancelled may have got as far as the listener, and must then end there.
async fn cancelled_connects_leave_nothing_open() {
    let (listener, address) = listen().await;
    for turn in 0..scaled(40, 6) {
        within_polls(1 << (turn % 10), TcpStream::connect(address)).await;
    }
    let mut client = TcpStream::connect(address).await.unwrap().proven();
    client.write_all(b"last").await.unwrap();
    drop(client);
    loop {
        let (server, _) = listener.accept().await.unwrap();
        if let Ok(1) = server.peek(&mut [0]).await {
            return assert_eq!(text(server).await, "last");
        }
    }
}

async fn aborting_a_task_closes_its_stream() {
    let (client, mut server) = pair().await;
    let mut reader = tokio::spawn(async move { server.read_u8().await });
    assert_waits(&mut reader).await;
    reader.abort();
    assert_eq!(text(client).await, "");
}

cases! {
    always: [cancelled_reads_lose_nothing],
    others: [
        cancelled_writes_send_nothing,
        cancelled_accepts_lose_no_caller,
        cancelled_connects_leave_nothing_open,
        aborting_a_task_closes_its_stream,
    ],
}
