//! Tells the process that made something from a forked child that holds a copy.

use rustix::process::getpid;

use crate::generation::generation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessId(u64);

impl ProcessId {
    pub fn current() -> Self {
        Self(u64::from(generation()) << 32 | getpid().as_raw_pid() as u64)
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    /// For keeping in an atomic. It is never zero.
    pub fn to_bits(self) -> u64 {
        self.0
    }
}
