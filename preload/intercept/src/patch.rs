//! Writes to memory that the dynamic loader has made read-only: GOT slots, symbol tables and code. No
//! page is ever both writable and executable, so this works under `PR_SET_MDWE` and systemd's
//! `MemoryDenyWriteExecute=`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::{ptr, slice};

use libc::{PF_W, PF_X, PT_GNU_RELRO, PT_LOAD};
use rsocket_sys::Descriptor;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, Result};
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags, madvise, mmap, mmap_anonymous,
    mprotect, mremap_fixed, munmap,
};
use rustix::process::{Resource, getrlimit};

use crate::object::Object;
use crate::sys::page_size;

/// A word's address, and the value to put there.
pub(crate) type Store = (usize, usize);

fn page_of(address: usize) -> usize {
    address & !(page_size() - 1)
}

fn pages_of(bytes: Range<usize>) -> Range<usize> {
    page_of(bytes.start)..bytes.end.next_multiple_of(page_size())
}

/// The loader leaves a last, partial page of `PT_GNU_RELRO` writable.
fn whole_pages_of(bytes: Range<usize>) -> Range<usize> {
    page_of(bytes.start)..page_of(bytes.end)
}

/// The pages that the loader made read-only once it had relocated them.
pub(crate) fn relro(object: Object) -> Option<Range<usize>> {
    let mut segments = object.segments()?.iter();
    let segment = segments.find(|segment| segment.p_type == PT_GNU_RELRO);
    Some(segment.map_or(0..0, |segment| whole_pages_of(object.extent(segment))))
}

/// # Safety
/// The pages must be read-only data.
pub(crate) unsafe fn while_writable(pages: Range<usize>, write: impl FnOnce()) -> Result<()> {
    // SAFETY: the pages can be read throughout, and end as they began.
    let protect = |access| unsafe { mprotect(pages.start as *mut _, pages.len(), access) };
    protect(MprotectFlags::READ | MprotectFlags::WRITE)?;
    write();
    protect(MprotectFlags::READ)
}

/// Makes each store, whatever the protection of its segment.
///
/// # Safety
/// The object must have been relocated, each address must lie in it, and the program must be able
/// to go on with either value.
pub(crate) unsafe fn store(object: Object, mut stores: Vec<Store>) -> Result<()> {
    if stores.is_empty() {
        return Ok(());
    }
    stores.sort_unstable();
    // SAFETY: the caller vouches for the address, and its page is writable by now.
    let write = |(address, value)| unsafe { (address as *mut usize).write_unaligned(value) };
    for segment in object.segments().ok_or(Errno::NOEXEC)? {
        let extent = object.extent(segment);
        let pages = match segment.p_type {
            PT_GNU_RELRO => whole_pages_of(extent),
            PT_LOAD if segment.p_flags & PF_W == 0 => pages_of(extent),
            _ => continue,
        };
        let below = |address| stores.partition_point(|&(stored, _)| stored < address);
        let inside = below(pages.start)..below(pages.end);
        let here = &stores[inside.clone()];
        let (Some(&(first, _)), Some(&(last, _))) = (here.first(), here.last()) else {
            continue;
        };
        // SAFETY: the pages are the segment's, and end with the protection that they had.
        unsafe {
            if segment.p_flags & PF_X == 0 {
                while_writable(pages, || {
                    // One call costs less than a fault for each page. Older kernels just take the faults.
                    let span = pages_of(first..last + 1);
                    let _ = madvise(span.start as *mut _, span.len(), Advice::LinuxPopulateWrite);
                    here.iter().copied().for_each(write);
                })?;
            } else {
                replace_code(first..last + size_of::<usize>(), |code| {
                    for &(address, value) in here {
                        code[address - first..][..size_of::<usize>()]
                            .copy_from_slice(&value.to_ne_bytes());
                    }
                })?;
            }
        }
        stores.drain(inside);
    }
    stores.into_iter().for_each(write);
    Ok(())
}

/// Maps an edited copy over the executable pages that hold `bytes`. That is one step for every
/// other thread, which sees the old pages or the new ones.
///
/// # Safety
/// The pages must be readable code, and a thread that has stopped anywhere in the old code must be
/// able to go on in the new.
pub(crate) unsafe fn replace_code(bytes: Range<usize>, edit: impl FnOnce(&mut [u8])) -> Result<()> {
    let pages = pages_of(bytes.clone());
    let len = pages.len();
    // SAFETY: the caller vouches for the pages.
    let mut code = unsafe { slice::from_raw_parts(pages.start as *const u8, len) }.to_vec();
    edit(&mut code[bytes.start - pages.start..][..bytes.len()]);
    let copy = map_anonymously(&code).or_else(|_| map_through_file(&code))?;
    // SAFETY: the copy is ours, and the caller vouches for its new place.
    unsafe {
        let moved = mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, pages.start as *mut _);
        moved.map(drop).inspect_err(|_| _ = munmap(copy, len))
    }
}

fn map_anonymously(code: &[u8]) -> Result<*mut c_void> {
    let (len, access) = (code.len(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, and as long as the code.
    unsafe {
        let start = mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
        ptr::copy_nonoverlapping(code.as_ptr(), start.cast(), len);
        mprotect(start, len, MprotectFlags::READ | MprotectFlags::EXEC)
            .inspect_err(|_| _ = munmap(start, len))?;
        Ok(start)
    }
}

/// Maps `code` from a memfd, for a process in which memory that has been writable may not become
/// executable.
fn map_through_file(code: &[u8]) -> Result<*mut c_void> {
    // A write past this limit would raise SIGXFSZ.
    if (getrlimit(Resource::Fsize).current).is_some_and(|limit| limit < code.len() as u64) {
        return Err(Errno::FBIG);
    }
    let file = Descriptor::transient(memfd_create(c"rsocket-code", MemfdFlags::CLOEXEC)?);
    let access = ProtFlags::READ | ProtFlags::EXEC;
    match rustix::io::write(&file, code) {
        // SAFETY: the mapping is new.
        Ok(len) if len == code.len() => unsafe {
            mmap(ptr::null_mut(), len, access, MapFlags::PRIVATE, &file, 0)
        },
        written => written.and(Err(Errno::NOSPC)),
    }
}
