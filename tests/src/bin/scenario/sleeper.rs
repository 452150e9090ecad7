//! Threads that are known to be asleep in a call before the scenario's next step.

use crate::connection::{FOREVER, Steps};
use libc::{EPOLLIN, EPOLLRDHUP, MSG_PEEK, c_int, pid_t};
use rsocket_tests::sys::process::thread_id;
use rsocket_tests::sys::{Fd, Result, WaitCall};
use rsocket_tests::wait_until;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{fs, thread};

pub fn wait_until_asleep(thread: pid_t) {
    wait_until("the thread sleeps", || {
        let status = fs::read_to_string(format!("/proc/self/task/{thread}/status"));
        status
            .expect("the call returned instead of sleeping")
            .contains("State:\tS")
    });
}

/// Runs `call` in a thread and, once that sleeps, runs `wake` with its id. Returns the result.
pub fn while_asleep<T: Send>(call: impl FnOnce() -> T + Send, wake: impl FnOnce(pid_t)) -> T {
    let id = AtomicI32::new(0);
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| {
            id.store(thread_id(), Ordering::Relaxed);
            call()
        });
        wait_until("the thread starts", || id.load(Ordering::Relaxed) != 0);
        wait_until_asleep(id.load(Ordering::Relaxed));
        wake(id.load(Ordering::Relaxed));
        sleeper.join().expect("the sleeping thread")
    })
}

/// A way to block until a socket has input.
#[derive(Clone, Copy, Debug)]
pub enum Block {
    InRecv,
    In(WaitCall),
}

impl Block {
    pub const EACH_KIND: [Self; 4] = [
        Self::InRecv,
        Self::In(WaitCall::Poll),
        Self::In(WaitCall::Select),
        Self::In(WaitCall::EpollWait),
    ];

    /// Consumes nothing. A `recv` that succeeds is reported as `EPOLLIN`.
    pub fn until_input(self, socket: &Fd) -> Result<c_int> {
        match self {
            Self::InRecv => socket.recv_text(1, MSG_PEEK).map(|_| EPOLLIN),
            Self::In(call) => call.wait_for(socket, EPOLLIN | EPOLLRDHUP, FOREVER),
        }
    }

    /// As [`Self::until_input`], for a FIN or a reset. The kernel's `poll` takes no lock, so it can
    /// see one half done. This gives what it says afterwards.
    pub fn until_ending(self, socket: &Fd) -> Result<c_int> {
        let woken = self.until_input(socket)?;
        // This call does take the lock.
        socket.fionread()?;
        let settled = self.until_input(socket)?;
        assert!(woken != 0 && woken & !settled == 0, "woken by {woken:#x}");
        Ok(settled)
    }
}
