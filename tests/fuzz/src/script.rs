//! What the stateful targets share: how an input becomes a list of steps.

use arbitrary::{Arbitrary, Unstructured};
use rsocket_core::protocol::Geometry;

/// Reads a value from the input. `FUZZ_SHOW=1` prints it, which explains a crash.
pub fn decode<'a, T: Arbitrary<'a> + std::fmt::Debug>(input: &'a [u8]) -> Option<T> {
    static SHOWS: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| std::env::var_os("FUZZ_SHOW").is_some());
    let value = T::arbitrary_take_rest(Unstructured::new(input)).ok()?;
    if *SHOWS {
        eprintln!("{value:#?}");
    }
    Some(value)
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Line<Step> {
    Do(Step),
    /// Repeats the last few steps, so that a short input can fill a ring or use up its credits.
    Again {
        last: u8,
        times: u8,
    },
}

/// The steps that `lines` stand for, up to `most`.
pub fn unroll<Step>(lines: &[Line<Step>], most: usize) -> Vec<&Step> {
    let mut steps = Vec::new();
    for line in lines {
        match *line {
            Line::Do(ref step) => steps.push(step),
            Line::Again { last, times } => {
                let body = steps.len().saturating_sub(usize::from(last % 8) + 1)..steps.len();
                (0..times).for_each(|_| steps.extend_from_within(body.clone()));
            }
        }
        if steps.len() >= most {
            break;
        }
    }
    steps.truncate(most);
    steps
}

/// A ring that is small enough for a short input to fill.
#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Sizes {
    pub block: u8,
    pub blocks: u8,
    pub credits: u8,
}

impl Sizes {
    pub fn geometry(self, is_native: bool) -> Geometry {
        let small_block = 64 << (self.block % 8);
        Geometry {
            small_block,
            small_blocks: 1 + usize::from(self.blocks % 20),
            large_block: 4 * small_block,
            large_blocks: if is_native { 0 } else { 8 },
            credits: 8 + 2 * u16::from(self.credits),
        }
    }
}

/// Immediate data in which every operation, and every small value, is a likely one.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Immediate {
    Small { operation: u8, value: u8 },
    Any(u32),
}

impl Immediate {
    pub fn bits(self) -> u32 {
        match self {
            Self::Small { operation, value } => u32::from(operation) << 29 | u32::from(value),
            Self::Any(bits) => bits,
        }
    }
}
