//! The file flags and socket options that each blocking call needs, read from the kernel only once.
//!
//! Another process could change them, so a cache is kept only while the socket has no other holder.

use rustix::net::sockopt::Timeout;

use super::kernel_socket::KernelSocket;
use crate::runtime::clock::Deadline;

#[derive(Default)]
pub struct OptionCache {
    nonblocking: Option<bool>,
    receive_timeout: Option<Deadline>,
    send_timeout: Option<Deadline>,
    /// `TCP_INQ`.
    pub reports_inq: Option<bool>,
}

impl OptionCache {
    #[inline]
    pub fn is_nonblocking(&mut self, socket: impl KernelSocket) -> bool {
        *self
            .nonblocking
            .get_or_insert_with(|| socket.is_nonblocking())
    }

    pub fn timeout(&mut self, socket: impl KernelSocket, direction: Timeout) -> Deadline {
        let cached = match direction {
            Timeout::Recv => &mut self.receive_timeout,
            Timeout::Send => &mut self.send_timeout,
        };
        *cached.get_or_insert_with(|| socket.timeout(direction))
    }
}
