//! Socket options that we set against the program's values, since the kernel does not know of the
//! bytes on our *ring*, the shared buffer that the peer writes to in place of TCP.
//!
//! - Linux resets a connection whose last holder leaves bytes unread, however that holder ends. So
//!   `SO_LINGER` is zero while ring bytes are left over.
//! - When a second urgent byte arrives, Linux drops the first if that is the next byte to be read,
//!   and would wrongly do so behind unread ring bytes. `SO_OOBINLINE` prevents it, from the offer of
//!   the ring until its last byte has been read. The kernel then drops too few, so the sender
//!   announces its urgent bytes, and a reader that had nothing unread drops them itself.

use rsocket_core::engine::Stream;
use rustix::net::RecvFlags;

use crate::connection::kernel_socket::KernelSocket;
use crate::sys::tcp::{Linger, RESET_ON_CLOSE};

#[derive(Clone, Copy, Default)]
pub struct Overrides {
    /// The program's `SO_LINGER`, while the kernel has ours.
    pub own_linger: Option<Linger>,
    /// `SO_OOBINLINE` is on in the kernel, and off for the program.
    pub is_oob_inline_forced: bool,
}

impl Overrides {
    pub fn force_reset_on_close(&mut self, socket: impl KernelSocket) {
        (self.own_linger).get_or_insert_with(|| socket.swap_linger(RESET_ON_CLOSE));
    }

    pub fn force_oob_inline(&mut self, socket: impl KernelSocket) {
        self.is_oob_inline_forced = socket.force_oob_inline();
    }

    /// Gives the program its own values back.
    pub fn restore(&mut self, socket: impl KernelSocket) {
        if let Some(linger) = self.own_linger.take() {
            socket.swap_linger(linger);
        }
        self.restore_oob_inline(socket);
    }

    pub fn restore_oob_inline(&mut self, socket: impl KernelSocket) {
        if std::mem::take(&mut self.is_oob_inline_forced) {
            socket.clear_oob_inline();
        }
    }

    /// As [`Self::restore_oob_inline`], after dropping the urgent bytes that the kernel would have.
    pub fn drop_urgent_bytes(&mut self, socket: impl KernelSocket, stream: &Stream) {
        let forced = |_: &_| self.is_oob_inline_forced;
        for _ in (0..stream.inbound().urgent_bytes_next()).take_while(forced) {
            let is_superseded = socket.queued() > 0 && !socket.is_at_urgent_mark();
            if !is_superseded || socket.receive(&mut [0], RecvFlags::empty()).is_err() {
                break;
            }
        }
        self.restore_oob_inline(socket);
    }
}
