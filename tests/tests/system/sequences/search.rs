//! Makes a sequence from each seed, and shrinks one that differs from the oracle.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::sequences::generate::sequence;
use crate::sequences::judge::{Agreement, Difference, Subject, judge};

const SHRINKING_TIME: Duration = Duration::from_secs(60);

/// Seconds. A sequence that hangs does so at most attempts to shrink it.
const SHRINKING_TIMEOUT: u32 = 1;

pub struct Failure {
    pub seed: u64,
    pub original: Vec<String>,
    pub shrunk: Vec<String>,
    difference: Difference,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Difference { subject, report } = &self.difference;
        let (seed, from, to) = (self.seed, self.original.len(), self.shrunk.len());
        writeln!(
            formatter,
            "TEST_SEED={seed} differs, shrunk from {from} steps to {to}"
        )?;
        writeln!(formatter, "{report}")?;
        writeln!(formatter, "replay: {}", subject.replay(&self.shrunk))
    }
}

impl Failure {
    /// Keeps `steps` if they differ too.
    fn try_instead(&mut self, steps: Vec<String>) -> bool {
        if steps == self.shrunk {
            return true;
        }
        let subject = [self.difference.subject];
        let Err(difference) = judge(&subject, &steps, Some(SHRINKING_TIMEOUT)) else {
            return false;
        };
        (self.shrunk, self.difference) = (steps, difference);
        true
    }

    /// Tries without each half, then each quarter and so on, until no single step can go.
    fn drop_steps(&mut self, deadline: Instant) {
        let mut length = self.shrunk.len().div_ceil(2);
        while length > 0 {
            let (before, mut end) = (self.shrunk.len(), self.shrunk.len());
            while end > 0 && Instant::now() < deadline {
                let (mut steps, start) = (self.shrunk.clone(), end.saturating_sub(length));
                steps.drain(start..end);
                self.try_instead(steps);
                end = start;
            }
            if length > 1 || self.shrunk.len() == before {
                length /= 2;
            }
        }
    }

    /// Bisects each step's last number, which is a size or a count.
    fn lower_numbers(&mut self, deadline: Instant) {
        for index in 0..self.shrunk.len() {
            let step = self.shrunk[index].clone();
            let Some((words, Ok(number))) = step
                .rsplit_once(' ')
                .map(|(words, last)| (words, last.parse::<usize>()))
            else {
                continue;
            };
            let (mut low, mut high) = (0, number);
            while low < high && Instant::now() < deadline {
                let (mut steps, middle) = (self.shrunk.clone(), low.midpoint(high));
                steps[index] = format!("{words} {middle}");
                match self.try_instead(steps) {
                    true => high = middle,
                    false => low = middle + 1,
                }
            }
        }
    }

    pub fn shrink(mut self) -> Self {
        let deadline = Instant::now() + SHRINKING_TIME;
        self.drop_steps(deadline);
        self.lower_numbers(deadline);
        self.drop_steps(deadline);
        self
    }
}

/// Judges the sequence of each seed in turn.
pub fn search(
    subjects: &[Subject],
    seeds: Range<u64>,
) -> impl Iterator<Item = Result<Agreement, Box<Failure>>> {
    let strategy = sequence();
    seeds.map(move |seed| {
        let mut runner = TestRunner::new(Config {
            rng_seed: RngSeed::Fixed(seed),
            ..Config::default()
        });
        let steps = strategy.new_tree(&mut runner).expect("steps").current();
        judge(subjects, &steps, None).map_err(|difference| {
            Box::new(Failure {
                seed,
                original: steps.clone(),
                shrunk: steps,
                difference,
            })
        })
    })
}
