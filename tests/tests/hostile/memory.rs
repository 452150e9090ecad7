//! The layout, version 2, of an *arena*: the memfd that two ends share, and that either may write anywhere.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

pub const IDENTITY: u64 = (u32::from_be_bytes(*b"rshm") as u64) << 32 | 2;
/// The row of key 256: its rights and the key, and then its offset and length.
pub const FIRST_ROW: usize = 64;

// From the start of an inbox.
pub const GATE: usize = 0;
pub const SHAPE: usize = 8;
pub const POSTED: usize = 64;
const SLOTS: usize = 128;

// The kinds of slot.
pub const ARMED: u64 = 1;
pub const FROZEN: u64 = 2;
pub const SEND: u64 = 3;
pub const WRITE: u64 = 5;

pub struct Memory {
    pub file: OwnedFd,
    mapping: MmapRaw,
}

impl Memory {
    pub fn unsealed(size: usize) -> Self {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("rogue", flags).unwrap();
        fs::ftruncate(&file, size as u64).unwrap();
        Self::map(file)
    }

    pub fn seal(&self) {
        fs::fcntl_add_seals(&self.file, SealFlags::SHRINK | SealFlags::GROW).unwrap();
    }

    pub fn map(file: OwnedFd) -> Self {
        let mapping = MmapOptions::new().map_raw(&file).unwrap();
        Self { file, mapping }
    }

    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lasts as long as `self`, and is used through atomics alone.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().cast(), self.len() / 8) }
    }

    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().cast(), self.len()) }
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words()[offset / 8]
    }

    pub fn get(&self, offset: usize) -> u64 {
        self.word(offset).load(SeqCst)
    }

    pub fn set(&self, offset: usize, value: u64) {
        self.word(offset).store(value, SeqCst);
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let bytes = self.bytes()[offset..][..len].iter();
        bytes.map(|byte| byte.load(SeqCst)).collect()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (place, &byte) in self.bytes()[offset..][..bytes.len()].iter().zip(bytes) {
            place.store(byte, SeqCst);
        }
    }
}

/// A queue pair's slots, and how many have been used.
#[derive(Clone, Copy)]
pub struct Inbox {
    pub offset: usize,
    pub depth_log: u32,
    pub used: u64,
}

impl Inbox {
    pub fn slot(self) -> usize {
        self.offset + SLOTS + (self.used as usize & ((1 << self.depth_log) - 1)) * 8
    }

    pub fn lap(self) -> u64 {
        ((self.used >> self.depth_log) + 1) & 7
    }

    pub fn entry(self, kind: u64, bytes: u32, immediate: u32) -> u64 {
        self.lap() << 61 | kind << 58 | u64::from(bytes) << 32 | u64::from(immediate)
    }
}
