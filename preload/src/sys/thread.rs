//! What a forked child does about its parent's other threads.

use std::os::fd::RawFd;

use crate::descriptors::tags;

/// Closes a descriptor whose owner was another thread, and is never dropped.
pub fn close_orphan(fd: RawFd) {
    tags::clear(fd, tags::PRIVATE | tags::GHOST);
    // SAFETY: nothing uses or closes it again.
    unsafe { rustix::io::close(fd) }
}
