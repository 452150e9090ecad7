//! File descriptors that are safe to hold inside someone else's process: they stay out of the range
//! of fds that the program uses, and closing them bypasses the preload's libc hooks.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceRef;

use crate::deferred_close::close_later;

/// Callbacks with which the preload keeps long-lived descriptors out of the program's range of fds.
pub struct FdPlacement {
    /// Returns a duplicate, at a private fd, to use in place of the given descriptor.
    pub relocate: fn(BorrowedFd<'_>) -> io::Result<OwnedFd>,
    /// Makes an fd private where it is, until another thread has closed it. It may be so already.
    pub pin: fn(RawFd),
    /// Closes a relocated or pinned descriptor, by dropping it.
    pub close: fn(Descriptor),
}

/// Set once and never blocks, so forks and signal handlers may read it at any time.
static PLACEMENT: OnceRef<'static, FdPlacement> = OnceRef::new();

/// Installs the process's callbacks. Returns false if it already has some.
pub fn set_placement(placement: &'static FdPlacement) -> bool {
    PLACEMENT.set(placement).is_ok()
}

/// An owned descriptor that is closed by a direct system call, which no hook sees.
#[derive(Debug)]
pub struct Descriptor {
    raw: RawFd,
    /// Whether closing must go through [`FdPlacement::close`].
    is_placed: bool,
    defers_close: AtomicBool,
}

impl Descriptor {
    fn new(raw: RawFd, is_placed: bool) -> Self {
        Self {
            raw,
            is_placed,
            defers_close: AtomicBool::new(false),
        }
    }

    /// Takes a descriptor that will be closed before control returns to the program.
    pub fn transient(fd: OwnedFd) -> Self {
        Self::new(fd.into_raw_fd(), false)
    }

    /// Takes a descriptor that stays open: see [`Self::into_long_lived`].
    pub fn long_lived(fd: OwnedFd) -> io::Result<Self> {
        Self::transient(fd).into_long_lived()
    }

    /// Prepares a descriptor to stay open. Inside the preload library this moves it to an fd that
    /// the program does not use. Anywhere else it changes nothing.
    pub fn into_long_lived(self) -> io::Result<Self> {
        Ok(self.long_lived_copy()?.unwrap_or(self))
    }

    /// As [`Self::into_long_lived`], but leaves `self` open. `None` means that no move is needed.
    pub fn long_lived_copy(&self) -> io::Result<Option<Self>> {
        let Some(placement) = PLACEMENT.get().filter(|_| !self.is_placed) else {
            return Ok(None);
        };
        let copy = (placement.relocate)(self.as_fd())?;
        Ok(Some(Self::new(copy.into_raw_fd(), true)))
    }

    /// Makes the drop close this descriptor on another thread. Call it for a file from an untrusted
    /// peer, or a Unix socket with such files unread in it, since the peer can make `close` block.
    pub fn defer_close(&self) {
        self.defers_close.store(true, Relaxed);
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
        let (raw, placement) = (self.raw, PLACEMENT.get());
        if *self.defers_close.get_mut() {
            placement.inspect(|placement| (placement.pin)(raw));
            close_later(raw, |raw| drop(Self::new(raw, true)));
        } else if let Some(placement) = placement.filter(|_| self.is_placed) {
            (placement.close)(Self::new(raw, false));
        } else {
            // SAFETY: `self` owns `raw`, and nothing uses it after this.
            unsafe { rustix::io::close(raw) }
        }
    }
}
