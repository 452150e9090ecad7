//! The bookkeeping of a receive ring: blocks that are offered to the sender as windows, filled by it,
//! and read, all in one order. The code deals in offsets, and never touches the memory.
//!
//! A connection starts on a few small blocks, so that thousands of connections touch little memory
//! and stay in cache. The large blocks, at higher offsets, are offered only for heavy traffic.

use std::collections::VecDeque;
use std::ops::Range;

use super::message::Violation;

/// The sizes of a ring. Only the count of large blocks may be zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Geometry {
    pub small_block: usize,
    pub small_blocks: usize,
    pub large_block: usize,
    pub large_blocks: usize,
    /// How many messages the sender may have outstanding. At least 8.
    pub credits: u16,
}

impl Geometry {
    /// For a stream beside TCP. On shared memory, the small blocks and the queues just fill three pages.
    pub const DEFAULT: Self = Self {
        small_block: 1856,
        small_blocks: 4,
        large_block: 64 << 10,
        large_blocks: 8,
        credits: 480,
    };

    /// For a native stream, which has no TCP to spill to and so needs large windows from the start.
    pub const NATIVE: Self = Self {
        small_block: 128 << 10,
        small_blocks: 4,
        large_blocks: 0,
        ..Self::DEFAULT
    };

    pub const fn small_bytes(&self) -> usize {
        self.small_block * self.small_blocks
    }

    /// More unread bytes than this show that the small blocks are too small.
    pub const fn growth_threshold(&self) -> usize {
        (self.small_bytes() / 2).next_power_of_two()
    }

    pub const fn large_bytes(&self) -> usize {
        self.large_block * self.large_blocks
    }

    pub const fn bytes(&self) -> usize {
        self.small_bytes() + self.large_bytes()
    }
}

/// Blocks of one size, used in turn.
#[derive(Debug, Default)]
struct Pool {
    start: usize,
    block: usize,
    count: usize,
    next: usize,
    in_use: usize,
}

impl Pool {
    fn take(&mut self) -> Option<Range<usize>> {
        if self.in_use == self.count {
            return None;
        }
        let start = self.start + self.next * self.block;
        (self.next, self.in_use) = ((self.next + 1) % self.count, self.in_use + 1);
        Some(start..start + self.block)
    }
}

#[derive(Debug, Default)]
pub struct Ring {
    small: Pool,
    large: Pool,
    /// Whether new windows come from the large blocks.
    pub is_large: bool,
    /// The parts of the offered blocks that have not been read, oldest first.
    offered: VecDeque<Range<usize>>,
    /// Offered bytes that the sender has yet to write.
    unfilled: usize,
    unread: usize,
}

impl Ring {
    pub fn new(geometry: &Geometry) -> Self {
        let mut ring = Self::default();
        (ring.small.block, ring.small.count) = (geometry.small_block, geometry.small_blocks);
        (ring.large.block, ring.large.count) = (geometry.large_block, geometry.large_blocks);
        ring.large.start = geometry.small_bytes();
        ring
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Whether every window that was offered has been filled.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.unfilled == 0
    }

    /// Takes the next block to grant, if one is free and the sender's table of `slots` has room.
    #[inline]
    pub fn offer(&mut self, slots: usize) -> Option<Range<usize>> {
        if self.offered.len() >= slots && self.windows_held() >= slots {
            return None;
        }
        let block = match self.is_large {
            true => self.large.take()?,
            false => self.small.take()?,
        };
        self.unfilled += block.len();
        self.offered.push_back(block.clone());
        Some(block)
    }

    /// The blocks that the sender has yet to fill, each of which takes one of its slots.
    fn windows_held(&self) -> usize {
        let mut left = self.unfilled;
        let has_room = |block: &&Range<usize>| {
            let before = left;
            left = left.saturating_sub(block.len());
            before > 0
        };
        self.offered.iter().rev().take_while(has_room).count()
    }

    #[inline]
    pub fn fill(&mut self, bytes: usize) -> Result<(), Violation> {
        let window = self.unfilled;
        let overflow = Violation::Overflow { bytes, window };
        self.unfilled = window.checked_sub(bytes).ok_or(overflow)?;
        self.unread += bytes;
        Ok(())
    }

    /// The contiguous unread bytes that follow the first `skip`. Empty if there are no more.
    #[inline(always)]
    pub fn readable(&self, mut skip: usize) -> Range<usize> {
        if let (0, Some(block)) = (skip, self.offered.front()) {
            return block.start..block.end.min(block.start + self.unread);
        }
        let left = self.unread.saturating_sub(skip);
        for block in &self.offered {
            if skip < block.len() {
                let start = block.start + skip;
                return start..block.end.min(start + left);
            }
            skip -= block.len();
        }
        0..0
    }

    #[inline]
    pub fn read_offset(&self) -> Option<usize> {
        self.offered.front().map(|block| block.start)
    }

    /// Records that `bytes` were read, and returns whether that freed a block.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) -> bool {
        match self.offered.front_mut() {
            Some(block) if bytes <= self.unread && block.start + bytes < block.end => {
                block.start += bytes;
                self.unread -= bytes;
                false
            }
            _ => self.consume_blocks(bytes),
        }
    }

    #[inline(never)]
    fn consume_blocks(&mut self, bytes: usize) -> bool {
        let (mut left, mut freed) = (bytes.min(self.unread), false);
        self.unread -= left;
        while let (Some(block), 1..) = (self.offered.front_mut(), left) {
            let part = left.min(block.len());
            block.start += part;
            left -= part;
            if block.start == block.end {
                match block.end <= self.large.start {
                    true => self.small.in_use -= 1,
                    false => self.large.in_use -= 1,
                }
                self.offered.pop_front();
                freed = true;
            }
        }
        freed
    }
}
