//! Allocates ranges of an arena, a domain's shared memory. The free list is in private memory,
//! where no peer can corrupt it.

use super::arena::Extent;

const CACHE_LINE: u32 = 64;

/// Next fit: a freed range is reused as late as possible, so that a peer's request which was
/// already under way when its key was revoked is most unlikely to land in a new region.
pub struct Allocator {
    /// Sorted, and never adjacent.
    free: Vec<Extent>,
    /// Where the last allocation ended.
    cursor: u32,
    /// Memory from here on has never been handed out.
    untouched: u32,
}

pub struct Allocation {
    pub extent: Extent,
    /// Whether the range may hold an earlier owner's bytes.
    pub reused: bool,
}

fn end(extent: Extent) -> u32 {
    extent.offset + extent.len
}

impl Allocator {
    pub fn new(space: Extent) -> Self {
        Self {
            free: vec![space],
            cursor: space.offset,
            untouched: space.offset,
        }
    }

    pub fn largest_free(&self) -> u32 {
        self.free.iter().map(|hole| hole.len).max().unwrap_or(0)
    }

    pub fn allocate(&mut self, len: usize) -> Option<Allocation> {
        let len = u32::try_from(len.checked_next_multiple_of(CACHE_LINE as usize)?).ok()?;
        let (index, offset) = self.find(self.cursor, len).or_else(|| self.find(0, len))?;
        let (hole, extent) = (self.free[index], Extent { offset, len });
        let remains = [(hole.offset, offset), (end(extent), end(hole))]
            .into_iter()
            .filter(|(start, end)| start < end)
            .map(|(offset, end)| Extent {
                offset,
                len: end - offset,
            });
        self.free.splice(index..=index, remains);
        let reused = offset < self.untouched;
        self.cursor = end(extent);
        self.untouched = self.untouched.max(self.cursor);
        Some(Allocation { extent, reused })
    }

    fn find(&self, from: u32, len: u32) -> Option<(usize, u32)> {
        self.free.iter().enumerate().find_map(|(index, &hole)| {
            let offset = hole.offset.max(from);
            (end(hole).saturating_sub(offset) >= len).then_some((index, offset))
        })
    }

    pub fn free(&mut self, extent: Extent) {
        let is_before = |hole: &Extent| hole.offset < extent.offset;
        let index = self.free.partition_point(is_before);
        self.free.insert(index, extent);
        self.free.dedup_by(|next, previous| {
            let touching = end(*previous) == next.offset;
            if touching {
                previous.len += next.len;
            }
            touching
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ranges_never_overlap_and_all_come_back(
            steps in prop::collection::vec((1..3000usize, any::<prop::sample::Index>(), any::<bool>()), 0..200)
        ) {
            let space = Extent { offset: 128, len: 1 << 14 };
            let mut allocator = Allocator::new(space);
            let (mut live, mut past) = (Vec::<Extent>::new(), Vec::new());
            for (len, victim, frees) in steps {
                if frees && !live.is_empty() {
                    let extent = live.swap_remove(victim.index(live.len()));
                    allocator.free(extent);
                    past.push(extent);
                } else if let Some(Allocation { extent, reused }) = allocator.allocate(len) {
                    let overlaps = |other: &Extent| extent.offset < end(*other) && other.offset < end(extent);
                    prop_assert!(extent.len as usize >= len && extent.offset % CACHE_LINE == 0);
                    prop_assert!(extent.offset >= space.offset && end(extent) <= end(space));
                    prop_assert!(!live.iter().any(overlaps));
                    prop_assert!(reused || !past.iter().any(overlaps));
                    live.push(extent);
                } else {
                    prop_assert!((allocator.largest_free() as usize) < len);
                }
            }
            live.into_iter().for_each(|extent| allocator.free(extent));
            prop_assert_eq!(allocator.free, [space]);
        }
    }
}
