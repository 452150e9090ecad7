//! Searches the scanned object's segments for byte patterns, a chunk at a time.

use super::object::ElfImage;
use super::source::Result;

const CHUNK_SIZE: u64 = 32 * 1024;
/// How far a chunk extends into the next, so that a whole word can be read at every position.
const OVERLAP: u64 = 7;
/// How many positions are tested at once.
const BLOCK: usize = 64;
const BLOCK_COST: u64 = 8;
const MATCH_COST: u64 = 100;

#[derive(Default)]
pub(super) struct Chunk {
    pub is_code: bool,
    start: u64,
    length: usize,
    /// Where the next search goes on.
    position: usize,
    bytes: Vec<u8>,
}

impl Chunk {
    /// Moves on to the next bytes of code, or of any segment. Returns false at the end.
    pub async fn advance(&mut self, object: &mut ElfImage, only_code: bool) -> Result<bool> {
        let from = self.start + self.length as u64;
        let segments = object.segments.iter();
        let rest = segments.filter(|it| it.end > from && (it.is_code || !only_code));
        let Some(&segment) = rest.min_by_key(|it| it.start) else {
            return Ok(false);
        };
        self.start = from.max(segment.start);
        self.length = (segment.end - self.start).min(CHUNK_SIZE) as usize;
        self.position = 0;
        self.is_code = segment.is_code;
        // Zeros will complete the last block.
        let padded = self.length.next_multiple_of(BLOCK) + OVERLAP as usize;
        let part = self.start..self.start + padded as u64;
        object.read(segment, part, &mut self.bytes).await?;
        self.bytes.resize(padded, 0);
        Ok(true)
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// The chunk's aligned 32-bit words, with their addresses.
    pub fn words(&self) -> impl Iterator<Item = (u64, u32)> {
        let first = self.start.next_multiple_of(4);
        let (words, _) = self.bytes[(first - self.start) as usize..].as_chunks();
        let addresses = (first..self.start + self.length as u64).step_by(4);
        addresses.zip(words.iter().map(|word| u32::from_le_bytes(*word)))
    }

    /// The next address whose two bytes pass `test`, and the little-endian word that is there.
    /// After the last, it returns `None` and starts again.
    ///
    /// `test` is also given the low bits of the address. Without branches, it is vectorised.
    pub async fn next_match(
        &mut self,
        object: &mut ElfImage,
        test: impl Fn(u16, u8, u8) -> bool,
    ) -> Option<(u64, u64)> {
        let found = self.find(test);
        let searched = found.unwrap_or(self.length).saturating_sub(self.position);
        self.position = found.map_or(0, |at| at + 1);
        let work = MATCH_COST + (searched / BLOCK) as u64 * BLOCK_COST;
        object.channel.spend(work).await;
        let word = self.bytes.get(found?..)?.first_chunk()?;
        Some((self.start + found? as u64, u64::from_le_bytes(*word)))
    }

    /// The next match of the low two bytes of `value`.
    pub fn next_value(
        &mut self,
        object: &mut ElfImage,
        value: u64,
    ) -> impl Future<Output = Option<(u64, u64)>> {
        let [low, high, ..] = value.to_le_bytes();
        self.next_match(object, move |_, first, second| {
            (first == low) & (second == high)
        })
    }

    fn find(&self, test: impl Fn(u16, u8, u8) -> bool) -> Option<usize> {
        let mut block = self.position / BLOCK * BLOCK;
        while block < self.length {
            let bytes: &[u8; BLOCK + 1] = self.bytes.get(block..)?.first_chunk()?;
            let address = (self.start + block as u64) as u16;
            let passes =
                |at: usize| test(address.wrapping_add(at as u16), bytes[at], bytes[at + 1]);
            // Iterators would make this loop several times slower in a debug build.
            let (mut at, mut any) = (0, false);
            while at < BLOCK {
                any |= passes(at);
                at += 1;
            }
            let mut rest = self.position.saturating_sub(block)..BLOCK.min(self.length - block);
            if any && let Some(at) = rest.find(|&at| passes(at)) {
                return Some(block + at);
            }
            block += BLOCK;
        }
        None
    }
}
