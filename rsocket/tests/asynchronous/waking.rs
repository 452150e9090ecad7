//! What wakes a task, and what a connection costs while nothing does.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rsocket::Builder;
use rsocket::tokio::{Listener, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};

use crate::harness::process::{descriptors, threads, without_service};
use crate::harness::{BRIEF, Carried, any_port, on_providers, scaled};
use crate::rsocket_net::support::{join, listen, pair};
use crate::tasks::{assert_waits, receive, send, within_polls};

async fn pair_that_spins(time: Duration) -> (Stream, Stream) {
    let builder = Builder::new().spin(time).receive_ring(8192);
    let listener = Listener::from_std(builder.bind(any_port()).unwrap()).unwrap();
    let client = Stream::connect_with(&builder, listener.local_addr().unwrap());
    let client = client.await.unwrap().proven();
    (client, listener.accept().await.unwrap().0)
}

/// Only a completion channel can then tell one end of what the other has done.
async fn with_channels_alone(work: impl Future<Output = ()> + Send + 'static) {
    let runtime = Handle::current();
    let blocked = spawn_blocking(move || without_service(|| runtime.block_on(runtime.spawn(work))));
    blocked.await.unwrap().unwrap();
}

async fn no_connection_has_a_thread() {
    let (listener, address) = listen().await;
    let (before, mut readers, mut clients) = (threads(), JoinSet::new(), Vec::new());
    for _ in 0..scaled(50, 5) {
        let (client, mut server) = join(&listener, address).await;
        readers.spawn(async move { server.read_u8().await.unwrap() });
        clients.push(client);
    }
    assert_waits(readers.join_next()).await;
    assert!(threads() <= before);
    for client in &mut clients {
        client.write_u8(1).await.unwrap();
    }
    assert_eq!(readers.join_all().await, vec![1; clients.len()]);
}

async fn an_idle_task_is_not_polled_until_its_channel_wakes_it() {
    let (mut client, mut server) = pair().await;
    let polls = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&polls);
    let reader = tokio::spawn(async move {
        let mut read = pin!(server.read_u8());
        let count = poll_fn(|cx| {
            counted.fetch_add(1, Relaxed);
            read.as_mut().poll(cx)
        });
        (count.await.unwrap(), server.counters().sleeps)
    });
    // The service makes a round in this time, and must not wake it either.
    loop {
        sleep(BRIEF).await;
        let before = polls.load(Relaxed);
        sleep(Duration::from_millis(300)).await;
        if before > 0 && polls.load(Relaxed) == before {
            break;
        }
    }
    with_channels_alone(async move {
        client.write_u8(7).await.unwrap();
        assert!(matches!(reader.await.unwrap(), (7, 1..)));
    })
    .await;
}

async fn no_wake_up_is_lost_in_requests_and_answers() {
    for spin in [Duration::ZERO, Duration::from_micros(5)] {
        let (mut client, mut server) = pair_that_spins(spin).await;
        with_channels_alone(async move {
            let echo = tokio::spawn(async move {
                while let Ok(number) = server.read_u32().await {
                    server.write_u32(number).await.unwrap();
                }
            });
            for number in 0..scaled(2000, 100) as u32 {
                client.write_u32(number).await.unwrap();
                assert_eq!(client.read_u32().await.unwrap(), number);
            }
            client.shutdown().await.unwrap();
            echo.await.unwrap();
        })
        .await;
    }
}

async fn no_wake_up_is_lost_between_halves_that_share_a_channel() {
    let (client, server) = pair_that_spins(Duration::ZERO).await;
    with_channels_alone(async move {
        let (total, mut tasks) = (scaled(4 << 20, 200_000), JoinSet::new());
        for (reader, writer) in [client.into_split(), server.into_split()] {
            tasks.spawn(send(writer, total));
            tasks.spawn(async move { assert_eq!(receive(reader).await, total) });
        }
        tasks.join_all().await;
    })
    .await;
}

async fn endless_spinning_starves_neither_timers_nor_tasks() {
    let (mut client, mut server) = pair_that_spins(Duration::MAX).await;
    let reader = tokio::spawn(async move { (server.read_u8().await, server.counters()) });
    sleep(BRIEF).await;
    client.write_u8(7).await.unwrap();
    let (byte, counters) = reader.await.unwrap();
    assert_eq!((byte.unwrap(), counters.sleeps), (7, 0));
}

/// A paused clock moves on only while every task is idle.
async fn a_paused_clock_runs_past_an_idle_read() {
    let on_its_own = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let ((_client, mut server), start) = (pair().await, Instant::now());
            let hour = Duration::from_secs(3600);
            assert!(tokio::time::timeout(hour, server.read_u8()).await.is_err());
            assert!(start.elapsed() >= hour);
        });
    };
    spawn_blocking(on_its_own).await.unwrap();
}

async fn dropped_streams_and_cancelled_connects_leave_no_descriptor() {
    let round = || async {
        let (listener, address) = listen().await;
        for polls in 0..scaled(20, 3) {
            let (_client, mut server) = join(&listener, address).await;
            within_polls(50, server.read_u8()).await;
            within_polls(1 << (polls % 8), Stream::connect(listen().await.1)).await;
        }
    };
    let at_rest = || async {
        while crate::harness::process::has_service() {
            sleep(BRIEF).await;
        }
        descriptors()
    };
    round().await;
    let before = at_rest().await;
    round().await;
    assert_eq!(at_rest().await, before);
}

on_providers! {
    always: [an_idle_task_is_not_polled_until_its_channel_wakes_it],
    others: [
        no_connection_has_a_thread,
        no_wake_up_is_lost_in_requests_and_answers,
        no_wake_up_is_lost_between_halves_that_share_a_channel,
        endless_spinning_starves_neither_timers_nor_tasks,
        a_paused_clock_runs_past_an_idle_read,
        dropped_streams_and_cancelled_connects_leave_no_descriptor,
    ],
}
