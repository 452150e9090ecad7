//! Closes on background threads the descriptors whose `close` an untrusted peer can block.
//!
//! An fd that waits unread in a Unix socket is closed with that socket. If it is a TCP socket with
//! `SO_LINGER`, that takes as long as its sender likes. Every `close` of a FUSE file waits for its
//! server, even a forked child's at `exec`. Each descriptor therefore gets a thread at once:
//! `close` removes it from the fd table before it waits, so no later fork inherits it.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use rustix::thread::nanosleep;

use crate::clock::{self, MICROSECOND};
use crate::generation::generation;
use crate::process_id::ProcessId;
use crate::thread::spawn;

/// With this many closes pending, no new peer should get the chance to add one.
const MAX_PENDING: usize = 16;
/// Further descriptors are queued for one shared thread. Those are all sockets, since callers stop
/// receiving files once [`is_congested`] is true.
const MAX_THREADS: usize = 2 * MAX_PENDING;

struct Entry {
    fd: RawFd,
    close: fn(RawFd),
    next: *mut Entry,
}

/// The shared thread's queue: a lock-free stack, so that a fork never finds it half-changed.
static TOP: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
static QUEUED: AtomicUsize = AtomicUsize::new(0);
/// The count of single-descriptor threads in the low half, and their fork generation in the high.
static THREADS: AtomicU64 = AtomicU64::new(0);
/// The [`ProcessId`] in which the shared thread runs, or zero.
static RUNNING_IN: AtomicU64 = AtomicU64::new(0);

/// Decodes [`THREADS`]. A forked child has none of its parent's threads.
fn own_threads(threads: u64) -> usize {
    match threads as u32 {
        count @ 1.. if (threads >> 32) as u32 == generation() => count as usize,
        _ => 0,
    }
}

/// Whether so many closes are pending that new peers should be refused. Also calls [`resume`].
pub fn is_congested() -> bool {
    resume();
    QUEUED.load(SeqCst) + own_threads(THREADS.load(SeqCst)) >= MAX_PENDING
}

/// Starts the shared thread if it has work: a forked child has none, and a start may have failed.
pub fn resume() {
    if !TOP.load(SeqCst).is_null() {
        start_shared_thread();
    }
}

/// Has a background thread call `close(fd)`, once.
pub(crate) fn close_later(fd: RawFd, close: fn(RawFd)) {
    if !close_on_new_thread(fd, close) {
        enqueue(fd, close);
    }
}

/// Returns once `fd` has left the fd table, or returns false if no thread could be started.
fn close_on_new_thread(fd: RawFd, close: fn(RawFd)) -> bool {
    let add = |threads| {
        let count = own_threads(threads) + 1;
        (count <= MAX_THREADS).then(|| u64::from(generation()) << 32 | count as u64)
    };
    if THREADS.fetch_update(SeqCst, SeqCst, add).is_err() {
        return false;
    }
    let has_started = Arc::new(AtomicBool::new(false));
    let start = Arc::clone(&has_started);
    let work = move || {
        start.store(true, SeqCst);
        close(fd);
        THREADS.fetch_sub(1, SeqCst);
    };
    if spawn(Box::new(work)).is_err() {
        THREADS.fetch_sub(1, SeqCst);
        return false;
    }
    // SAFETY: the fd goes only to `fcntl`, which may find it closed or another file's.
    let is_open = || rustix::io::fcntl_getfd(unsafe { BorrowedFd::borrow_raw(fd) }).is_ok();
    wait_while(10_000, || !has_started.load(SeqCst));
    // Another thread may have been given the same fd by now, so this wait is short.
    wait_while(100, is_open);
    true
}

fn wait_while(max_pauses: u32, condition: impl Fn() -> bool) {
    for _ in (0..max_pauses).take_while(|_| condition()) {
        let _ = nanosleep(&clock::to_timespec(20 * MICROSECOND));
    }
}

fn enqueue(fd: RawFd, close: fn(RawFd)) {
    QUEUED.fetch_add(1, SeqCst);
    let next = ptr::null_mut();
    let entry = Box::into_raw(Box::new(Entry { fd, close, next }));
    let _ = TOP.fetch_update(SeqCst, SeqCst, |top| {
        // SAFETY: no other thread sees the entry until the exchange succeeds.
        unsafe { (*entry).next = top };
        Some(entry)
    });
    start_shared_thread();
}

/// # Safety
/// Only one thread of a process may call this at a time.
unsafe fn take() -> Option<Box<Entry>> {
    // SAFETY: each entry is a box that only this thread frees, and it is unchanged once it is on the stack.
    unsafe {
        let top = TOP.fetch_update(SeqCst, SeqCst, |top| Some(top.as_ref()?.next));
        top.ok().map(|top| Box::from_raw(top))
    }
}

fn start_shared_thread() {
    let process = ProcessId::current().to_bits();
    let claim = move || RUNNING_IN.swap(process, SeqCst) != process;
    let work = move || {
        loop {
            // SAFETY: `RUNNING_IN` admits one such thread in each process.
            while let Some(entry) = unsafe { take() } {
                (entry.close)(entry.fd);
                QUEUED.fetch_sub(1, SeqCst);
            }
            RUNNING_IN.store(0, SeqCst);
            if TOP.load(SeqCst).is_null() || !claim() {
                break;
            }
        }
    };
    if claim() && spawn(Box::new(work)).is_err() {
        RUNNING_IN.store(0, SeqCst);
    }
}
