//! Reads an executable's or loader's ELF file for its class, interpreter and glibc versions, without
//! allocating. Like a loader, it uses only segments and dynamic tags, never sections.

use std::ffi::CStr;

use elf::abi::{DF_1_PIE, DT_DEBUG, DT_FLAGS_1, DT_STRTAB, DT_VERDEF, DT_VERNEED};

use super::file::{File, join};

#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = libc::EM_X86_64;
#[cfg(target_arch = "aarch64")]
const MACHINE: u16 = libc::EM_AARCH64;

/// Bounds each walk through a damaged file.
const MAX_ENTRIES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GlibcVersion(pub u16, pub u16);

/// Why a loader cannot load the library. Each text follows the program's name in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("is a 32-bit program")]
    Class,
    #[error("is built for another kind of processor than the library")]
    Machine,
    #[error("uses another C library than glibc")]
    NotGlibc,
    #[error("uses a glibc older than {}.{}", .needed.0, .needed.1)]
    OldGlibc { needed: GlibcVersion },
}

/// Reads a file through a 1 KiB buffer. An ordinary program's headers and its loader's path take one read.
pub struct Reader<'a> {
    file: &'a File<'a>,
    window: [u8; 1024],
    start: u64,
    len: usize,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File<'a>) -> Self {
        Self {
            file,
            window: [0; _],
            start: 0,
            len: 0,
        }
    }

    /// The bytes from `offset` on: at least `wanted`, unless the file ends first.
    pub fn bytes_at(&mut self, offset: u64, wanted: usize) -> &[u8] {
        let skip = offset.wrapping_sub(self.start) as usize;
        if offset >= self.start && skip.saturating_add(wanted) <= self.len {
            return &self.window[skip..self.len];
        }
        self.start = offset;
        self.len = rustix::io::pread(self.file, &mut self.window, offset).unwrap_or(0);
        &self.window[..self.len]
    }

    /// The little-endian field of `size` bytes at `offset` in the structure at `base`.
    fn field(&mut self, base: u64, offset: u64, size: u64) -> Option<u64> {
        let bytes = self.bytes_at(base.checked_add(offset)?, size as usize);
        let bytes = bytes.get(..size as usize)?.iter().rev();
        Some(bytes.fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }
}

pub struct Segment {
    kind: u32,
    pub offset: u64,
    address: u64,
    size: u64,
}

pub struct Elf<'r, 'a> {
    reader: &'r mut Reader<'a>,
    /// The size of an address: 4 or 8.
    word: u64,
    machine: u16,
    segments_at: u64,
    segment_size: u64,
    segment_count: u64,
}

impl<'r, 'a> Elf<'r, 'a> {
    /// `None` unless the file is little-endian and has all of its program headers.
    pub fn parse(reader: &'r mut Reader<'a>) -> Option<Self> {
        let word = match reader.bytes_at(0, 6).strip_prefix(b"\x7fELF")? {
            [libc::ELFCLASS32, libc::ELFDATA2LSB, ..] => 4,
            [libc::ELFCLASS64, libc::ELFDATA2LSB, ..] => 8,
            _ => return None,
        };
        let mut elf = Self {
            word,
            machine: reader.field(0, 18, 2)? as u16,
            segments_at: reader.field(0, 24 + word, word)?,
            segment_size: reader.field(0, 30 + 3 * word, 2)?,
            segment_count: reader.field(0, 32 + 3 * word, 2)?,
            reader,
        };
        elf.segment_at(elf.segment_count.checked_sub(1)?)?;
        Some(elf)
    }

    pub fn file(&self) -> &'a File<'a> {
        self.reader.file
    }

    /// Why no loader of this file's kind can load the library.
    pub fn mismatch(&self) -> Option<Mismatch> {
        match self.word {
            4 => Some(Mismatch::Class),
            _ => (self.machine != MACHINE).then_some(Mismatch::Machine),
        }
    }

    fn segment_at(&mut self, index: u64) -> Option<Segment> {
        let at = self.segments_at.checked_add(index * self.segment_size)?;
        let word = self.word;
        Some(Segment {
            kind: self.reader.field(at, 0, 4)? as u32,
            offset: self.reader.field(at, word, word)?,
            address: self.reader.field(at, 2 * word, word)?,
            size: self.reader.field(at, 4 * word, word)?,
        })
    }

    fn find_segment(&mut self, is_wanted: impl Fn(&Segment) -> bool) -> Option<Segment> {
        (0..self.segment_count)
            .map_while(|index| self.segment_at(index))
            .find(is_wanted)
    }

