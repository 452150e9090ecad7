//! A counter that forked processes share, under a lock that survives its holder's death.

use std::ptr::{self, NonNull};

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

#[repr(C)]
struct Page {
    lock: libc::pthread_mutex_t,
    value: usize,
}

pub struct SharedCounter(NonNull<Page>);

// SAFETY: the page is reached only under its own lock.
unsafe impl Send for SharedCounter {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedCounter {}

impl SharedCounter {
    pub fn new(value: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new and large enough, and the attributes are set up before use.
        unsafe {
            let page =
                mm::mmap_anonymous(ptr::null_mut(), size_of::<Page>(), access, MapFlags::SHARED)?;
            let page = page.cast::<Page>();
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(&raw mut (*page).lock, &attributes);
            (*page).value = value;
            Ok(Self(NonNull::new_unchecked(page)))
        }
    }

    pub fn update<T>(&self, work: impl FnOnce(&mut usize) -> T) -> T {
        let page = self.0.as_ptr();
        // SAFETY: the page lasts as long as `self`, and the lock makes the reference exclusive.
        unsafe {
            let lock = &raw mut (*page).lock;
            if libc::pthread_mutex_lock(lock) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(lock);
            }
            let result = work(&mut (*page).value);
            libc::pthread_mutex_unlock(lock);
            result
        }
    }
}

impl Drop for SharedCounter {
    fn drop(&mut self) {
        // SAFETY: this process's view of the page ends with `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<Page>()) };
    }
}
