//! What the library costs a program that has no sockets.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Readings;
use crate::metric::{Metric, Summary};

/// Few enough that most batches meet no interrupt.
const CALLS_PER_BATCH: u32 = 200;
const DOES_NOTHING: &str = "/bin/true";

pub fn time_calls(duration: Duration) -> Result<Readings> {
    let mut file = File::open("/dev/zero").context("cannot open /dev/zero")?;
    let (mut reader, mut writer) = io::pipe()?;
    let on_file = median_nanos(duration / 2, || {
        Ok((0..CALLS_PER_BATCH).try_for_each(|_| file.read_exact(&mut [0]))?)
    })?;
    let on_pipe = median_nanos(duration / 2, || {
        let mut there_and_back = || {
            writer
                .write_all(&[0])
                .and_then(|()| reader.read_exact(&mut [0]))
        };
        Ok((0..CALLS_PER_BATCH / 2).try_for_each(|_| there_and_back())?)
    })?;
    let batches = [(Metric::FileCall, on_file), (Metric::PipeCall, on_pipe)];
    Ok(Readings {
        figures: batches
            .map(|(metric, nanos)| (metric, nanos / f64::from(CALLS_PER_BATCH)))
            .into(),
        ..Readings::default()
    })
}

pub fn time_start_up(duration: Duration) -> Result<Readings> {
    let nanos = median_nanos(duration, || {
        let status = Command::new(DOES_NOTHING).status();
        let status = status.with_context(|| format!("cannot start {DOES_NOTHING}"))?;
        ensure!(status.success(), "{DOES_NOTHING} failed ({status})");
        Ok(())
    })?;
    Ok(Readings {
        figures: vec![(Metric::StartUp, nanos)],
        ..Readings::default()
    })
}

/// Repeats `step` for `duration`, and returns the time that it usually takes.
pub fn median_nanos(duration: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut times, mut last) = (Vec::new(), Instant::now());
    let deadline = last + duration;
    while last < deadline {
        step()?;
        let now = Instant::now();
        times.push((now - last).as_nanos() as f64);
        last = now;
    }
    Ok(Summary::of(times).context("nothing was timed")?.median)
}
