//! Linux resets a connection whose last holder leaves bytes unread, however it ends. The kernel does
//! not know of ring bytes, so `SO_LINGER` is set to zero while any are left over.

use super::{Path, State};
use crate::sys::tcp::{self, Linger};

impl State {
    /// Call this when bytes have been left over, and when the program has set the option.
    pub(super) fn reset_on_close_if_unread(&mut self) {
        if self.unread() == 0 {
            return;
        }
        let fd = self.fd();
        let swap = || tcp::swap_linger(fd, tcp::RESET_ON_CLOSE);
        match &mut self.path {
            Path::Draining(leftover) => {
                leftover.keep_linger(self.linger_at_exit.take().unwrap_or_else(swap))
            }
            _ => _ = self.linger_at_exit.get_or_insert_with(swap),
        }
    }

    /// The program's value, if the kernel has ours.
    pub fn own_linger(&mut self) -> Option<Linger> {
        match &mut self.path {
            Path::Draining(leftover) => leftover.linger(),
            _ => self.linger_at_exit,
        }
    }

    /// Call this once nothing is left over.
    pub(super) fn restore_linger(&mut self) {
        let kept = match &mut self.path {
            Path::Draining(leftover) => leftover.take_linger(),
            _ => None,
        };
        if let Some(linger) = kept.or(self.linger_at_exit.take()) {
            tcp::swap_linger(self.fd(), linger);
        }
    }
}
