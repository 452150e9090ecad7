//! What the cases do with futures, whichever stream they are of.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::harness::{BRIEF, pattern};

/// Writes so much of the pattern, and shuts down.
pub async fn send(mut sink: impl AsyncWrite + Unpin, total: usize) {
    let (mut sent, mut turn) = (0, 0);
    while sent < total {
        let len = pattern::size(turn, 100_000).min(total - sent);
        sink.write_all(&pattern::bytes(sent, len)).await.unwrap();
        (sent, turn) = (sent + len, turn + 1);
    }
    sink.shutdown().await.unwrap();
}

/// Checks everything up to the end of the stream, and returns how much that was.
pub async fn receive(mut source: impl AsyncRead + Unpin) -> usize {
    let (mut buffer, mut got, mut turn) = (vec![0; 70_000], 0, 0);
    loop {
        let room = &mut buffer[..pattern::size(turn, 70_000)];
        let len = source.read(room).await.unwrap();
        if len == 0 {
            return got;
        }
        pattern::check(got, &buffer[..len]);
        (got, turn) = (got + len, turn + 1);
    }
}

/// Writes the pattern until a write has to be cancelled, and returns how much went.
pub async fn fill(mut sink: impl AsyncWrite + Unpin) -> usize {
    let mut sent = 0;
    while let Ok(len) = timeout(BRIEF, sink.write(&pattern::bytes(sent, 50_000))).await {
        sent += len.unwrap();
    }
    sent
}

pub async fn text(mut source: impl AsyncRead + Unpin) -> String {
    let mut text = String::new();
    source.read_to_string(&mut text).await.unwrap();
    text
}

/// Polls it for long enough that it goes to sleep.
pub async fn assert_waits(future: impl Future) {
    assert!(timeout(BRIEF, future).await.is_err(), "it did not wait");
}

/// Drops it unless it is ready within so many polls.
pub async fn within_polls<F: Future>(polls: usize, future: F) -> Option<F::Output> {
    let mut future: Pin<&mut F> = pin!(future);
    for _ in 0..polls {
        if let Poll::Ready(output) = poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}
