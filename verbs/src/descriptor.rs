//! File descriptors that are safe to hold inside someone else's process.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use once_cell::race::OnceRef;

/// Decides where long-lived descriptors sit. The preload moves them out of the program's way.
pub struct Keeper {
    /// Returns a duplicate to keep in place of the given descriptor.
    pub keep: fn(BorrowedFd<'_>) -> io::Result<OwnedFd>,
    /// Runs just before a kept descriptor is closed.
    pub release: fn(RawFd),
}

/// Set once and never blocks, so forks and signal handlers may read it at any time.
static KEEPER: OnceRef<'static, Keeper> = OnceRef::new();

/// Installs the process's keeper. Returns false if it already has one.
pub fn set_keeper(keeper: &'static Keeper) -> bool {
    KEEPER.set(keeper).is_ok()
}

/// An owned descriptor that is closed by a direct system call, which no hook sees.
#[derive(Debug)]
pub struct Descriptor {
    raw: RawFd,
    release: Option<fn(RawFd)>,
}

impl Descriptor {
    /// Takes a descriptor that will be closed before control returns to the program.
    pub fn transient(fd: OwnedFd) -> Self {
        Self {
            raw: fd.into_raw_fd(),
            release: None,
        }
    }

    /// Lets the keeper place a descriptor that will stay open for the long term.
    pub fn keep(self) -> io::Result<Self> {
        match KEEPER.get() {
            Some(keeper) if self.release.is_none() => Ok(Self {
                raw: (keeper.keep)(self.as_fd())?.into_raw_fd(),
                release: Some(keeper.release),
            }),
            _ => Ok(self),
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `raw` stays open until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            release(self.raw);
        }
        // SAFETY: `self` owns `raw`, and nothing uses it after this.
        unsafe { rustix::io::close(self.raw) }
    }
}
