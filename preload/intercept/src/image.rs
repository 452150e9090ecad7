//! The two [`Source`]s from which the scanner reads a loaded object: its file, and its mapping.
//!
//! The file is used if it is surely what was loaded. Reading the mapping would add every page of it
//! to the process's resident memory, so that is only for files which have gone or changed.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::ops::Range;
use std::slice;

use libc::{Elf64_Phdr, PF_R, PT_LOAD};
use rsocket_sys::Descriptor;
use rustix::fs::{self, Advice, FileType, Mode, OFlags};
use rustix::io::{self, Errno, ReadWriteFlags, Result};
use rustix::time::Timespec;

use crate::object::Object;
use crate::scan::Source;
use crate::sys::{is_readable, page_size};

/// The headers and the build id lie within this much of a file's start.
const HEAD_BYTES: usize = 1024;
const READ_AHEAD: u64 = 512 << 10;

pub(crate) struct Mapped {
    object: Object,
    segments: &'static [Elf64_Phdr],
}

impl Mapped {
    pub fn of(object: Object) -> Option<Self> {
        let segments = object.segments()?;
        Some(Self { object, segments })
    }

    /// The mapped bytes from this offset in the file to the end of their segment.
    fn bytes_from(&self, offset: u64) -> Option<&[u8]> {
        self.segments.iter().find_map(|segment| {
            let skipped = offset.checked_sub(segment.p_offset)?;
            let len = (skipped < segment.p_filesz).then(|| segment.p_filesz - skipped)?;
            let start = self.object.extent(segment).start + skipped as usize;
            // SAFETY: the loader has mapped that much of the file there, and `read_at` checks each
            // page before it touches it.
            (segment.p_type == PT_LOAD && segment.p_flags & PF_R != 0)
                .then(|| unsafe { slice::from_raw_parts(start as *const u8, len as usize) })
        })
    }
}

impl Source for Mapped {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let rest = self.bytes_from(offset);
        let bytes = rest.and_then(|rest| rest.get(..into.len()));
        // The program may have protected some of its own pages.
        let can_read = |bytes: &&[u8]| {
            let Range { start, end } = bytes.as_ptr_range();
            let pages = start.addr() / page_size()..end.addr().div_ceil(page_size());
            pages.map(|page| page * page_size()).all(is_readable)
        };
        into.copy_from_slice(bytes.filter(can_read).ok_or(Errno::FAULT)?);
        Ok(())
    }

    fn load_bias(&self) -> u64 {
        self.object.bias() as u64
    }
}

pub(crate) struct File {
    fd: Descriptor,
    /// A hash of the device, inode and change time, which is never zero.
    pub identity: u64,
    /// Whether a read waits for the disk, instead of failing with `EAGAIN`.
    pub may_block: bool,
}

impl File {
    /// Opens the object's file. `None` unless the file starts as `mapped` does, has not changed since
    /// the process `started`, and has no record lock that closing it would drop.
    pub fn of(mapped: &Mapped, started: Timespec, is_locked: &dyn Fn(u64) -> bool) -> Option<Self> {
        let path = match mapped.object.is_program() {
            true => c"/proc/self/exe",
            false => mapped.object.path(),
        };
        // The path may now name a device, or a FIFO that waits for a writer, so it is checked before
        // the open.
        let status = fs::stat(path).ok()?;
        let changed = (status.st_ctime, status.st_ctime_nsec as i64);
        let is_regular = FileType::from_raw_mode(status.st_mode).is_file();
        if !is_regular || changed >= (started.tv_sec, started.tv_nsec) || is_locked(status.st_ino) {
            return None;
        }
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let mut hasher = DefaultHasher::new();
        (status.st_dev, status.st_ino, changed).hash(&mut hasher);
        let file = Self {
            fd: Descriptor::transient(fs::open(path, flags, Mode::empty()).ok()?),
            identity: hasher.finish() | 1,
            may_block: true,
        };
        let len = mapped.bytes_from(0)?.len().min(HEAD_BYTES);
        let (mut head, mut stored) = (vec![0; len], vec![0; len]);
        mapped.read_at(0, &mut head).ok()?;
        file.read_at(0, &mut stored).ok()?;
        (stored == head && fs::fstat(&file.fd).ok()?.st_ino == status.st_ino).then_some(file)
    }
}

impl Source for File {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        if !self.may_block {
            let parts = &mut [IoSliceMut::new(into)];
            match io::preadv2(&self.fd, parts, offset, ReadWriteFlags::NOWAIT) {
                Ok(len) if len == into.len() => return Ok(()),
                Ok(_) | Err(Errno::AGAIN) => {
                    // Some kernels start no read of their own for a caller that will not wait.
                    let len = NonZeroU64::new(READ_AHEAD.max(into.len() as u64));
                    fs::fadvise(&self.fd, offset, len, Advice::WillNeed)?;
                    return Err(Errno::AGAIN);
                }
                // The file system does not support `RWF_NOWAIT`.
                Err(_) => {}
            }
        }
        let len = io::pread(&self.fd, &mut *into, offset)?;
        (len == into.len()).then_some(()).ok_or(Errno::IO)
    }
}
