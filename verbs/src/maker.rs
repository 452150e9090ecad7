//! Tells the process that made something from a forked child that holds a copy.

use rustix::process::getpid;

use crate::generation::generation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Maker(u64);

impl Maker {
    pub fn this_process() -> Self {
        Self(u64::from(generation()) << 32 | getpid().as_raw_pid() as u64)
    }

    pub fn is_this_process(self) -> bool {
        self == Self::this_process()
    }

    /// For keeping in an atomic. It is never zero.
    pub fn to_bits(self) -> u64 {
        self.0
    }
}
