//! Tags the `data` of our own entries in a kernel epoll set, to tell them from the program's, whose
//! `data` may be anything.

use std::num::NonZeroUsize;

use once_cell::race::OnceNonZeroUsize;
use rsocket_sys::clock;
use rustix::rand::{GetRandomFlags, getrandom};

/// How many low bits of `data` carry a value of ours. The tag fills the rest.
pub const VALUE_BITS: u32 = 24;

/// 40 bits that start no pointer or small number, and are otherwise random. A forked child keeps the tag.
static TAG: OnceNonZeroUsize = OnceNonZeroUsize::new();

fn choose() -> NonZeroUsize {
    let mut bytes = clock::now().to_le_bytes();
    // The time serves if there is no randomness yet.
    let _ = getrandom(&mut bytes[..], GetRandomFlags::NONBLOCK);
    let random = u64::from_le_bytes(bytes) & ((1 << 36) - 1);
    NonZeroUsize::MIN.saturating_add((0xb << 36 | random) as usize - 1)
}

/// The `data` for an entry of ours.
pub fn encode(value: usize) -> u64 {
    debug_assert!(value < 1 << VALUE_BITS);
    (TAG.get_or_init(choose).get() << VALUE_BITS | value) as u64
}

/// The value in an entry of ours, or `None` for the program's own data.
#[inline]
pub fn decode(data: u64) -> Option<usize> {
    let data = data as usize;
    (data >> VALUE_BITS == TAG.get()?.get()).then_some(data & ((1 << VALUE_BITS) - 1))
}
