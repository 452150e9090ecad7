//! The product's own files, by `#[path]`, over loom's atomics. loom tries every order of events and
//! every stale value that the language allows, so what passes here holds on aarch64 too.
//!
//! Only their surroundings are fakes: the mapping, the doorbell, the table's pages and the lock.
#![allow(clippy::new_without_default)]

pub mod shm;

#[path = "../../../preload/src/fd/map.rs"]
pub mod indexer;

mod pages {
    use std::os::fd::RawFd;
    use std::sync::OnceLock;

    pub struct PagedArray<T>(OnceLock<[T; 2]>);

    impl<T: Default> PagedArray<T> {
        pub const fn new() -> Self {
            Self(OnceLock::new())
        }

        pub fn get(&self, fd: RawFd) -> Option<&T> {
            self.0.get_or_init(Default::default).get(fd as usize)
        }

        pub fn get_or_make(&self, fd: RawFd) -> Option<&T> {
            self.get(fd)
        }
    }
}

mod runtime {
    pub mod lock {
        use std::sync::OnceLock;

        use loom::sync::{Mutex, MutexGuard};

        pub struct Lock<T>(OnceLock<Mutex<T>>);

        impl Lock<()> {
            pub const fn new((): ()) -> Self {
                Self(OnceLock::new())
            }

            pub fn lock(&self) -> MutexGuard<'_, ()> {
                self.0.get_or_init(Mutex::default).lock().expect("a lock")
            }
        }
    }
}

/// A model always has several threads.
mod sys {
    pub mod single_thread {
        use std::sync::atomic::AtomicUsize;

        pub fn try_increment(_count: &AtomicUsize) -> Option<bool> {
            None
        }

        pub fn decrement(_count: &AtomicUsize) -> Option<usize> {
            None
        }
    }
}
