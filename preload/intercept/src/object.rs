//! The ELF objects (the program and its shared libraries) that are loaded, read from the list that
//! the dynamic loader keeps for debuggers.
//!
//! `dl_iterate_phdr` would take a lock that another thread can hold across a call to a hook, and
//! that stays locked for ever in a child which was forked at that moment.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr};
use std::{iter, ptr, slice};

use elf::abi::{DT_DEBUG, DT_SONAME, DT_STRTAB};
use libc::{Elf64_Ehdr, Elf64_Phdr, PT_DYNAMIC};

use crate::sys::{self, is_readable, page_size};

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: AtomicPtr<LinkMap>,
    previous: AtomicPtr<LinkMap>,
}

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// `struct r_debug`.
#[repr(C)]
pub(crate) struct RDebug {
    /// From glibc 2.35, the version becomes 2 once there is a second namespace.
    pub version: AtomicI32,
    first: *const LinkMap,
    /// The function that the loader calls before and after it changes the list.
    pub breakpoint: usize,
    pub state: AtomicI32,
    pub loader_bias: usize,
}

impl RDebug {
    pub fn get() -> &'static Self {
        unsafe extern "C" {
            static _r_debug: RDebug;
        }
        // SAFETY: the loader fills `_r_debug` and `DT_DEBUG` before any constructor runs. If the
        // program names `_r_debug`, that is a copy which the loader may not update, so `DT_DEBUG` is
        // preferred.
        unsafe {
            let original = Object(_r_debug.first).tag(DT_DEBUG).unwrap_or(0);
            (original as *const Self).as_ref().unwrap_or(&_r_debug)
        }
    }
}

/// A loaded object. It must not be used once the object has been unloaded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object(*const LinkMap);

// SAFETY: the loader's records belong to no thread.
unsafe impl Send for Object {}

impl Object {
    /// The objects of the program's own namespace, in the order in which symbols are looked up.
    ///
    /// # Safety
    /// No object may be unloaded while the iterator, or that object, is in use.
    pub unsafe fn all() -> impl Iterator<Item = Self> + Clone {
        iter::successors(Some(Self(RDebug::get().first)), |object| {
            let next = object.map().next.load(Acquire);
            (!next.is_null()).then_some(Self(next))
        })
    }

