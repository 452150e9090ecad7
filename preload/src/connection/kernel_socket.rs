//! What a connection asks of the kernel's TCP socket, as a trait that a test can fake. No call here waits.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use rustix::event::PollFlags;
use rustix::io::Result;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

use crate::runtime::clock::Deadline;
use crate::runtime::kernel_poll::{events_of, poll_entry, poll_nowait};
use crate::sys::tcp::{self, Linger};
use crate::sys::{self, borrow};

/// The methods that have no comment are those of [`tcp`].
pub trait KernelSocket: Copy {
    /// The socket's `poll` events, and whether the peer has hung up `doorbell`, the fd by which it wakes us.
    fn poll(self, doorbell: Option<RawFd>) -> (PollFlags, bool);
    /// `recv`, with `MSG_DONTWAIT`.
    fn receive(self, into: &mut [u8], flags: RecvFlags) -> Result<usize>;
    /// `sendmsg`, with `MSG_DONTWAIT`.
    fn send(self, parts: &[IoSlice<'_>], flags: SendFlags) -> Result<usize>;
    /// `shutdown`, which fails only if the connection has ended.
    fn shutdown(self, how: Shutdown);
    /// Reads and clears `SO_ERROR`.
    fn take_error(self) -> Result<()>;
    fn reset(self);
    fn push(self);
    fn queued(self) -> usize;
    fn is_at_urgent_mark(self) -> bool;
    fn read_so_far(self) -> Result<Option<RangeInclusive<u64>>>;
    fn written(self) -> Result<u64>;
    fn sequence_used(self) -> Option<u64>;
    fn has_shut_writing(self) -> bool;
    fn addresses(self) -> Option<(SocketAddr, SocketAddr)>;
    /// `SO_LINGER`.
    fn linger(self) -> Linger;
    fn swap_linger(self, linger: Linger) -> Linger;
    /// Turns `SO_OOBINLINE` on. Returns false if it was on already.
    fn force_oob_inline(self) -> bool;
    fn clear_oob_inline(self);
    /// `O_NONBLOCK`.
    fn is_nonblocking(self) -> bool;
    /// `SO_RCVTIMEO` or `SO_SNDTIMEO`.
    fn timeout(self, direction: Timeout) -> Deadline;
}

/// One of the program's fds. Calls on -1 fail with `EBADF`.
#[derive(Clone, Copy)]
pub struct TcpFd(pub RawFd);

/// Implements methods by calling the function of the same name in [`tcp`].
macro_rules! forward_to_tcp {
    ($(fn $name:ident($($argument:ident: $type:ty)?) $(-> $result:ty)?;)*) => {
        $(fn $name(self, $($argument: $type)?) $(-> $result)? {
            tcp::$name(self.0, $($argument)?)
        })*
    };
}

impl KernelSocket for TcpFd {
    forward_to_tcp! {
        fn reset();
        fn push();
        fn queued() -> usize;
        fn is_at_urgent_mark() -> bool;
        fn read_so_far() -> Result<Option<RangeInclusive<u64>>>;
        fn written() -> Result<u64>;
        fn sequence_used() -> Option<u64>;
        fn has_shut_writing() -> bool;
        fn addresses() -> Option<(SocketAddr, SocketAddr)>;
        fn swap_linger(linger: Linger) -> Linger;
    }

    fn poll(self, doorbell: Option<RawFd>) -> (PollFlags, bool) {
        let interest = PollFlags::IN | PollFlags::OUT | PollFlags::PRI | PollFlags::RDHUP;
        let doorbell = poll_entry(doorbell.unwrap_or(-1), PollFlags::RDHUP);
        let mut fds = [poll_entry(self.0, interest), doorbell];
        // A `poll` of two fds needs no memory, and so cannot fail.
        let _ = poll_nowait(&mut fds);
        (events_of(&fds[0]), fds[1].revents != 0)
    }

    fn receive(self, into: &mut [u8], flags: RecvFlags) -> Result<usize> {
        net::recv(borrow(self.0), into, flags | RecvFlags::DONTWAIT).map(|(len, _)| len)
    }

    fn send(self, parts: &[IoSlice<'_>], flags: SendFlags) -> Result<usize> {
        let control = &mut SendAncillaryBuffer::default();
        net::sendmsg(borrow(self.0), parts, control, flags | SendFlags::DONTWAIT)
    }

    fn shutdown(self, how: Shutdown) {
        let _ = net::shutdown(borrow(self.0), how);
    }

    fn take_error(self) -> Result<()> {
        sockopt::socket_error(borrow(self.0))?
    }

    fn linger(self) -> Linger {
        tcp::option(self.0, libc::SOL_SOCKET, libc::SO_LINGER).unwrap_or(tcp::NO_LINGER)
    }

    fn force_oob_inline(self) -> bool {
        let fd = borrow(self.0);
        sockopt::socket_oobinline(fd) == Ok(false)
            && sockopt::set_socket_oobinline(fd, true).is_ok()
    }

    fn clear_oob_inline(self) {
        let _ = sockopt::set_socket_oobinline(borrow(self.0), false);
    }

    fn is_nonblocking(self) -> bool {
        sys::is_nonblocking(self.0)
    }

    fn timeout(self, direction: Timeout) -> Deadline {
        let timeout = sockopt::socket_timeout(borrow(self.0), direction);
        Deadline::from_duration(timeout.ok().flatten())
    }
}

/// The file flags and socket options that each blocking call needs, read from the kernel only once.
/// Another process could change them, so a cache is kept only while the socket has no other holder.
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
        let cached = &mut self.nonblocking;
        *cached.get_or_insert_with(|| socket.is_nonblocking())
    }

    pub fn timeout(&mut self, socket: impl KernelSocket, direction: Timeout) -> Deadline {
        let cached = match direction {
            Timeout::Recv => &mut self.receive_timeout,
            Timeout::Send => &mut self.send_timeout,
        };
        *cached.get_or_insert_with(|| socket.timeout(direction))
    }
}
