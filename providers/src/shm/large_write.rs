//! Chooses, for a queue pair's large writes, between ordinary stores and stores that skip the cache.
//!
//! When the two cores share a cache, ordinary stores are the faster. When they do not, each line
//! must first be taken from the reader, and skipping the cache is up to three times faster. Nothing
//! reliable says which is so, and the scheduler can change it, so both are timed now and then.

use std::time::Instant;

use rsocket_verbs::Window;

/// The least size of a large write. Smaller ones are about latency, and belong in the cache.
pub const MIN_BYTES: usize = 8 << 10;

/// A trial warms up for this many bytes, more than a ring holds, and then times as many.
const TRIAL: u64 = 1 << 20;
/// The first trial waits until the ring's pages have been touched.
const FIRST_TRIAL: u64 = 2 * TRIAL;
const PERIOD: u64 = 128 * TRIAL;

#[derive(Default)]
pub struct LargeWriter {
    /// Bytes in large writes.
    written: u64,
    /// Nanoseconds and bytes of this period's trials: ordinary, then skipping the cache.
    trials: [(u64, u64); 2],
    skips_cache: bool,
}

impl LargeWriter {
    #[inline(never)]
    pub fn write(&mut self, to: Window<'_>, bytes: &[u8]) -> Option<()> {
        let (skips_cache, is_timed) = self.plan();
        let start = is_timed.then(Instant::now);
        if skips_cache {
            to.write_uncached(0, bytes)
        } else {
            to.write(0, bytes)
        }?;
        let nanos = start.map(|start| start.elapsed().as_nanos() as u64);
        self.record(skips_cache, bytes.len() as u64, nanos);
        Some(())
    }

    /// Whether the next write skips the cache, and whether it is timed.
    fn plan(&self) -> (bool, bool) {
        match self.written.wrapping_sub(FIRST_TRIAL) % PERIOD / TRIAL {
            step @ 0..4 => (step >= 2, step % 2 == 1),
            _ => (self.skips_cache, false),
        }
    }

    fn record(&mut self, skipped_cache: bool, bytes: u64, nanos: Option<u64>) {
        self.written += bytes;
        if let Some(nanos) = nanos {
            let trial = &mut self.trials[usize::from(skipped_cache)];
            *trial = (trial.0 + nanos, trial.1 + bytes);
        } else if self.trials[1].1 > 0 {
            let [ordinary, skipping] =
                std::mem::take(&mut self.trials).map(|(nanos, bytes)| nanos as f64 / bytes as f64);
            // Skipping the cache makes the reader fetch from memory, so it must win clearly.
            self.skips_cache = skipping * 1.5 < ordinary;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of writes that skip the cache, in a period with these costs.
    fn share_skipping(writer: &mut LargeWriter, costs: [u64; 2]) -> f64 {
        let writes = PERIOD / (32 << 10);
        let skipping = (0..writes).filter(|_| {
            let (skips, is_timed) = writer.plan();
            let nanos = is_timed.then_some(costs[usize::from(skips)]);
            writer.record(skips, 32 << 10, nanos);
            skips
        });
        skipping.count() as f64 / writes as f64
    }

    #[test]
    fn the_choice_follows_the_costs_as_they_change() {
        let mut writer = LargeWriter::default();
        assert!(share_skipping(&mut writer, [2000, 1500]) < 0.05);
        assert!(share_skipping(&mut writer, [7000, 1500]) > 0.95);
        assert!(share_skipping(&mut writer, [1000, 1500]) < 0.05);
    }
}
