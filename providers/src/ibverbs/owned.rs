//! Ownership of libibverbs's objects, which are destroyed when dropped.
//!
//! The library's descriptors become ours: each is moved out of the program's way, its new fd is
//! written back, and the library is shown -1 when it would close it. In a forked child only the
//! descriptors are released, since the library would destroy the parent's objects.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use rsocket_sys::Descriptor;
use rsocket_sys::generation::ForkGeneration;
use rsocket_verbs::Result;

use super::abi::{CompChannel, Context, Cq, Mr, Pd, Qp};
use super::library::{CallGuard, Library};
use crate::kernel::sys::adopt;

pub trait Destroy {
    /// Destroys the object. A failure means that the device has gone, and is ignored.
    ///
    /// # Safety
    /// `raw` must be live, and is not afterwards.
    unsafe fn destroy(library: &Library, raw: *mut Self);
}

macro_rules! destroy {
    ($($object:ty: $function:ident $(, disowning $($field:ident)+)?;)*) => {$(
        impl Destroy for $object {
            unsafe fn destroy(library: &Library, raw: *mut Self) {
                // SAFETY: the caller gives up a live object.
                unsafe {
                    $($((*raw).$field = -1;)+)?
                    (library.$function)(raw);
                }
            }
        }
    )*};
}

destroy! {
    Context: ibv_close_device, disowning cmd_fd async_fd;
    CompChannel: ibv_destroy_comp_channel, disowning fd;
    Pd: ibv_dealloc_pd;
    Mr: ibv_dereg_mr;
    Cq: ibv_destroy_cq;
    Qp: ibv_destroy_qp;
}

pub struct Owned<T: Destroy> {
    raw: *mut T,
    pub library: &'static Library,
    generation: ForkGeneration,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl<T: Destroy> Send for Owned<T> {}
// SAFETY: libibverbs does its own locking.
unsafe impl<T: Destroy> Sync for Owned<T> {}

impl<T: Destroy> Owned<T> {
    /// # Safety
    /// `raw` must be a live object of the library's, which nothing else destroys.
    pub unsafe fn new(raw: *mut T, library: &'static Library) -> Self {
        Self {
            raw,
            library,
            generation: ForkGeneration::current(),
        }
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

impl<T: Destroy> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            let _guard = CallGuard::begin();
            // SAFETY: `self` owns the object.
            unsafe { T::destroy(self.library, self.raw) }
        }
    }
}

/// Takes over the fd in `field`, moves it, and stores the new fd there.
///
/// # Safety
/// `field` must hold an open descriptor, in an object that an [`Owned`] owns and nobody is using.
pub unsafe fn take_over(field: *mut c_int) -> Result<Descriptor> {
    // SAFETY: the field is ours to change, and its `Owned` keeps the library from closing it.
    unsafe {
        let descriptor = adopt(field.replace(-1))?;
        field.write(descriptor.as_raw_fd());
        Ok(descriptor)
    }
}
