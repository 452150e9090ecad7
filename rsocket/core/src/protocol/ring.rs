//! The receive ring, as blocks that are offered, filled and read in one order.
//!
//! A connection starts on a few small blocks, so that thousands of them touch little memory and
//! stay in cache. The large blocks behind those are offered only for bulk traffic.

use std::collections::VecDeque;
use std::ops::Range;

use super::Violation;

/// The sizes of a ring. Only the count of large blocks may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub small_block: usize,
    pub small_blocks: usize,
    pub large_block: usize,
    pub large_blocks: usize,
    /// At least 8.
    pub credits: u16,
}

impl Geometry {
    /// On shared memory, the small blocks and the queues just fill three pages.
    pub const DEFAULT: Self = Self {
        small_block: 1856,
        small_blocks: 4,
        large_block: 64 << 10,
        large_blocks: 8,
        credits: 480,
    };

    /// With no TCP to spill to, a sender needs a large window from the start.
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
    pub const fn crowd(&self) -> usize {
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
#[derive(Debug)]
struct Pool {
    start: usize,
    block: usize,
    count: usize,
    next: usize,
    free: usize,
}

impl Pool {
    fn new(start: usize, block: usize, count: usize) -> Self {
        Self {
            start,
            block,
            count,
            next: 0,
            free: count,
        }
    }

    fn take(&mut self) -> Option<Range<usize>> {
        self.free = self.free.checked_sub(1)?;
        let start = self.start + self.next * self.block;
        self.next = (self.next + 1) % self.count;
        Some(start..start + self.block)
    }
}

#[derive(Debug)]
pub struct Ring {
    small: Pool,
    large: Pool,
    pub bulk: bool,
    /// The parts of the offered blocks that have not been read, oldest first.
    offered: VecDeque<Range<usize>>,
    unfilled: usize,
    unread: usize,
}

impl Ring {
    pub fn new(geometry: &Geometry) -> Self {
        Self {
            small: Pool::new(0, geometry.small_block, geometry.small_blocks),
            large: Pool::new(
                geometry.small_bytes(),
                geometry.large_block,
                geometry.large_blocks,
            ),
            bulk: false,
            offered: VecDeque::new(),
            unfilled: 0,
            unread: 0,
        }
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Every window that was offered has been filled.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.unfilled == 0
    }

    /// The next block to grant, if one is free and the sender's table of `slots` has room.
    #[inline]
    pub fn offer(&mut self, slots: usize) -> Option<Range<usize>> {
        if self.offered.len() >= slots && self.windows_held() >= slots {
            return None;
        }
        let block = if self.bulk {
            &mut self.large
        } else {
            &mut self.small
        }
        .take()?;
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
        self.unfilled = window
            .checked_sub(bytes)
            .ok_or(Violation::Overflow { bytes, window })?;
        self.unread += bytes;
        Ok(())
    }

    /// Unread bytes that lie together, after the first `skip`. Empty if there are no more.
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

    /// Returns whether that freed a block.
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
                let is_small = block.end <= self.large.start;
                if is_small {
                    &mut self.small
                } else {
                    &mut self.large
                }
                .free += 1;
                self.offered.pop_front();
                freed = true;
            }
        }
        freed
    }
}