    fn map(self) -> &'static LinkMap {
        // SAFETY: whoever called `all` keeps the object loaded.
        unsafe { &*self.0 }
    }

    /// Moves this object behind `later` in the loader's list. The loader has separate lists for
    /// symbol look-up and for constructors, which do not change.
    ///
    /// # Safety
    /// `later` must come after this object, and nothing may be walking the list.
    pub(crate) unsafe fn move_behind(self, later: Self) {
        let link = |first: *const LinkMap, second: *const LinkMap| {
            // SAFETY: each is one of the loader's records, or null at an end of the list.
            let records = unsafe { (first.as_ref(), second.as_ref()) };
            (records.0).inspect(|record| record.next.store(second.cast_mut(), Relaxed));
            (records.1).inspect(|record| record.previous.store(first.cast_mut(), Relaxed));
        };
        let map = self.map();
        link(map.previous.load(Relaxed), map.next.load(Relaxed));
        link(self.0, later.map().next.load(Relaxed));
        link(later.0, self.0);
    }

    /// The load bias: what to add to an address in the object's file.
    pub(crate) fn bias(self) -> usize {
        self.map().bias
    }

    /// The path that the object was loaded from. The program's own is empty.
    pub fn path(self) -> &'static CStr {
        // SAFETY: the loader names every object.
        unsafe { CStr::from_ptr(self.map().name) }
    }

    pub(crate) fn is_program(self) -> bool {
        self.0 == RDebug::get().first
    }

    /// Whether this is the object that contains this crate.
    pub(crate) fn is_ours(self) -> bool {
        unsafe extern "C" {
            static _DYNAMIC: Dynamic;
        }
        self.map().dynamic == &raw const _DYNAMIC
    }

    /// Whether a function lies in the object, which must be linked as libc is: from zero, with its
    /// code before its dynamic section.
    pub(crate) fn has_code_at(self, address: usize) -> bool {
        (self.bias()..self.map().dynamic.addr()).contains(&address)
    }

    /// The value of an entry in the object's dynamic section.
    pub(crate) fn tag(self, tag: i64) -> Option<usize> {
        let first = Some(self.map().dynamic).filter(|first| !first.is_null());
        iter::successors(first, |entry| Some(entry.wrapping_add(1)))
            // SAFETY: the section ends with a zero tag, and nothing past that is read.
            .map(|entry| unsafe { &*entry })
            .take_while(|entry| entry.tag != 0)
            .find_map(|entry| (entry.tag == tag).then_some(entry.value))
    }

    /// The table that an entry of the dynamic section points to. The loader has added the bias
    /// already, unless that section is read-only.
    pub(crate) fn table<T>(self, tag: i64) -> Option<*const T> {
        let address = self.tag(tag)?;
        let is_relocated = address >= self.bias();
        let missing = if is_relocated { 0 } else { self.bias() };
        Some(ptr::with_exposed_provenance(address + missing))
    }

    pub fn soname(self) -> &'static [u8] {
        let name = self.table::<c_char>(DT_STRTAB).zip(self.tag(DT_SONAME));
        // SAFETY: the entry is the offset of a string in that table.
        name.map_or(&[], |(strings, offset)| unsafe {
            sys::c_string_bytes(strings.add(offset))
        })
    }

    /// The object's program headers, which the public part of the loader's record lacks.
    pub(crate) fn segments(self) -> Option<&'static [Elf64_Phdr]> {
        if self.is_program() {
            // SAFETY: the kernel, or the loader that it ran, has left the program's there.
            return Some(unsafe {
                let [start, count] =
                    [libc::AT_PHDR, libc::AT_PHNUM].map(|key| libc::getauxval(key));
                slice::from_raw_parts(start as *const Elf64_Phdr, count as usize)
            });
        }
        // The ELF header is at the bias, unless the object was linked to start above zero.
        let (page, dynamic) = (page_size(), self.map().dynamic.addr());
        let below = (0..dynamic / page).rev().map(|number| number * page);
        iter::once(self.bias())
            .chain(below.take_while(|&start| is_readable(start)))
            .find_map(|start| self.segments_at(start))
    }

    fn segments_at(self, start: usize) -> Option<&'static [Elf64_Phdr]> {
        // SAFETY: the page can be read, and any bytes are a valid header.
        let header = is_readable(start).then(|| unsafe { &*(start as *const Elf64_Ehdr) })?;
        let (offset, count) = (header.e_phoff as usize, usize::from(header.e_phnum));
        let first = start.checked_add(offset)?;
        let last = first.checked_add(count * size_of::<Elf64_Phdr>())? - size_of::<u32>();
        let is_header = sys::starts_with(&header.e_ident, b"\x7fELF") && offset % 8 == 0;
        let can_read = |address| address - start < page_size() || is_readable(address);
        if !is_header || !(1..=64).contains(&count) || !can_read(first) || !can_read(last) {
            return None;
        }
        // SAFETY: the headers are aligned, and lie in at most two pages, which can both be read.
        let segments = unsafe { slice::from_raw_parts(first as *const Elf64_Phdr, count) };
        let dynamic = segments.iter().find(|each| each.p_type == PT_DYNAMIC)?;
        (self.extent(dynamic).start == self.map().dynamic.addr()).then_some(segments)
    }

    /// Where one of the object's segments is in memory.
    pub(crate) fn extent(self, segment: &Elf64_Phdr) -> Range<usize> {
        let start = self.bias().wrapping_add(segment.p_vaddr as usize);
        start..start.wrapping_add(segment.p_memsz as usize)
    }

    /// The calling thread's copy of the object's thread-local data, if it has one yet.
    pub(crate) fn thread_data(self) -> Option<usize> {
        const RTLD_DI_TLS_DATA: c_int = 10;
        let mut data = 0usize;
        // SAFETY: a link map is a handle, and this request stores one pointer.
        unsafe { libc::dlinfo(self.0 as _, RTLD_DI_TLS_DATA, (&raw mut data).cast()) };
        (data != 0).then_some(data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_object_has_the_headers_that_the_loader_reports() {
        unsafe extern "C" fn note(
            info: *mut libc::dl_phdr_info,
            _: usize,
            found: *mut libc::c_void,
        ) -> c_int {
            // SAFETY: the loader passes its record and the test's list.
            unsafe { (*found.cast::<Vec<*const Elf64_Phdr>>()).push((*info).dlpi_phdr) };
            0
        }
        let mut reported = Vec::<*const Elf64_Phdr>::new();
        // SAFETY: no test unloads anything, and `note` takes that list.
        let objects = unsafe {
            libc::dl_iterate_phdr(Some(note), (&raw mut reported).cast());
            Object::all()
        };
        let found = objects.map(|object| object.segments().unwrap().as_ptr());
        assert_eq!(found.collect::<Vec<_>>(), reported);
        assert!(reported.len() > 2 && !is_readable(8));
    }
}
