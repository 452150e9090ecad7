//! Tasks that share a stream, or a runtime with one.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use super::support::pair;
use super::{TcpListener, TcpStream, cases};
use crate::harness::{BRIEF, scaled};
use crate::tasks::{assert_waits, within_polls};

const _: () = {
    const fn is_shareable<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    is_shareable::<TcpStream>();
    is_shareable::<TcpListener>();
};

async fn a_stream_wakes_the_task_that_it_has_moved_to() {
    let (mut client, mut server) = pair().await;
    for turn in 0..scaled(10, 4) as u8 {
        assert_waits(server.read_u8()).await;
        let mut next = tokio::spawn(async move { (server.read_u8().await.unwrap(), server) });
        if turn % 2 == 0 {
            assert_waits(&mut next).await;
        }
        client.write_u8(turn).await.unwrap();
        let got;
        (got, server) = next.await.unwrap();
        assert_eq!(got, turn);
    }
}

async fn every_task_that_waits_is_woken_though_the_last_has_left() {
    let (mut client, server) = pair().await;
    let (server, mut peekers) = (Arc::new(server), JoinSet::new());
    for server in vec![Arc::clone(&server); 4] {
        peekers.spawn(async move { server.peek(&mut [0; 2]).await.unwrap() });
    }
    assert_waits(peekers.join_next()).await;
    assert_waits(server.readable()).await;
    client.write_all(b"!").await.unwrap();
    assert_eq!(peekers.join_all().await, [1; 4]);
}

async fn a_stream_that_is_always_ready_lets_others_run() {
    let (mut client, server) = pair().await;
    client.write_all(&[0; 5000]).await.unwrap();
    while server.peek(&mut [0; 5000]).await.unwrap() < 5000 {}
    let mut server = server;
    let reading = async {
        for _ in 0..5000 {
            server.read_u8().await.unwrap();
        }
    };
    assert_eq!(within_polls(1, reading).await, None);
    let writing = async {
        for _ in 0..5000 {
            client.write_u8(0).await.unwrap();
        }
    };
    assert_eq!(within_polls(1, writing).await, None);
}

async fn busy_streams_starve_neither_timers_nor_a_quiet_one() {
    let (stop, mut busy) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
    for stop in vec![Arc::clone(&stop); scaled(4, 1)] {
        let (mut client, mut server) = pair().await;
        busy.spawn(async move {
            while !stop.load(Relaxed) {
                client.write_u8(1).await.unwrap();
                assert_eq!(client.read_u8().await.unwrap(), 2);
            }
        });
        busy.spawn(async move {
            while let Ok(byte) = server.read_u8().await {
                server.write_u8(byte + 1).await.unwrap();
            }
        });
    }
    let (mut client, mut server) = pair().await;
    let quiet = tokio::spawn(async move { server.read_u8().await.unwrap() });
    tokio::time::sleep(BRIEF).await;
    client.write_u8(3).await.unwrap();
    assert_eq!(quiet.await.unwrap(), 3);
    stop.store(true, Relaxed);
    busy.join_all().await;
}

cases! {
    always: [],
    others: [
        a_stream_wakes_the_task_that_it_has_moved_to,
        every_task_that_waits_is_woken_though_the_last_has_left,
        a_stream_that_is_always_ready_lets_others_run,
        busy_streams_starve_neither_timers_nor_a_quiet_one,
    ],
}
