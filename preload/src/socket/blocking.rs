//! How signals, time-outs and cancellation end a blocking read or write, which Linux treats alike.

use libc::c_int;
use rustix::io::{Errno, Result};

use crate::connection::Calls;
use crate::registry::{Locked, TcpConnection, TcpSocket};
use crate::runtime::clock::{self, Deadline, Nanos};
use crate::runtime::local::Local;
use crate::runtime::signals::{SignalGuard, call};
use crate::sys;

/// Decides how long a wait polls before it sleeps.
pub type Spin = rsocket_core::engine::wait::spin::Spin<Local>;

/// How long a call that has `moved` bytes may go on waiting, or the error that ends it.
pub fn time_left(
    signal_guard: &SignalGuard,
    deadline: &mut Deadline,
    moved: usize,
) -> Result<Option<Nanos>> {
    if signal_guard.is_signalled() {
        let restarts = moved == 0 && *deadline == Deadline::Never && signal_guard.may_restart();
        return Err(match restarts {
            true => call::request_restart(),
            false => Errno::INTR,
        });
    }
    match deadline.left() {
        Some(0) => Err(Errno::AGAIN),
        left => Ok(left),
    }
}

/// Fails a write as the kernel does after a shutdown.
pub fn broken_pipe(flags: c_int) -> Result<usize> {
    if flags & libc::MSG_NOSIGNAL == 0 {
        sys::thread::raise(libc::SIGPIPE);
    }
    Err(Errno::PIPE)
}

/// Cuts a sleep's timeout so that it ends by the time `timer`.
#[inline]
pub fn shorten(timeout: Option<Nanos>, timer: Option<Nanos>) -> Option<Nanos> {
    let left = timer.map(|timer| timer.saturating_sub(clock::now()));
    timeout.into_iter().chain(left).min()
}

/// Makes the program's own call with no lock held, then locks the connection and takes one off
/// `count`. That happens when cancellation unwinds out of the call, too.
pub fn call_kernel<T>(
    socket: &TcpSocket,
    kernel: impl FnOnce() -> T,
    count: fn(&mut Calls) -> &mut u32,
) -> (T, Locked<'_, TcpConnection>) {
    struct Caller<'a>(&'a TcpSocket, fn(&mut Calls) -> &mut u32);
    impl<'a> Caller<'a> {
        fn count_out(&self) -> Locked<'a, TcpConnection> {
            let mut connection = self.0.lock_and_take_proxy();
            // The count is zero already if a signal handler forked during the call.
            let count = (self.1)(&mut connection.calls);
            *count = count.saturating_sub(1);
            connection
        }
    }
    impl Drop for Caller<'_> {
        fn drop(&mut self) {
            self.count_out();
        }
    }
    let caller = Caller(socket, count);
    let result = kernel();
    (result, std::mem::ManuallyDrop::new(caller).count_out())
}
