//! Steps that concern the state of one end.

use crate::connection::SOON;
use libc::{EPOLLERR, EPOLLHUP, SO_LINGER, SOL_SOCKET, c_int, linger};
use rsocket_tests::sys::{Fd, WaitCall};
use rsocket_tests::wait_until;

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
        assert_eq!(
            WaitCall::Poll.wait_for(self, 0, SOON),
            Ok(EPOLLERR | EPOLLHUP)
        );
    }
}
