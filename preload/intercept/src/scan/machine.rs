//! The processors whose code the scanner can read, whichever it runs on, and the decoder for each.

use super::instruction::{Abi, Instruction};
use super::{aarch64, x86};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Machine {
    X86_64,
    Aarch64,
}

impl Machine {
    pub fn abi(self) -> &'static Abi {
        match self {
            Self::X86_64 => &x86::ABI,
            Self::Aarch64 => &aarch64::ABI,
        }
    }

    /// Decodes the start of `bytes`, which is at `address`.
    pub fn decode(self, bytes: &[u8], address: u64) -> Instruction {
        match self {
            Self::X86_64 => x86::decode(bytes, address),
            Self::Aarch64 => aarch64::decode(bytes, address),
        }
    }
}
