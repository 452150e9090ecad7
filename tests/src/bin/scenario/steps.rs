//! Small checks and waits on the state of one end of a connection, which several scenarios share.

use libc::{EPOLLERR, EPOLLHUP, EPOLLRDHUP, SO_LINGER, SOL_SOCKET, c_int, linger};
use rsocket_tests::sys::{Fd, WaitCall};
use rsocket_tests::wait_until;

use crate::connection::SOON;

pub trait MoreSteps {
    /// With no seconds, `close` resets the connection.
    fn set_linger(&self, seconds: c_int);
    fn await_unread(&self, length: usize);
    /// Waits for a reset without consuming its error.
    fn await_reset(&self);
}

impl MoreSteps for Fd {
    fn set_linger(&self, seconds: c_int) {
        let value = linger {
            l_onoff: 1,
            l_linger: seconds,
        };
        self.setsockopt(SOL_SOCKET, SO_LINGER, value)
            .expect("SO_LINGER");
    }

    #[track_caller]
    fn await_unread(&self, length: usize) {
        wait_until("the bytes arrive", || self.fionread() == Ok(length));
    }

    #[track_caller]
    fn await_reset(&self) {
        let first = WaitCall::Poll.wait_for(self, 0, SOON).expect("poll");
        assert_ne!(first & EPOLLERR, 0, "no reset came: {first:#x}");
        // The kernel's `poll` takes no lock, so it can see a reset that is half done.
        wait_until("the reset is complete", || {
            WaitCall::Poll.wait_for(self, EPOLLRDHUP, 0) == Ok(EPOLLERR | EPOLLHUP | EPOLLRDHUP)
        });
    }
}
