//! Starts, watches and stops the thread of `worker.c`. A process has one at a time.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use libc::{c_int, epoll_event};
use rsocket_tests::sys::{Epoll, Fd};

use crate::quiescence::until;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[repr(C)]
pub enum Call {
    Write,
    Writev,
    Sendmsg,
    Read,
    Readv,
    Recvmsg,
    Poll,
    Ppoll,
    Select,
    Pselect,
    Epoll,
    /// Edge-triggered epoll.
    Edge,
}

impl Call {
    pub const ALL: [Self; 12] = {
        use Call::*;
        [
            Write, Writev, Sendmsg, Read, Readv, Recvmsg, Poll, Ppoll, Select, Pselect, Epoll, Edge,
        ]
    };

    pub fn writes(self) -> bool {
        self < Self::Read
    }

    pub fn waits(self) -> bool {
        self >= Self::Poll
    }

    pub fn takes_a_mask(self) -> bool {
        matches!(self, Self::Ppoll | Self::Pselect | Self::Epoll | Self::Edge)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum How {
    Cancel,
    AsyncCancel,
    /// A handler calls `siglongjmp`.
    Jump,
    Signal,
    /// A signal with `SA_RESTART`.
    Restart,
    /// A signal that only the wait's mask blocks.
    Masked,
    /// A signal that only the wait's mask lets in.
    Unmasked,
}

impl How {
    pub const ALL: [Self; 7] = {
        use How::*;
        [Cancel, AsyncCancel, Jump, Signal, Restart, Masked, Unmasked]
    };

    pub fn ends_the_thread(self) -> bool {
        matches!(self, Self::Cancel | Self::AsyncCancel | Self::Jump)
    }
}

#[repr(C)]
struct Job {
    call: Call,
    how: How,
    socket: c_int,
    set: c_int,
    bytes: *mut u8,
    period: usize,
    piece: usize,
    limit: usize,
    moved: AtomicUsize,
    handled: AtomicUsize,
    interrupted: AtomicUsize,
    cut_short: AtomicUsize,
    thread_id: AtomicI32,
    error: AtomicI32,
    event: UnsafeCell<epoll_event>,
}

#[link(name = "worker", kind = "static")]
unsafe extern "C" {
    fn worker_start(job: *const Job) -> c_int;
    fn worker_signal() -> c_int;
    fn worker_stop() -> bool;
}

/// The thread moves `piece` bytes at a time, and idles once it has moved `limit`. It goes round
/// `bytes`, whose last `piece` bytes must repeat the first if it writes.
pub struct Load {
    pub bytes: Vec<u8>,
    pub piece: usize,
    pub limit: usize,
}

/// A worker must be stopped, and not dropped.
pub struct Worker {
    job: Rc<Job>,
    bytes: Vec<u8>,
}

/// What a stopped thread leaves.
pub struct Remains {
    pub bytes: Vec<u8>,
    /// By the calls that returned. The last call may have moved one more piece.
    pub moved: usize,
    pub holds_an_edge: bool,
}

impl Worker {
    pub fn start(call: Call, how: How, socket: &Fd, set: Option<&Epoll>, mut load: Load) -> Self {
        let job = Rc::new(Job {
            call,
            how,
            socket: socket.number(),
            set: set.map_or(-1, |set| set.0.number()),
            period: load.bytes.len().checked_sub(load.piece).expect("a piece"),
            bytes: load.bytes.as_mut_ptr(),
            piece: load.piece,
            limit: load.limit,
            moved: 0.into(),
            handled: 0.into(),
            interrupted: 0.into(),
            cut_short: 0.into(),
            thread_id: 0.into(),
            error: 0.into(),
            event: epoll_event { events: 0, u64: 0 }.into(),
        });
        // SAFETY: the job and its bytes stay in place, and are not read, until `stop` has joined the thread.
        assert_eq!(unsafe { worker_start(&raw const *job) }, 0);
        until("the thread starts", || job.thread_id.load(SeqCst) != 0);
        let bytes = load.bytes;
        Self { job, bytes }
    }

    pub fn moved(&self) -> usize {
        assert_eq!(self.job.error.load(SeqCst), 0, "the thread's errno");
        self.job.moved.load(SeqCst)
    }

    pub fn handled(&self) -> usize {
        self.job.handled.load(SeqCst)
    }

    /// Counts the calls that gave `EINTR`.
    pub fn interrupted(&self) -> usize {
        self.job.interrupted.load(SeqCst)
    }

    /// Counts the writes that took less than they were given.
    pub fn cut_short(&self) -> usize {
        self.job.cut_short.load(SeqCst)
    }

    pub fn await_sleep(&self) {
        let path = format!("/proc/self/task/{}/stat", self.job.thread_id.load(SeqCst));
        until("the thread sleeps", || {
            let status = std::fs::read_to_string(&path).expect("the thread's status");
            status.contains(") S ")
        });
    }

    pub fn signal(&self) {
        // SAFETY: the thread has not been joined.
        assert_eq!(unsafe { worker_signal() }, 0);
    }

    /// Makes the thread jump, if that is its job, or else cancels it.
    pub fn stop(self) -> Remains {
        // SAFETY: the thread has not been joined.
        assert!(unsafe { worker_stop() }, "the thread ended in another way");
        Remains {
            moved: self.moved(),
            // SAFETY: the thread has ended.
            holds_an_edge: unsafe { *self.job.event.get() }.events != 0,
            bytes: self.bytes,
        }
    }
}
