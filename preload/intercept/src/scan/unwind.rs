//! Finds the bounds of functions in the unwind tables, which even a stripped object has.
//!
//! The index in `.eh_frame_hdr` is searched where it lies, a few bytes at a time. Parsers such
//! as `gimli` need the whole section in memory, and it can be megabytes long.

use std::ops::Range;

use super::object::{ElfImage, Segment};
use super::source::{Result, ScanError};

/// Version 1; a 4-byte pointer to `.eh_frame`; a 4-byte count; entries of two 4-byte offsets from
/// the index. Every linker writes this form, and libgcc searches no other.
const INDEX_FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const INDEX_HEADER_SIZE: u64 = 12;
const ENTRY_SIZE: u64 = 8;
/// Where an FDE has its function's start and size, after its length and its CIE.
const FDE_BOUNDS: u64 = 8;

/// A row of the index: the start of a function, and its frame description entry.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub start: u64,
    fde: u64,
}

/// The last function that starts at or before `address`.
pub(super) async fn entry_before(object: &mut ElfImage, address: u64) -> Result<Option<Entry>> {
    let Range { start: index, end } = object.unwind_index;
    if end - index < INDEX_HEADER_SIZE || !object.peek(index).await?.starts_with(&INDEX_FORMAT) {
        return Ok(None);
    }
    let mut rows = 0..object.word(index + 4).await? >> 32;
    if INDEX_HEADER_SIZE + rows.end * ENTRY_SIZE > end - index {
        return Err(ScanError::Headers);
    }
    let mut found = None;
    while !rows.is_empty() {
        object.channel.spend(20).await;
        let middle = rows.start.midpoint(rows.end);
        let row_address = index + INDEX_HEADER_SIZE + middle * ENTRY_SIZE;
        let row = object.word(row_address).await?;
        let start = relative(index, row);
        if start <= address {
            let fde = relative(index, row >> 32);
            found = Some(Entry { start, fde });
            rows.start = middle + 1;
        } else {
            rows.end = middle;
        }
    }
    Ok(found)
}

/// The bounds of the function that holds `address`, if the tables cover it.
pub(super) async fn function_at(object: &mut ElfImage, address: u64) -> Result<Option<Range<u64>>> {
    let Some(Entry { start, fde }) = entry_before(object, address).await? else {
        return Ok(None);
    };
    let field = fde.wrapping_add(FDE_BOUNDS);
    let bounds = object.word(field).await?;
    let end = start.saturating_add(bounds >> 32);
    // The start agrees with the index, and the size fits, only in the usual encoding of 4-byte
    // relative fields. Code with any other is treated as if it had no tables.
    let holds_it = |segment: Segment| segment.is_code && end <= segment.end;
    let is_usual = relative(field, bounds) == start && object.segment_at(start).is_ok_and(holds_it);
    Ok((is_usual && address < end).then_some(start..end))
}

fn relative(base: u64, offset: u64) -> u64 {
    base.wrapping_add_signed((offset as i32).into())
}
