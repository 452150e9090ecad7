//! Closes, on a thread of its own, the sockets whose closing a peer can hold up.
//!
//! A descriptor that waits unread in a Unix socket is closed with that socket. If it is a TCP socket
//! with `SO_LINGER`, that takes as long as its sender likes. So we never read past one unawares.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crate::Descriptor;

/// With this many waiting, no new peer should be given the chance to add one.
const MOST_WAITING: usize = 16;

struct Parked {
    _descriptor: Descriptor,
    next: *mut Parked,
}

/// A stack that changes in single steps, so a fork never finds it half-changed.
static TOP: AtomicPtr<Parked> = AtomicPtr::new(ptr::null_mut());
static WAITING: AtomicUsize = AtomicUsize::new(0);
/// The process in which the thread runs, or zero. There is one thread, however many peers try this.
static RUNNING_IN: AtomicU64 = AtomicU64::new(0);

/// How many descriptors are not closed yet.
pub fn waiting() -> usize {
    WAITING.load(SeqCst)
}

pub fn is_congested() -> bool {
    resume();
    waiting() >= MOST_WAITING
}

/// Goes on closing. A forked child has no thread yet, and an earlier start may have failed.
pub fn resume() {
    if !TOP.load(SeqCst).is_null() {
        start_thread();
    }
}

pub(crate) fn close_later(descriptor: Descriptor) {
    WAITING.fetch_add(1, SeqCst);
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
    let process = crate::maker::Maker::this_process().to_bits();
    let claim = move || RUNNING_IN.swap(process, SeqCst) != process;
    let work = move || {
        loop {
            // SAFETY: this thread has the claim.
            while let Some(parked) = unsafe { take() } {
                drop(parked);
                WAITING.fetch_sub(1, SeqCst);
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
