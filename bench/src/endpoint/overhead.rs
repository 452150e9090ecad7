//! The workloads that show what the library's hooks cost. `calls` and `start-up` use no sockets.
//! `connect` makes one request on each new connection, none of which lasts long enough to leave TCP.

use std::fs::File;
use std::hint::black_box;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::connection::Connection;
use super::latency::{median, median_nanos};
use super::pattern::Pattern;
use super::plan::Plan;
use crate::metric::Metric;
use crate::sample::{Sample, Work};
use crate::sys::IoFunctions;

/// A batch is short enough that most batches meet no interrupt.
const CALLS_PER_BATCH: u32 = 200;
const DOES_NOTHING: &str = "/bin/true";

pub fn time_calls(duration: Duration) -> Result<Sample> {
    let file = File::open("/dev/zero").context("cannot open /dev/zero")?;
    let (reader, writer) = io::pipe()?;
    let [file, reader, writer] = [file.as_fd(), reader.as_fd(), writer.as_fd()];
    let [on_file, added_on_file] = compare_with_libc(duration / 2, |calls| {
        calls.read_byte(file) && calls.read_byte(file)
    })?;
    let [on_pipe, added_on_pipe] = compare_with_libc(duration / 2, |calls| {
        calls.write_byte(writer) && calls.read_byte(reader)
    })?;
    Ok(Sample::of_figures(vec![
        (Metric::FileCall, on_file),
        (Metric::PipeCall, on_pipe),
        (Metric::AddedToFileCall, added_on_file),
        (Metric::AddedToPipeCall, added_on_pipe),
    ]))
}

/// Returns the time of a call, and how much more that is than with libc's own function. Two
/// processes differ by more than a hook costs, so the two kinds take turns in one process.
fn compare_with_libc(
    duration: Duration,
    two_calls: impl Fn(IoFunctions) -> bool,
) -> Result<[f64; 2]> {
    let own = IoFunctions::of_libc().context("cannot find libc's own read and write")?;
    let time = |calls: IoFunctions| {
        let (calls, start) = (black_box(calls), Instant::now());
        let has_worked = (0..CALLS_PER_BATCH / 2).all(|_| two_calls(calls));
        ensure!(has_worked, "a call failed: {}", io::Error::last_os_error());
        Ok(start.elapsed().as_nanos() as f64 / f64::from(CALLS_PER_BATCH))
    };
    let (deadline, mut times, mut added) = (Instant::now() + duration, Vec::new(), Vec::new());
    while times.is_empty() || Instant::now() < deadline {
        let (hooked, plain) = (time(IoFunctions::AS_LINKED)?, time(own)?);
        times.push(hooked);
        added.push(hooked - plain);
    }
    Ok([median(times)?, median(added)?])
}

pub fn time_start_up(duration: Duration) -> Result<Sample> {
    let nanos = median_nanos(duration, || {
        let status = Command::new(DOES_NOTHING).status();
        let status = status.with_context(|| format!("cannot start {DOES_NOTHING}"))?;
        ensure!(status.success(), "{DOES_NOTHING} failed ({status})");
        Ok(())
    })?;
    Ok(Sample::of_figures(vec![(Metric::StartUp, nanos)]))
}

/// The server closes first, so that the client never runs out of ports.
pub fn serve_connections<S: Connection>(accept: impl Fn() -> Result<S>, size: usize) -> Result<()> {
    let mut request = vec![0; size];
    loop {
        let mut socket = accept()?;
        socket.read_exact(&mut request).context("cannot receive")?;
        socket.write_all(&request).context("cannot send")?;
    }
}

pub fn time_connections<Socket: Connection>(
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