    pub fn segment(&mut self, kind: u32) -> Option<Segment> {
        self.find_segment(|segment| segment.kind == kind)
    }

    pub fn string_at<'b>(&mut self, offset: u64, buffer: &'b mut [u8]) -> Option<&'b CStr> {
        let is_in_window = self.reader.bytes_at(offset, 1).contains(&0);
        let wanted = if is_in_window { 1 } else { buffer.len() };
        let string = CStr::from_bytes_until_nul(self.reader.bytes_at(offset, wanted)).ok()?;
        join(buffer, &[string.to_bytes()])
    }

    fn dynamic_tag(&mut self, wanted: i64) -> Option<u64> {
        let (table, word) = (self.segment(libc::PT_DYNAMIC)?.offset, self.word);
        for entry in (0..MAX_ENTRIES).map(|index| 2 * word * index) {
            match self.reader.field(table, entry, word)? {
                0 => break,
                tag if tag == wanted as u64 => return self.reader.field(table, entry + word, word),
                _ => {}
            }
        }
        None
    }

    /// Whether a file with no interpreter is a loader, and not a static program. `DT_SONAME` would
    /// not tell, since musl's loader may have none.
    pub fn is_shared_object(&mut self) -> bool {
        self.segment(libc::PT_DYNAMIC).is_some()
            && self.dynamic_tag(DT_DEBUG).is_none()
            && self.dynamic_tag(DT_FLAGS_1).unwrap_or(0) & DF_1_PIE as u64 == 0
    }

    /// The file offset of the table that a dynamic tag points to.
    fn table(&mut self, tag: i64) -> Option<u64> {
        let address = self.dynamic_tag(tag)?;
        let segment = self.find_segment(|segment| {
            let within = address.checked_sub(segment.address);
            segment.kind == libc::PT_LOAD && within.is_some_and(|within| within < segment.size)
        })?;
        segment.offset.checked_add(address - segment.address)
    }

    /// Follows the 32-bit relative link at `offset` in an entry of a version table.
    fn link(&mut self, entry: u64, offset: u64) -> Option<u64> {
        let distance = self.reader.field(entry, offset, 4)?;
        entry.checked_add(distance).filter(|_| distance != 0)
    }

    /// The newest version in a list whose entries have their link at `next`.
    fn newest(
        &mut self,
        first: u64,
        next: u64,
        mut version: impl FnMut(&mut Self, u64) -> Option<GlibcVersion>,
    ) -> Option<GlibcVersion> {
        let (mut entry, mut newest) = (first, None);
        for _ in 0..MAX_ENTRIES {
            newest = newest.max(version(self, entry));
            match self.link(entry, next) {
                Some(next) => entry = next,
                None => break,
            }
        }
        newest
    }

    /// Parses a name such as `GLIBC_2.34`, whose index in `strings` is at `offset` in `entry`.
    fn glibc_version(&mut self, strings: u64, entry: u64, offset: u64) -> Option<GlibcVersion> {
        let (index, mut buffer) = (self.reader.field(entry, offset, 4)?, [0; 32]);
        let name = self.string_at(strings.checked_add(index)?, &mut buffer)?;
        let mut numbers = name.to_str().ok()?.strip_prefix("GLIBC_")?.split('.');
        let mut number = || numbers.next()?.parse().ok();
        Some(GlibcVersion(number()?, number()?))
    }

    pub fn newest_glibc_defined(&mut self) -> Option<GlibcVersion> {
        const VD_AUX: u64 = 12;
        const VD_NEXT: u64 = 16;
        const VDA_NAME: u64 = 0;
        let (strings, first) = (self.table(DT_STRTAB)?, self.table(DT_VERDEF)?);
        self.newest(first, VD_NEXT, |elf, definition| {
            let names = elf.link(definition, VD_AUX)?;
            elf.glibc_version(strings, names, VDA_NAME)
        })
    }

    /// The newest glibc version that the file requires. Weak requirements count too, since the loader
    /// warns of those that are missing.
    pub fn newest_glibc_needed(&mut self) -> Option<GlibcVersion> {
        const VN_AUX: u64 = 8;
        const VN_NEXT: u64 = 12;
        const VNA_NAME: u64 = 8;
        const VNA_NEXT: u64 = 12;
        let (strings, first) = (self.table(DT_STRTAB)?, self.table(DT_VERNEED)?);
        self.newest(first, VN_NEXT, |elf, object| {
            let needs = elf.link(object, VN_AUX)?;
            elf.newest(needs, VNA_NEXT, |elf, need| {
                elf.glibc_version(strings, need, VNA_NAME)
            })
        })
    }
}
