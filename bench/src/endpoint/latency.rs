//! Records how long operations take, and turns the times into percentiles.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;

use crate::metric::{Metric, Summary};

/// Nanoseconds up to a minute, to three digits. With fixed bounds, recording never allocates.
pub fn histogram() -> Result<Histogram<u64>> {
    Ok(Histogram::new_with_max(60_000_000_000, 3)?)
}

pub fn percentiles(round_trips: &Histogram<u64>) -> Vec<(Metric, f64)> {
    let at = |quantile| round_trips.value_at_quantile(quantile) as f64;
    vec![
        (Metric::RoundTripP50, at(0.5)),
        (Metric::RoundTripP99, at(0.99)),
        (Metric::RoundTripP999, at(0.999)),
    ]
}

pub fn median(values: Vec<f64>) -> Result<f64> {
    Ok(Summary::of(values).context("nothing was timed")?.median)
}

/// Repeats `step` for `duration`, and returns the median time that it takes.
pub fn median_nanos(duration: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut times, mut last) = (Vec::new(), Instant::now());
    let deadline = last + duration;
    while last < deadline {
        step()?;
        let now = Instant::now();
        times.push((now - last).as_nanos() as f64);
        last = now;
    }
    median(times)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_those_of_the_recorded_times() {
        let mut times = histogram().unwrap();
        (1..=2000).for_each(|time| times.saturating_record(time));
        let values = percentiles(&times).into_iter().map(|(_, value)| value);
        assert_eq!(Vec::from_iter(values), [1000.0, 1980.0, 1998.0]);
    }
}
