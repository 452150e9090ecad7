//! A fake of the `shm` provider's shared mapping: a few of loom's atomic words, with no memory regions.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rsocket_verbs::{Access, Descriptor, Result, Window};

#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub offset: u32,
    pub len: u32,
}

impl Extent {
    pub fn to_word(self) -> u64 {
        unreachable!("no receive has a buffer")
    }

    pub fn from_word(_word: u64) -> Self {
        unreachable!("no receive has a buffer")
    }
}

#[derive(Clone)]
pub struct Arena(Arc<[AtomicU64; 24]>);

thread_local! {
    static NEWEST: RefCell<Option<Arena>> = const { RefCell::new(None) };
}

impl Arena {
    pub fn create() -> Self {
        let arena = Self(Arc::default());
        NEWEST.set(Some(arena.clone()));
        arena
    }

    pub fn adopt(_memfd: &Descriptor, _limit: usize) -> Result<Self> {
        Ok(NEWEST.take().expect("an arena"))
    }

    #[allow(unsafe_code)]
    pub fn window(&self, extent: Extent) -> Option<Window<'_>> {
        let fits = (extent.offset + extent.len) as usize <= self.0.len() * 8;
        // SAFETY: it has no bytes.
        fits.then(|| unsafe { Window::new(std::ptr::NonNull::dangling(), 0) })
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0[offset / 8]
    }

    pub fn resolve(&self, _key: u32, _address: u64, _len: u32, _needed: Access) -> Option<Extent> {
        None
    }
}
