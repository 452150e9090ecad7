//! Tells the process that made something from a forked child that holds a copy.

use rustix::process::{Pid, getpid};

#[derive(Clone, Copy, Debug)]
pub struct Maker(Pid);

impl Maker {
    pub fn this_process() -> Self {
        Self(getpid())
    }

    pub fn is_this_process(self) -> bool {
        self.0 == getpid()
    }
}
