//! A set of address ranges that needs no heap, so that the heap can record its own pages in one.

use std::ops::Range;

/// Empty entries are free. When none is, addresses are left out of the set.
pub struct Ranges([Range<usize>; Self::CAPACITY]);

impl Ranges {
    pub const CAPACITY: usize = 128;

    pub const fn new() -> Self {
        Self([const { 0..0 }; Self::CAPACITY])
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().filter(|range| !range.is_empty()).cloned()
    }

    /// None of `new` may be in the set.
    pub fn insert(&mut self, mut new: Range<usize>) {
        for range in &mut self.0 {
            if range.end == new.start || range.start == new.end {
                new = new.start.min(range.start)..new.end.max(range.end);
                *range = 0..0;
            }
        }
        if let Some(free) = self.0.iter_mut().find(|range| Range::is_empty(range)) {
            *free = new;
        }
    }

    pub fn remove(&mut self, old: Range<usize>) {
        let overlaps = |range: &&mut Range<usize>| range.start < old.end && old.start < range.end;
        while let Some(range) = self.0.iter_mut().find(overlaps).map(std::mem::take) {
            let rest = [range.start..old.start, old.end..range.end].into_iter();
            rest.filter(|part| !part.is_empty())
                .for_each(|part| self.insert(part));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_join_and_a_removal_splits_them() {
        let mut ranges = Ranges::new();
        for start in (1..1000).rev() {
            ranges.insert(start * 10..start * 10 + 10);
        }
        ranges.remove(50..70);
        ranges.remove(9000..10_000);
        assert_eq!(ranges.iter().collect::<Vec<_>>(), [10..50, 70..9000]);
    }
}
