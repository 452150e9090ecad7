//! Memory that forked processes share.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use once_cell::race::OnceRef;
use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{errno, inherited_filter, records, sandbox};

#[repr(C)]
struct Page<T> {
    lock: libc::pthread_mutex_t,
    value: T,
}

/// A value under a lock that survives its holder's death. It must hold no pointers.
pub struct Shared<T>(NonNull<Page<T>>);
pub type SharedCounter = Shared<usize>;

// SAFETY: the page is reached only under its own lock.
unsafe impl<T: Send> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T: Copy> Shared<T> {
    pub fn new(value: T) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new and large enough, and the attributes are set up before use.
        unsafe {
            let page = mm::mmap_anonymous(
                ptr::null_mut(),
                size_of::<Page<T>>(),
                access,
                MapFlags::SHARED,
            )?;
            let page = page.cast::<Page<T>>();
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

/// An empty System V segment, for the kernel's count of the processes that have it attached. A forked
/// child is counted before it runs, and until its `exec` or death. It takes no descriptor.
pub struct AttachCount {
    id: libc::c_int,
    /// Its size and the time it was made. In another IPC namespace its id may be another segment's.
    stamp: (usize, libc::time_t),
    /// Null once this process has detached it.
    address: AtomicPtr<libc::c_void>,
}

/// A host has 4,096 by default, and other programs need some.
const MOST_SEGMENTS: u64 = 64;
/// Those that this process has attached. A forked child inherits it with them.
static SEGMENTS: AtomicU64 = AtomicU64::new(0);

fn segment_status(id: libc::c_int) -> Option<libc::shmid_ds> {
    // SAFETY: zeros are a valid record, which the kernel fills.
    errno::kept(|| unsafe {
        let mut status = std::mem::zeroed();
        let is_allowed = !sandbox::has_met_deadly_filter();
        (is_allowed && libc::shmctl(id, libc::IPC_STAT, &mut status) == 0).then_some(status)
    })
}

impl AttachCount {
    pub fn new() -> Option<Self> {
        if sandbox::may_kill()
            || !inherited_filter::SYSTEM_V.passes()
            || SEGMENTS.load(SeqCst) >= MOST_SEGMENTS
        {
            return None;
        }
        let size = 1 + records::random_offset() as usize % 4096;
        // SAFETY: the kernel chooses the address, and the memory is never touched.
        let (id, address) = errno::kept(|| unsafe {
            // Holders may change their user. A stranger that attaches it can only raise the count.
            let id = libc::shmget(libc::IPC_PRIVATE, size, 0o444);
            let address = libc::shmat(id, ptr::null(), libc::SHM_RDONLY);
            // It now lasts only until the last process detaches it.
            libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
            (address != libc::MAP_FAILED).then_some((id, address))
        })?;
        SEGMENTS.fetch_add(1, SeqCst);
        let mut count = Self {
            id,
            stamp: (size, 0),
            address: AtomicPtr::new(address),
        };
        count.stamp.1 = segment_status(id)?.shm_ctime;
        Some(count)
    }

    /// Whether another process has it attached. While this one has, it is true if the kernel will not say.
    pub fn has_others(&self) -> bool {
        let is_attached = !self.address.load(SeqCst).is_null();
        segment_status(self.id)
            .filter(|status| (status.shm_segsz, status.shm_ctime) == self.stamp)
            .map_or(is_attached, |status| status.shm_nattch > is_attached.into())
    }

    pub fn detach(&self) {
        let address = self.address.swap(ptr::null_mut(), SeqCst);
        if !address.is_null() {
            SEGMENTS.fetch_sub(1, SeqCst);
            // SAFETY: the mapping is ours, and nothing refers to its memory.
            let _ = unsafe { mm::munmap(address, self.stamp.0) };
        }
    }
}

impl Drop for AttachCount {
    fn drop(&mut self) {
        self.detach();
    }
}

type Words = [AtomicU64; 1024];

/// Atomics, which are made once and kept for good.
pub struct SharedWords(OnceRef<'static, Words>);

impl SharedWords {
    pub const fn new() -> Self {
        Self(OnceRef::new())
    }

    pub fn get(&self) -> Option<&'static Words> {
        self.0.get()
    }

    pub fn get_or_make(&self) -> Result<&'static Words> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, zeroed and large enough, and is never unmapped.
        self.0.get_or_try_init(|| unsafe {
            let page = mm::mmap_anonymous(
                ptr::null_mut(),
                size_of::<Words>(),
                access,
                MapFlags::SHARED,
            )?;
            Ok(&*page.cast())
        })
    }
}
