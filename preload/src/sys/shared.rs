//! Anonymous memory that a process shares with the children that it forks.

use std::ptr::{self, NonNull};

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

#[repr(C)]
struct Page<T> {
    lock: libc::pthread_mutex_t,
    value: T,
}

/// A pointer-free value in shared memory, under a lock that survives the death of its holder.
pub struct Shared<T>(NonNull<Page<T>>);
pub type SharedCounter = Shared<usize>;

// SAFETY: the page is reached only under its own lock.
unsafe impl<T: Send> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T: Copy> Shared<T> {
    pub fn new(value: T) -> Result<Self> {
        let page = map::<Page<T>>()?.as_ptr();
        // SAFETY: the mapping is new and large enough, and the attributes are set up before use.
        unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(&raw mut (*page).lock, &attributes);
            (&raw mut (*page).value).write(value);
            Ok(Self(NonNull::new_unchecked(page)))
        }
    }

    pub fn update<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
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

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: this process's view of the page ends with `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<Page<T>>()) };
    }
}

/// Maps zeroed memory for a `T`, which forked children will share.
pub fn map<T>() -> Result<NonNull<T>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and the kernel never puts one at zero.
    unsafe {
        let start = mm::mmap_anonymous(ptr::null_mut(), size_of::<T>(), access, MapFlags::SHARED)?;
        Ok(NonNull::new_unchecked(start.cast()))
    }
}
