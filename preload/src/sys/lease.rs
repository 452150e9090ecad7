//! Tells one process whether another still wants something, with no process id and no time-out.
//!
//! A lease is a shared mapping of a memfd, which cannot be sealed against writes while the mapping
//! lasts. It belongs to the memory, so a `vfork` child can take one for its parent, and the kernel
//! ends it at `exec` or death.

use std::ffi::c_void;
use std::ptr;

use rsocket_sys::Descriptor;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// A forked child does not get the mapping, so this must be dropped before the program forks.
pub struct Lease(usize);

impl Lease {
    /// Also returns the file to ask [`is_held`] about.
    pub fn new() -> Result<(Self, Descriptor)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::transient(memfd_create(c"rsocket-lease", flags)?);
        let (anywhere, access) = (ptr::null_mut(), ProtFlags::empty());
        // SAFETY: the mapping is new, and is never touched.
        unsafe {
            let page = mmap(anywhere, 1, access, MapFlags::SHARED, &file, 0)?;
            let lease = Self(page.addr());
            madvise(page, 1, Advice::LinuxDontFork)?;
            Ok((lease, file))
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the mapping is this lease's, and nothing points into it.
        let _ = unsafe { munmap(self.0 as *mut c_void, 1) };
    }
}

pub fn is_held(file: &Descriptor) -> bool {
    fcntl_add_seals(file, SealFlags::WRITE) == Err(Errno::BUSY)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lease_is_held_until_it_is_dropped() {
        let (lease, file) = super::Lease::new().unwrap();
        assert!(super::is_held(&file));
        drop(lease);
        assert!(!super::is_held(&file));
    }
}
