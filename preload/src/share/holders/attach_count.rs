//! Counts the forked processes that share something, by the attachments of a System V segment.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use rustix::mm;

use super::locks::random_offset;
use crate::runtime::sandbox;
use crate::runtime::sandbox::probed_calls::SYSTEM_V;
use crate::sys::errno;

/// An empty System V segment, for the kernel's count of the processes that have it attached. A forked
/// child is counted before it runs, and until its `exec` or death. It takes no descriptor.
pub struct AttachCount {
    id: libc::c_int,
    /// The segment's size and creation time. In another IPC namespace its id may be another segment's.
    stamp: (usize, libc::time_t),
    /// Null once this process has detached it.
    address: AtomicPtr<libc::c_void>,
}

/// A host has 4,096 segments by default, and other programs need some.
const MOST_SEGMENTS: u64 = 64;
/// How many segments this process has attached. A forked child inherits the count with them.
static SEGMENTS: AtomicU64 = AtomicU64::new(0);

fn segment_status(id: libc::c_int) -> Option<libc::shmid_ds> {
    // SAFETY: zeros are a valid record, which the kernel fills.
    errno::kept(|| unsafe {
        let mut status = std::mem::zeroed();
        let is_allowed = !sandbox::may_have_kill_filter();
        (is_allowed && libc::shmctl(id, libc::IPC_STAT, &mut status) == 0).then_some(status)
    })
}

impl AttachCount {
    pub fn new() -> Option<Self> {
        if sandbox::probe_for_kill_filter()
            || !SYSTEM_V.probe_is_safe()
            || SEGMENTS.load(SeqCst) >= MOST_SEGMENTS
        {
            return None;
        }
        let size = 1 + random_offset() as usize % 4096;
        // SAFETY: the kernel chooses the address, and the memory is never touched.
        let (id, address) = errno::kept(|| unsafe {
            // Holders may change their user. A stranger that attaches it can only raise the count.
            let id = libc::shmget(libc::IPC_PRIVATE, size, 0o444);
            let address = libc::shmat(id, ptr::null(), libc::SHM_RDONLY);
            // The segment now lasts only until the last process detaches it.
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

    /// Whether another process has the segment attached. If the kernel will not say, it is whether this one has.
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
