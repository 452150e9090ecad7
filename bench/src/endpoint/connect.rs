//! One request on each connection, which is too few for an upgrade: it shows what the hooks cost.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::connection::Connection;
use super::pattern::Pattern;
use super::{Readings, WARM_UP_DIVISOR};
use crate::metric::Metric;

/// It closes first, so that the client never runs out of ports.
pub fn serve<Socket: Connection>(listener: &Socket::Listener, size: usize) -> Result<()> {
    let mut request = vec![0; size];
    loop {
        let mut socket = Socket::accept(listener).context("cannot accept")?;
        socket.read_exact(&mut request).context("cannot receive")?;
        socket.write_all(&request).context("cannot send")?;
    }
}

pub fn drive<Socket: Connection>(
    connect: impl Fn() -> Result<Socket>,
    size: usize,
    duration: Duration,
) -> Result<Readings> {
    let (mut pattern, mut reply, mut requests) = (Pattern::new(size), Vec::new(), 0);
    let mut rate_for = |duration| -> Result<f64> {
        let (started, first) = (Instant::now(), requests);
        while requests == first || started.elapsed() < duration {
            let (mut socket, request) = (connect()?, pattern.message(requests));
            socket.write_all(request).context("cannot send")?;
            reply.clear();
            socket.read_to_end(&mut reply).context("cannot receive")?;
            ensure!(reply == request, "message {requests} came back damaged");
            requests += 1;
        }
        Ok((requests - first) as f64 / started.elapsed().as_secs_f64())
    };
    rate_for(duration / WARM_UP_DIVISOR)?;
    Ok(Readings {
        figures: vec![(Metric::RequestRate, rate_for(duration)?)],
        requests: Some(requests),
        ..Readings::default()
    })
}
