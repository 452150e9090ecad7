//! Reads a loaded object's dynamic symbol table, and finds the words (GOT slots and other pointers)
//! that the loader has bound to symbols.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::slice;

use elf::abi::{
    DT_GNU_HASH, DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELACOUNT, DT_RELASZ, DT_STRTAB, DT_SYMTAB,
    DT_VERSYM, VER_NDX_HIDDEN,
};
use libc::{Elf64_Rela, Elf64_Sym};

use crate::object::Object;
use crate::sys;

/// `R_*_64`, `R_*_GLOB_DAT`, `R_*_JUMP_SLOT` and `R_*_IRELATIVE`, which each store an address; and
/// `R_*_COPY`.
#[cfg(target_arch = "x86_64")]
const RELOCATIONS: ([u32; 4], u32) = ([1, 6, 7, 37], 5);
#[cfg(target_arch = "aarch64")]
const RELOCATIONS: ([u32; 4], u32) = ([257, 1025, 1026, 1032], 1024);

/// A suffix by which a hook names a function's old version, where that has code of its own.
const OLD: &[u8] = b"__old";

pub(crate) fn kind(symbol: &Elf64_Sym) -> u8 {
    symbol.st_info & 0xf
}

/// The symbols that an object defines, through its GNU hash table.
pub(crate) struct Definitions {
    object: Object,
    buckets: &'static [u32],
    /// The index of the first symbol that is hashed. Only imports come before it.
    first: usize,
    /// One hash for each symbol from `first` on. The low bit ends a bucket's chain.
    hashes: *const u32,
}

impl Definitions {
    pub fn of(object: Object) -> Option<Self> {
        let header = object.table::<u32>(DT_GNU_HASH)?;
        // SAFETY: four words start the table, and give the lengths of the Bloom filter and the
        // buckets, which follow.
        unsafe {
            let [buckets, first, filter, _] = header.cast::<[u32; 4]>().read().map(|n| n as usize);
            let start = header.add(4 + 2 * filter);
            (buckets > 0).then(|| Self {
                object,
                buckets: slice::from_raw_parts(start, buckets),
                first,
                hashes: start.add(buckets),
            })
        }
    }

    /// The indexes and hashes of a bucket's symbols.
    fn chain(&self, start: u32) -> impl Iterator<Item = (usize, u32)> {
        let mut next = Some(start as usize).filter(|&start| start >= self.first.max(1));
        std::iter::from_fn(move || {
            let index = next?;
            // SAFETY: the chain has not ended yet.
            let hash = unsafe { self.hashes.add(index - self.first).read() };
            next = (hash & 1 == 0).then_some(index + 1);
            Some((index, hash))
        })
    }

    pub fn all(&self) -> &'static [Elf64_Sym] {
        let last_chain = self.chain(self.buckets.iter().copied().max().unwrap_or(0));
        let end = last_chain.last().map_or(self.first, |(index, _)| index + 1);
        // SAFETY: every hashed symbol is in the table.
        unsafe { slice::from_raw_parts(self.object.symbol(self.first), end - self.first) }
    }

    /// Each version of a symbol, and whether it is the one that new programs get.
    fn versions(&self, name: &[u8]) -> impl Iterator<Item = (&'static Elf64_Sym, bool)> {
        let step = |hash: u32, &byte| hash.wrapping_mul(33).wrapping_add(u32::from(byte));
        let wanted = name.iter().fold(5381, step);
        self.chain(self.buckets[wanted as usize % self.buckets.len()])
            .filter(move |&(index, hash)| {
                hash | 1 == wanted | 1 && sys::is_same(self.object.name(index), name)
            })
            .map(|(index, _)| {
                // SAFETY: the symbol is in its table, and the table of versions is as long.
                unsafe {
                    let versions = self.object.table::<u16>(DT_VERSYM);
                    let version = versions.map_or(0, |versions| versions.add(index).read());
                    (&*self.object.symbol(index), version & VER_NDX_HIDDEN == 0)
                }
            })
    }

    /// The default version of a symbol, or an old one if there is no other.
    fn newest(&self, name: &[u8]) -> Option<&'static Elf64_Sym> {
        let versions = self.versions(name);
        let best = versions.max_by_key(|&(_, is_default)| is_default);
        best.map(|(symbol, _)| symbol)
    }

    /// As [`Self::newest`], unless the name ends in [`OLD`].
    pub fn find(&self, name: &[u8]) -> Option<&'static Elf64_Sym> {
        let (stem, suffix) = name.split_at(name.len().saturating_sub(OLD.len()));
        if !sys::is_same(suffix, OLD) {
            return self.newest(name);
        }
        let (newest, mut all) = (self.newest(stem)?, self.versions(stem));
        all.find_map(|(symbol, _)| (symbol.st_value != newest.st_value).then_some(symbol))
    }
}

/// A word of an object's memory that may hold the address of another object's function.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    pub slot: usize,
    /// The index of the symbol that the word was bound to, or zero.
    pub symbol: usize,
}

impl Binding {
    pub fn target(self) -> usize {
        // SAFETY: the loader has written there. A packed structure need not align its pointers.
        unsafe { (self.slot as *const usize).read_unaligned() }
    }
}

impl Object {
    fn symbol(self, index: usize) -> *const Elf64_Sym {
        let symbols = self.table::<Elf64_Sym>(DT_SYMTAB);
        symbols.unwrap_or_default().wrapping_add(index)
    }

    /// The name of the symbol at an index that one of the object's own tables gave.
    pub(crate) fn name(self, index: usize) -> &'static [u8] {
        let strings = self.table::<c_char>(DT_STRTAB).unwrap_or_default();
        // SAFETY: an object with symbols has both tables, and the loader has relied on them.
        unsafe { sys::c_string_bytes(strings.add((*self.symbol(index)).st_name as usize)) }
    }

    pub(crate) fn address_of(self, symbol: &Elf64_Sym) -> usize {
        self.bias().wrapping_add(symbol.st_value as usize)
    }

    fn relocations(self, table: i64, size: i64) -> &'static [Elf64_Rela] {
        // SAFETY: the two entries give a table that the loader has read.
        Option::zip(self.table(table), self.tag(size)).map_or(&[], |(start, size)| unsafe {
            slice::from_raw_parts(start, size / size_of::<Elf64_Rela>())
        })
    }

    /// Visits each binding. Data that the program has copied out of a library counts word by word.
    pub(crate) fn each_binding(self, mut visit: impl FnMut(Binding)) {
        // Most relocations name no symbol, and the linker puts those first.
        let (data, relative) = (self.relocations(DT_RELA, DT_RELASZ), self.tag(DT_RELACOUNT));
        let data = data.get(relative.unwrap_or(0)..).unwrap_or(data);
        for relocation in data.iter().chain(self.relocations(DT_JMPREL, DT_PLTRELSZ)) {
            let (kind, symbol) = (relocation.r_info as u32, (relocation.r_info >> 32) as usize);
            let slot = self.bias().wrapping_add(relocation.r_offset as usize);
            if RELOCATIONS.0.contains(&kind) {
                visit(Binding { slot, symbol });
            } else if kind == RELOCATIONS.1 {
                // SAFETY: the relocation names one of the object's symbols.
                let words = unsafe { (*self.symbol(symbol)).st_size } as usize / size_of::<usize>();
                let slots = (0..words).map(|word| slot + word * size_of::<usize>());
                slots.for_each(|slot| visit(Binding { slot, symbol }));
            }
        }
    }
}
