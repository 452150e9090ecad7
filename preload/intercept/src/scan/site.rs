//! What the scanner reports: a *site*, which is one inline system call instruction.

use std::fmt;

use super::calls;

/// A system call instruction, and the worst call that it can make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub(super) address: u64,
    pub(super) call: Call,
}

/// The worst thing that a site can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    /// The site is in a wrapper that nothing uses.
    Unused,
    Harmless(calls::SyscallNumber),
    Matters(calls::SyscallNumber),
    Unknown,
}

impl Site {
    /// The instruction's address before relocation, as `objdump` shows it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Whether the site may touch a socket, or change the process in a way that the hooks must see.
    pub fn matters(&self) -> bool {
        matches!(self.call, Call::Matters(_) | Call::Unknown)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.call {
            Call::Unused => f.write_str("an unused call"),
            Call::Harmless(number) | Call::Matters(number) => number.fmt(f),
            Call::Unknown => f.write_str("an unknown call"),
        }?;
        write!(f, " at {:#x}", self.address)
    }
}
