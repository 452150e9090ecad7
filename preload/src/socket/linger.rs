//! Linux resets a connection whose last holder leaves bytes unread, however it ends. The kernel does
//! not know of ring bytes, so `SO_LINGER` is set to zero while any are left over. A time in that
//! option is the only thing that makes `close` wait for a NIC.

use rsocket_core::engine::wait::settle::settle;

use super::{Path, Socket, State};
use crate::fd::private;
use crate::runtime::clock::{self, Nanos, SECOND};
use crate::runtime::signals::Shield;
use crate::sys::tcp::{self, Linger};

impl Socket {
    /// Waits for the NIC as long as `SO_LINGER` asks. Call this after the last `close`, with no lock held.
    pub(super) fn linger(&self) {
        let Some(end) = self.lock().linger else {
            return;
        };
        let shield = Shield::raise();
        settle(|| !self.lock().is_closing() || shield.is_signalled() || clock::now() >= end);
        let mut state = self.lock();
        state.linger = None;
        if state.is_closing() || state.holds > 0 {
            return;
        }
        // The kernel lingers in turn, for the bytes on TCP.
        let ghost = state.close_ghost();
        drop((state, shield));
        ghost.into_iter().for_each(private::close_as_the_programs);
    }
}

impl State {
    /// Call this as the last `close` leaves work to the service thread.
    pub(super) fn note_linger(&mut self) {
        if let Ok([1, seconds]) =
            tcp::option::<Linger>(self.fd(), libc::SOL_SOCKET, libc::SO_LINGER)
            && seconds != 0
        {
            self.linger = Some(clock::now() + Nanos::from(seconds as u32) * SECOND);
        }
    }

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
