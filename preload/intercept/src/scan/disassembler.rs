//! Finds and decodes the function and the instruction at an address of the scanned object, and caches
//! the latest functions.

use std::ops::Range;
use std::sync::Arc;

use elf::abi::R_X86_64_RELATIVE;

use super::function::{self, DECODE_COST, Function};
use super::instruction::{Op, Rarity, Target};
use super::machine::Machine;
use super::object::ElfImage;
use super::search::Chunk;
use super::source::Result;
use super::{aarch64, unwind, x86};

const CACHED_FUNCTIONS: usize = 8;
/// A callee larger than this does more than hand a number on.
const MAX_CALLEE_SIZE: u64 = 1024;
const CACHED_POINTERS: usize = 64;
/// How much code is decoded on each side of an address whose function is unknown or too large.
pub(super) const EXCERPT: u64 = 128;

pub(super) struct Disassembler {
    pub object: ElfImage,
    /// The functions that were decoded last, oldest first.
    functions: Vec<Arc<Function>>,
    /// The GOT slots that were looked up, and what each points to.
    pointers: Vec<(u64, Option<u64>)>,
}

/// An instruction, as the last of its nodes.
pub(super) struct Location {
    pub function: Arc<Function>,
    pub node: usize,
    /// Whether the unwind tables say that the address is code, and the code before it is valid.
    pub is_certain: bool,
}

impl Location {
    fn of(function: Arc<Function>, address: u64, is_certain: bool) -> Option<Self> {
        Some(Self {
            node: function.node_at(address)?,
            function,
            is_certain,
        })
    }

    pub fn op(&self) -> Op {
        self.function.nodes[self.node].op
    }
}

impl Disassembler {
    pub fn new(object: ElfImage) -> Self {
        Self {
            object,
            functions: Vec::new(),
            pointers: Vec::new(),
        }
    }

    pub async fn function(&mut self, bounds: Range<u64>) -> Result<Arc<Function>> {
        if let Some(known) = self.functions.iter().find(|it| it.bounds == bounds) {
            return Ok(known.clone());
        }
        let function = Function::decode(&mut self.object, bounds, true).await?;
        if self.functions.len() == CACHED_FUNCTIONS {
            self.functions.remove(0);
        }
        self.functions.push(function.clone());
        Ok(function)
    }

    /// The small function that a call to `target` enters.
    pub async fn callee(&mut self, target: Target) -> Result<Option<Arc<Function>>> {
        let entry = match target {
            Target::Address(address) => Some(address),
            Target::Pointer(slot) => self.pointer_in(slot).await?,
            _ => None,
        };
        let Some(entry) = entry else { return Ok(None) };
        match unwind::function_at(&mut self.object, entry).await? {
            Some(bounds) if bounds.start == entry && bounds.end - entry <= MAX_CALLEE_SIZE => {
                self.function(bounds).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The address in this object that a GOT slot is relocated to.
    async fn pointer_in(&mut self, slot: u64) -> Result<Option<u64>> {
        if let Some(&(_, known)) = self.pointers.iter().find(|it| it.0 == slot) {
            return Ok(known);
        } else if !self.object.got.contains(&slot) || self.pointers.len() == CACHED_POINTERS {
            return Ok(None);
        }
        let object = &mut self.object;
        let mut pointer = Some(object.word(slot).await?.wrapping_sub(object.load_bias))
            .filter(|&it| it != 0 && object.is_code(it));
        // A linker may leave the slot empty, with the address only in its relocation.
        let mut chunk = Chunk::default();
        // Relocations come before code.
        while pointer.is_none() && chunk.advance(object, false).await? && !chunk.is_code {
            while let Some((address, word)) = chunk.next_value(object, slot).await {
                if word == slot && object.word(address + 8).await == Ok(R_X86_64_RELATIVE.into()) {
                    pointer = Some(object.word(address + 16).await?);
                }
            }
        }
        self.pointers.push((slot, pointer));
        Ok(pointer)
    }

    /// The instruction that ends at `end`, if the code decodes so. One whose first effect fails
    /// `is_wanted` may be left out, to save the decoding of its function.
    pub async fn instruction_ending_at(
        &mut self,
        end: u64,
        is_wanted: fn(Op) -> bool,
    ) -> Result<Option<Location>> {
        let last = end - 1;
        if !self.object.is_code(last) {
            return Ok(None);
        }
        let entry = unwind::entry_before(&mut self.object, last).await?;
        let earliest = entry.map_or(0, |it| it.start);
        let Some(start) = self.converging_start(earliest, end, is_wanted).await? else {
            return Ok(None);
        };
        let bounds = unwind::function_at(&mut self.object, last).await?;
        let mut is_certain = bounds.is_some();
        if let Some(bounds) = bounds.filter(|it| it.end - it.start <= function::MAX_SIZE) {
            let function = self.function(bounds).await?;
            let Some(node) = function.node_at(last) else {
                return Ok(None);
            };
            // Data in a function can put its decoding out of step.
            let ends_there = function.nodes[node + 1].address == end;
            is_certain = last < function.first_invalid;
            if is_certain && (ends_there || !function.is_out_of_step) {
                return Ok(Location::of(function, last, true).filter(|_| ends_there));
            }
        }
        let bounds = start..self.object.segment_at(last)?.end.min(end + EXCERPT);
        let function = Function::decode(&mut self.object, bounds, false).await?;
        Ok(Location::of(function, last, is_certain))
    }

    /// An address shortly before `end` from which decoding arrives at a wanted instruction that
    /// ends there. `entry` is the start of the last function before it.
    async fn converging_start(
        &mut self,
        entry: u64,
        end: u64,
        is_wanted: fn(Op) -> bool,
    ) -> Result<Option<u64>> {
        let object = &mut self.object;
        let (machine, segment) = (object.machine, object.segment_at(end - 1)?);
        let first = end.saturating_sub(EXCERPT).max(segment.start).max(entry);
        if machine == Machine::Aarch64 {
            return Ok(Some(first.next_multiple_of(aarch64::LENGTH)));
        }
        // An instruction starts within any 15 bytes of code. Decodes from different starts soon
        // meet, so one that fails cuts the others short.
        let mut dead_ends = 0u128;
        // Of the decodes that arrive at `end`, the best has the longest run of ordinary instructions
        // before it.
        let mut best = None;
        for start in first..end.min(first + x86::MAX_LENGTH) {
            let (mut address, mut last_rare, mut visited, mut arrives) =
                (start, None, 0u128, false);
            while address < end && dead_ends & 1 << (address - first) == 0 {
                visited |= 1 << (address - first);
                object.channel.spend(DECODE_COST).await;
                let decoded = machine.decode(object.peek(address).await?, address);
                if decoded.rarity == Rarity::Rare {
                    last_rare = Some(address);
                }
                address += u64::from(decoded.length);
                arrives = address == end && decoded.length > 1 && is_wanted(decoded.ops[0]);
            }
            if !arrives {
                dead_ends |= visited;
            } else if last_rare.is_none() {
                return Ok(Some(start));
            } else if best.is_none_or(|(known, _)| last_rare < known) {
                best = Some((last_rare, start));
            }
        }
        Ok(best.map(|(_, start)| start))
    }
}
