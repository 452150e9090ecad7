//! Tells the process that created an object from a forked child that holds a copy of it.

use rustix::process::getpid;

use crate::generation::generation;

/// A pid and a fork generation. Unlike the generation alone it also tells siblings and `vfork`
/// children apart, at the cost of a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessId(u64);

impl ProcessId {
    pub fn current() -> Self {
        Self(u64::from(generation()) << 32 | getpid().as_raw_pid() as u64)
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    /// The id as one word, for storing in an atomic. It is never zero.
    pub fn to_bits(self) -> u64 {
        self.0
    }
}
