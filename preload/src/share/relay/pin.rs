//! Tells a relay whether the process that started it still needs the proxy socket, with no pid and no timeout.
//!
//! A *pin* is a shared mapping of a memfd, which the relay cannot seal against writes while the mapping lasts. A
//! pin belongs to the memory, so a `vfork` child can make one for its parent, and the kernel ends it at `exec`
//! or death.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use rsocket_sys::Descriptor;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// A forked child does not get the mapping, so this must be dropped before the program forks.
pub struct ProxyPin(usize);

impl ProxyPin {
    /// Also returns the file to ask [`is_held`] about.
    pub fn new() -> Result<(Self, Descriptor)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::transient(memfd_create(c"rsocket-lease", flags)?);
        let (anywhere, access) = (ptr::null_mut(), ProtFlags::empty());
        // SAFETY: the mapping is new, and is never touched.
        unsafe {
            let page = mmap(anywhere, 1, access, MapFlags::SHARED, &file, 0)?;
            let pin = Self(page.addr());
            madvise(page, 1, Advice::LinuxDontFork)?;
            Ok((pin, file))
        }
    }
}

impl Drop for ProxyPin {
    fn drop(&mut self) {
        // SAFETY: the mapping is this pin's, and nothing points into it.
        let _ = unsafe { munmap(self.0 as *mut c_void, 1) };
    }
}

pub fn is_held(file: &Descriptor) -> bool {
    fcntl_add_seals(file, SealFlags::WRITE) == Err(Errno::BUSY)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pin_is_held_until_it_is_dropped() {
        let (pin, file) = super::ProxyPin::new().unwrap();
        assert!(super::is_held(&file));
        drop(pin);
        assert!(!super::is_held(&file));
    }
}
