//! Test messages that reveal loss, repetition, reordering and damage, and cost little to check.
//!
//! A message is fixed noise with an 8-byte *stamp* at the start of every page, which depends on the
//! numbers of the message and the page. Only the stamps change from one message to the next.

use memmap2::MmapMut;

pub const STAMP_SPACING: usize = 4096;
pub const STAMP_BYTES: usize = size_of::<u64>();

pub struct Pattern {
    bytes: MmapMut,
}

/// A zeroed, page-aligned buffer. The speed of a copy can halve with its alignment.
pub fn aligned_buffer(size: usize) -> MmapMut {
    MmapMut::map_anon(size).expect("memory for a message")
}

impl Pattern {
    pub fn new(size: usize) -> Self {
        let mut bytes = aligned_buffer(size);
        for (offset, byte) in (0..).zip(&mut *bytes) {
            *byte = (scramble(offset) >> 56) as u8;
        }
        Self { bytes }
    }

    /// The message with this number.
    pub fn message(&mut self, number: u64) -> &[u8] {
        for (page, stamp) in self.bytes.chunks_mut(STAMP_SPACING).zip(stamps(number)) {
            match page.first_chunk_mut() {
                Some(start) => *start = stamp,
                None => page.copy_from_slice(&stamp[..page.len()]),
            }
        }
        &self.bytes
    }
}

/// Whether every page of `message` starts as it does in the message with this number.
pub fn has_stamps(message: &[u8], number: u64) -> bool {
    let mut pages = message.chunks(STAMP_SPACING).zip(stamps(number));
    pages.all(|(page, stamp)| match page.first_chunk() {
        Some(start) => *start == stamp,
        None => stamp.starts_with(page),
    })
}

fn stamps(number: u64) -> impl Iterator<Item = [u8; STAMP_BYTES]> {
    let first = scramble(number);
    (0..).map(move |page| first.wrapping_add(page).to_le_bytes())
}

/// Multiplying by 2^64 over the golden ratio spreads neighbours far apart.
fn scramble(value: u64) -> u64 {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_any_size_carries_its_own_number() {
        for size in [1, 7, 64, 4096, 4099, 128 << 10] {
            let mut pattern = Pattern::new(size);
            let message = pattern.message(5);
            assert_eq!(message.len(), size);
            assert!(has_stamps(message, 5), "{size}");
            assert!(!has_stamps(message, 6), "{size}");
        }
    }

    #[test]
    fn stale_swapped_and_shifted_pages_are_noticed() {
        let mut pattern = Pattern::new(3 * 4096);
        let old = pattern.message(1).to_vec();
        let good = pattern.message(2).to_vec();
        let stale = [&good[..8192], &old[8192..]].concat();
        let swapped = [&good[..4096], &good[8192..], &good[4096..8192]].concat();
        let shifted = [&good[..100], &good[101..], &[0]].concat();
        for damaged in [stale, swapped, shifted] {
            assert!(!has_stamps(&damaged, 2));
        }
    }
}
