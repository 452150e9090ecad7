//! File descriptors that are safe to hold inside someone else's process.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceRef;

/// Decides where long-lived descriptors sit. The preload moves them out of the program's way.
pub struct Keeper {
    /// Returns a duplicate to keep in place of the given descriptor.
    pub keep: fn(BorrowedFd<'_>) -> io::Result<OwnedFd>,
    /// Keeps a descriptor where it is until another thread has closed it. It may be kept already.
    pub keep_in_place: fn(RawFd),
    /// Closes a descriptor that was kept, by dropping it.
    pub close: fn(Descriptor),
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
    is_kept: bool,
    is_suspect: AtomicBool,
}

impl Descriptor {
    /// Takes a descriptor that will be closed before control returns to the program.
    pub fn transient(fd: OwnedFd) -> Self {
        Self {
            raw: fd.into_raw_fd(),
            is_kept: false,
            is_suspect: AtomicBool::new(false),
        }
    }

    /// Lets the keeper place a descriptor that will stay open for the long term.
    #[doc(hidden)]
    pub fn keep(self) -> io::Result<Self> {
        Ok(self.kept_copy()?.unwrap_or(self))
    }

    /// What [`Self::keep`] would put in its place, if anything.
    #[doc(hidden)]
    pub fn kept_copy(&self) -> io::Result<Option<Self>> {
        let Some(keeper) = KEEPER.get().filter(|_| !self.is_kept) else {
            return Ok(None);
        };
        Ok(Some(Self {
            raw: (keeper.keep)(self.as_fd())?.into_raw_fd(),
            is_kept: true,
            is_suspect: AtomicBool::new(false),
        }))
    }

    /// Leaves the closing to another thread, because it is a peer's file or a socket with some in it.
    #[doc(hidden)]
    pub fn suspect(&self) {
        self.is_suspect.store(true, Relaxed);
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
        let (raw, keeper) = (self.raw, KEEPER.get());
        let successor = |is_kept| Self {
            raw,
            is_kept,
            is_suspect: AtomicBool::new(false),
        };
        if *self.is_suspect.get_mut() {
            keeper.inspect(|keeper| (keeper.keep_in_place)(raw));
            crate::disposal::close_later(successor(true));
        } else if let Some(keeper) = keeper.filter(|_| self.is_kept) {
            (keeper.close)(successor(false));
        } else {
            // SAFETY: `self` owns `raw`, and nothing uses it after this.
            unsafe { rustix::io::close(raw) }
        }
    }
}
