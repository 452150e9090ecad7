//! The `connect` workload: one request on each new connection. No connection lasts long enough to
//! leave TCP, so this shows what the library's hooks cost.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::connection::Connection;
use super::pattern::Pattern;
use super::plan::Plan;
use crate::metric::Metric;
use crate::sample::{Sample, Work};

/// The server closes first, so that the client never runs out of ports.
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
    plan: &Plan,
) -> Result<Sample> {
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
    rate_for(plan.warm_up())?;
    let figures = vec![(Metric::RequestRate, rate_for(plan.duration)?)];
    Ok(Sample::new(figures, Work::Requests(requests), None))
}
