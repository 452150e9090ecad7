//! The ELF object that is being scanned: its headers, and its loaded segments read by address through
//! a small cache.

use std::mem;
use std::ops::Range;

use elf::abi;
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::segment::SegmentTable;

use super::channel::Channel;
use super::machine::Machine;
use super::source::{Result, ScanError};

const FILE_HEADER_SIZE: usize = 64;
const PROGRAM_HEADER_SIZE: usize = 56;
const MAX_PROGRAM_HEADERS: u16 = 256;
/// No user address is this high. Below it, adding an offset to an address cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 57;

const LINE_SIZE: u64 = 1024;
const LINES: usize = 61;
/// The most that `peek` promises: enough for an instruction.
const PEEK_SIZE: u64 = 16;

/// The part of a `PT_LOAD` segment that is in the file.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub start: u64,
    pub end: u64,
    pub is_code: bool,
    offset: u64,
}

#[derive(Clone, Default)]
struct Line {
    addresses: Range<u64>,
    /// The bytes, which go on a little beyond `addresses` so that an instruction can cross the end.
    bytes: Vec<u8>,
}

pub(super) struct ElfImage {
    pub channel: Channel,
    pub machine: Machine,
    pub load_bias: u64,
    /// Whether the object is linked for one address, so that its code may hold absolute addresses.
    pub is_fixed: bool,
    /// The addresses of `.eh_frame_hdr`, or an empty range if there is none.
    pub unwind_index: Range<u64>,
    /// Where `.got` is. Linkers put it after `.dynamic`, and last in the RELRO segment.
    pub got: Range<u64>,
    pub segments: Vec<Segment>,
    /// A direct-mapped cache for small reads.
    lines: Vec<Line>,
}

impl ElfImage {
    pub fn new(channel: Channel, load_bias: u64) -> Self {
        Self {
            channel,
            machine: Machine::X86_64,
            load_bias,
            is_fixed: false,
            unwind_index: 0..0,
            got: 0..0,
            segments: Vec::new(),
            lines: vec![Line::default(); LINES],
        }
    }

    pub async fn read_headers(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        self.channel.read(0, FILE_HEADER_SIZE, &mut bytes).await?;
        let (offset, size) = self.parse_file_header(&bytes)?;
        self.channel.read(offset, size, &mut bytes).await?;
        self.parse_program_headers(&bytes)?;
        // A file that is cut short must fail, even if the search would never reach the cut.
        let file_end = |it: &Segment| it.offset + (it.end - it.start);
        let end = self.segments.iter().map(file_end).max();
        let end = end.ok_or(ScanError::Headers)?;
        self.channel.read(end - 1, 1, &mut bytes).await
    }

    /// Returns the offset and size of the program headers.
    fn parse_file_header(&mut self, bytes: &[u8]) -> Result<(u64, usize)> {
        let (ident, tail) = bytes.split_at(abi::EI_NIDENT);
        let header = parse_ident::<LittleEndian>(ident)
            .and_then(|ident| FileHeader::parse_tail(ident, tail))
            .ok()
            .filter(|header| header.class == Class::ELF64)
            .ok_or(ScanError::NotElf)?;
        self.machine = match header.e_machine {
            abi::EM_X86_64 => Machine::X86_64,
            abi::EM_AARCH64 => Machine::Aarch64,
            other => return Err(ScanError::Machine(other)),
        };
        self.is_fixed = header.e_type == abi::ET_EXEC;
        if usize::from(header.e_phentsize) != PROGRAM_HEADER_SIZE
            || header.e_phnum > MAX_PROGRAM_HEADERS
            || header.e_phoff >= ADDRESS_LIMIT
        {
            return Err(ScanError::Headers);
        }
        let size = usize::from(header.e_phnum) * PROGRAM_HEADER_SIZE;
        Ok((header.e_phoff, size))
    }

    fn parse_program_headers(&mut self, bytes: &[u8]) -> Result<()> {
        self.got.start = ADDRESS_LIMIT;
        for header in SegmentTable::new(LittleEndian, Class::ELF64, bytes) {
            let (start, offset) = (header.p_vaddr, header.p_offset);
            if start.max(offset).max(header.p_filesz) >= ADDRESS_LIMIT {
                return Err(ScanError::Headers);
            }
            let end = start + header.p_filesz;
            match header.p_type {
                abi::PT_LOAD if start < end => {
                    let overlaps = |it: &Segment| it.start < end && start < it.end;
                    if self.segments.iter().any(overlaps) || header.p_filesz > header.p_memsz {
                        return Err(ScanError::Headers);
                    }
                    let is_code = header.p_flags & abi::PF_X != 0;
                    self.segments.push(Segment {
                        start,
                        end,
                        is_code,
                        offset,
                    });
                }
                abi::PT_GNU_EH_FRAME => self.unwind_index = start..end,
                abi::PT_DYNAMIC => self.got.start = end,
                abi::PT_GNU_RELRO => self.got.end = end,
                _ => {}
            }
        }
        Ok(())
    }

    pub fn segment_at(&self, address: u64) -> Result<Segment> {
        let mut segments = self.segments.iter().copied();
        let segment = segments.find(|it| (it.start..it.end).contains(&address));
        segment.ok_or(ScanError::Address(address))
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.segment_at(address)
            .is_ok_and(|segment| segment.is_code)
    }

    /// The bytes from `address` on: at least 16, unless the segment ends sooner.
    pub async fn peek(&mut self, address: u64) -> Result<&[u8]> {
        let index = (address / LINE_SIZE) as usize % LINES;
        if !self.lines[index].addresses.contains(&address) {
            let (segment, aligned) = (self.segment_at(address)?, address - address % LINE_SIZE);
            let addresses = aligned.max(segment.start)..segment.end.min(aligned + LINE_SIZE);
            let mut bytes = mem::take(&mut self.lines[index]).bytes;
            let padded = addresses.start..addresses.end + PEEK_SIZE;
            self.read(segment, padded, &mut bytes).await?;
            self.lines[index] = Line { addresses, bytes };
        }
        let line = &self.lines[index];
        Ok(&line.bytes[(address - line.addresses.start) as usize..])
    }

    /// The little-endian word at `address`.
    pub async fn word(&mut self, address: u64) -> Result<u64> {
        let bytes = self.peek(address).await?.first_chunk();
        let bytes = bytes.ok_or(ScanError::Address(address))?;
        Ok(u64::from_le_bytes(*bytes))
    }

    /// Replaces the contents of `into` with a part of `segment`.
    pub fn read(
        &mut self,
        segment: Segment,
        part: Range<u64>,
        into: &mut Vec<u8>,
    ) -> impl Future<Output = Result<()>> {
        let length = part.end.min(segment.end) - part.start;
        let offset = segment.offset + (part.start - segment.start);
        self.channel.read(offset, length as usize, into)
    }
}
