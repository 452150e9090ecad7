//! Keeps a connection busy until it has left TCP, so that a round does not time its upgrade.

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{SETTLED, say};
use crate::traffic::TcpLane;

const SLICE: Duration = Duration::from_millis(100);
/// TCP is quiet when it carries less than one byte in so many: a full ring spills now and then.
const QUIET_DIVISOR: u64 = 100;

/// How a client spends its round.
pub struct Plan {
    pub duration: Duration,
    pub settle: Option<Duration>,
    pub lane: TcpLane,
}

impl Plan {
    /// `work` runs for the time given, and returns the bytes that it moved. The result is the
    /// bytes on TCP so far, which are not the round's.
    pub fn settle(&self, work: impl FnMut(Duration) -> Result<u64>) -> Result<u64> {
        let Some(limit) = self.settle else {
            return Ok(0);
        };
        until_quiet(limit, work, || self.lane.bytes())?;
        say(SETTLED)?;
        // Our parent reads both ends' processor clocks, and then ends our input.
        io::copy(&mut io::stdin(), &mut io::sink())?;
        self.lane.bytes()
    }
}

fn until_quiet(
    limit: Duration,
    mut work: impl FnMut(Duration) -> Result<u64>,
    mut bytes_on_tcp: impl FnMut() -> Result<u64>,
) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < limit {
        let before = bytes_on_tcp()?;
        let moved = work(SLICE)?;
        if bytes_on_tcp()?.saturating_sub(before) <= moved / QUIET_DIVISOR {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How many slices of 1,000 bytes run, when TCP carries so many bytes of each.
    fn slices_run(limit: Duration, on_tcp: impl Fn(usize) -> u64) -> usize {
        let (mut slices, total) = (0, Cell::new(0));
        let work = |_| {
            total.set(total.get() + on_tcp(slices));
            slices += 1;
            Ok(1000)
        };
        until_quiet(limit, work, || Ok(total.get())).unwrap();
        slices
    }

    #[test]
    fn one_direction_off_tcp_is_not_enough() {
        let limit = Duration::from_secs(60);
        assert_eq!(slices_run(limit, |slice| [1000, 1000, 500, 10][slice]), 4);
    }

    #[test]
    fn a_connection_that_stays_on_tcp_is_given_up_on() {
        assert!(slices_run(SLICE, |_| 1000) > 0);
        assert_eq!(slices_run(Duration::ZERO, |_| 1000), 0);
    }
}
