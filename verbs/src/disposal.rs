//! Closes, on a thread of its own, the sockets whose closing a peer can hold up.
//!
//! A descriptor that waits unread in a Unix socket is closed with that socket. If it is a TCP socket
//! with `SO_LINGER`, that takes as long as its sender likes. So we never read past one unawares.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam_queue::SegQueue;

use crate::Descriptor;

/// It never blocks. A forked child closes its copies of these with its own first one.
static WAITING: SegQueue<Descriptor> = SegQueue::new();
/// The process in which the thread runs, or zero. There is one thread, however many peers try this.
static RUNNING_IN: AtomicI32 = AtomicI32::new(0);

pub fn close_later(descriptor: Descriptor) {
    WAITING.push(descriptor);
    let process = rustix::process::getpid().as_raw_pid();
    let claim = move || RUNNING_IN.swap(process, SeqCst) != process;
    let work = move || {
        loop {
            while WAITING.pop().is_some() {}
            RUNNING_IN.store(0, SeqCst);
            if WAITING.is_empty() || !claim() {
                break;
            }
        }
    };
    if claim() && crate::thread::spawn(Box::new(work)).is_err() {
        RUNNING_IN.store(0, SeqCst);
    }
}
