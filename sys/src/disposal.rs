//! Closes, on threads of their own, the descriptors whose closing a peer can hold up.
//!
//! A descriptor that waits unread in a Unix socket is closed with that socket. If it is a TCP socket
//! with `SO_LINGER`, that takes as long as its sender likes. So we never read past one unawares.
//! Every `close` of a FUSE file waits for its server, even a forked child's at `exec`. So each
//! descriptor gets its thread at once: `close` takes it out of the table before it waits.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use rustix::thread::{Timespec, nanosleep};

use crate::Descriptor;
use crate::generation::generation;

/// With this many waiting, no new peer should be given the chance to add one.
const MOST_WAITING: usize = 16;
/// Sockets beyond these share one thread. No file is received by then, so each has had its own.
const MOST_THREADS: usize = 2 * MOST_WAITING;

struct Parked {
    _descriptor: Descriptor,
    next: *mut Parked,
}

/// A stack that changes in single steps, so a fork never finds it half-changed.
static TOP: AtomicPtr<Parked> = AtomicPtr::new(ptr::null_mut());
static QUEUED: AtomicUsize = AtomicUsize::new(0);
/// The threads that have one descriptor each, below the fork generation that they belong to.
static THREADS: AtomicU64 = AtomicU64::new(0);
/// The process in which the stack's thread runs, or zero.
static RUNNING_IN: AtomicU64 = AtomicU64::new(0);

/// A forked child has none of its parent's.
fn own_threads(threads: u64) -> usize {
    match threads as u32 {
        count @ 1.. if (threads >> 32) as u32 == generation() => count as usize,
        _ => 0,
    }
}

pub fn is_congested() -> bool {
    resume();
    QUEUED.load(SeqCst) + own_threads(THREADS.load(SeqCst)) >= MOST_WAITING
}

/// Goes on closing. A forked child has no thread yet, and an earlier start may have failed.
pub fn resume() {
    if !TOP.load(SeqCst).is_null() {
        start_thread();
    }
}

pub(crate) fn close_later(descriptor: Descriptor) {
    if let Err(descriptor) = close_on_new_thread(descriptor) {
        enqueue(descriptor);
    }
}

/// Returns once the descriptor has left the table, which takes only the thread's turn on a processor.
fn close_on_new_thread(descriptor: Descriptor) -> Result<(), Descriptor> {
    let add = |threads| {
        let count = own_threads(threads) + 1;
        (count <= MOST_THREADS).then(|| u64::from(generation()) << 32 | count as u64)
    };
    if THREADS.fetch_update(SeqCst, SeqCst, add).is_err() {
        return Err(descriptor);
    }
    let (number, has_started) = (descriptor.as_raw_fd(), Arc::new(AtomicBool::new(false)));
    // A thread that cannot start drops its work, which must not close the descriptor.
    let descriptor = ManuallyDrop::new(descriptor);
    // SAFETY: the copy is dropped only if the thread starts, and the original only if it does not.
    let (copy, start) = (unsafe { ptr::read(&descriptor) }, Arc::clone(&has_started));
    let work = move || {
        start.store(true, SeqCst);
        drop(ManuallyDrop::into_inner(copy));
        THREADS.fetch_sub(1, SeqCst);
    };
    if crate::thread::spawn(Box::new(work)).is_err() {
        THREADS.fetch_sub(1, SeqCst);
        return Err(ManuallyDrop::into_inner(descriptor));
    }
    // SAFETY: the number goes only to `fcntl`, which may find it closed or another file's.
    let is_open = || rustix::io::fcntl_getfd(unsafe { BorrowedFd::borrow_raw(number) }).is_ok();
    wait_while(10_000, || !has_started.load(SeqCst));
    // Another thread may have been given the number by now, so this wait is short.
    wait_while(100, is_open);
    Ok(())
}

fn wait_while(most_pauses: u32, goes_on: impl Fn() -> bool) {
    const PAUSE: Timespec = Timespec {
        tv_sec: 0,
        tv_nsec: 20_000,
    };
    for _ in (0..most_pauses).take_while(|_| goes_on()) {
        let _ = nanosleep(&PAUSE);
    }
}

fn enqueue(descriptor: Descriptor) {
    QUEUED.fetch_add(1, SeqCst);
    let parked = Box::into_raw(Box::new(Parked {
        _descriptor: descriptor,
        next: ptr::null_mut(),
    }));
    let _ = TOP.fetch_update(SeqCst, SeqCst, |top| {
        // SAFETY: no other thread sees it until the exchange succeeds.
        unsafe { (*parked).next = top };
        Some(parked)
    });
    start_thread();
}

/// # Safety
/// Only one thread of a process may call this at a time.
unsafe fn take() -> Option<Box<Parked>> {
    // SAFETY: each entry is a box that only this thread frees, and it is unchanged once it is on the stack.
    unsafe {
        let top = TOP.fetch_update(SeqCst, SeqCst, |top| Some(top.as_ref()?.next));
        top.ok().map(|top| Box::from_raw(top))
    }
}

fn start_thread() {
    let process = crate::process_id::ProcessId::current().to_bits();
    let claim = move || RUNNING_IN.swap(process, SeqCst) != process;
    let work = move || {
        loop {
            // SAFETY: this thread has the claim.
            while let Some(parked) = unsafe { take() } {
                drop(parked);
                QUEUED.fetch_sub(1, SeqCst);
            }
            RUNNING_IN.store(0, SeqCst);
            if TOP.load(SeqCst).is_null() || !claim() {
                break;
            }
        }
    };
    if claim() && crate::thread::spawn(Box::new(work)).is_err() {
        RUNNING_IN.store(0, SeqCst);
    }
}
