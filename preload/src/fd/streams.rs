//! Counts the stdio streams that are open on each fd. stdio reaches the kernel past the hooks, so a socket that
//! gets such an fd stays on TCP.
//!
//! libc's own list of streams cannot be used: it is under a lock that `fflush(NULL)` can hold for ever.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::pages::PagedArray;

/// Atomic, and so safe under signals. A forked child inherits the counts with the streams.
static COUNTS: PagedArray<AtomicU32> = PagedArray::new();

pub fn note_opened(fd: RawFd) {
    let count = COUNTS.get_or_make(fd);
    count.inspect(|count| _ = count.fetch_add(1, SeqCst));
}

pub fn note_closed(fd: RawFd) {
    if let Some(count) = COUNTS.get(fd) {
        // The count is zero already for a standard stream.
        let _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

pub fn is_open(fd: RawFd) -> bool {
    COUNTS.get(fd).is_some_and(|count| count.load(SeqCst) > 0)
}
