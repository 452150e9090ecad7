//! A socket that carries data, as `poll`, epoll and the fd table see it: either a TCP connection that may
//! have shared rings beside it, or a *native* one, which has only the rings.

use std::os::fd::RawFd;

use rustix::event::PollFlags;

use super::locked::Locked;
use super::native::{NativeModeSocket, NativeState};
use super::open_file::OpenFile;
use super::os::TcpConnection;
use super::tcp_socket::{self, TcpSocket};
use super::{holding, proxy};
use crate::connection::{OptionCache, ReceiveRequest, Waiter};
use crate::registration::Registrations;
use crate::runtime::clock::Nanos;
use crate::stats::reason::Reason;

// Nearly all are of the larger kind, and a box would cost each call a load.
#[allow(clippy::large_enum_variant)]
pub enum Socket {
    Tcp(TcpSocket),
    Native(NativeModeSocket),
}

#[derive(Clone, Copy)]
pub enum SocketRef<'a> {
    Tcp(&'a TcpSocket),
    Native(&'a NativeModeSocket),
}

pub enum LockedSocket<'a> {
    Tcp(Locked<'a, TcpConnection>),
    Native(Locked<'a, Box<NativeState>>),
}

impl Socket {
    #[inline(always)]
    pub fn as_ref(&self) -> SocketRef<'_> {
        match self {
            Self::Tcp(socket) => SocketRef::Tcp(socket),
            Self::Native(socket) => SocketRef::Native(socket),
        }
    }

    #[inline(always)]
    pub fn tcp(&self) -> Option<&TcpSocket> {
        match self {
            Self::Tcp(socket) => Some(socket),
            Self::Native(_) => None,
        }
    }

    pub fn native(&self) -> Option<&NativeModeSocket> {
        match self {
            Self::Tcp(_) => None,
            Self::Native(socket) => Some(socket),
        }
    }

    /// See [`TcpSocket::lock_and_take_proxy`].
    #[inline(always)]
    pub fn lock_and_take_proxy(&self) -> LockedSocket<'_> {
        self.as_ref().lock_and_take_proxy()
    }

    /// Call this before a system call on the socket that only the kernel sees.
    pub fn take_proxy(&self) {
        drop(self.lock_and_take_proxy());
    }

    /// Call this in a forked child.
    pub fn leave_parent(&self) {
        match self {
            Self::Tcp(socket) => socket.leave_parent(),
            Self::Native(socket) => socket.lock().leave_parent(),
        }
    }
}

impl<'a> SocketRef<'a> {
    #[inline(always)]
    pub fn lock_and_take_proxy(self) -> LockedSocket<'a> {
        match self {
            Self::Tcp(socket) => LockedSocket::Tcp(socket.lock_and_take_proxy()),
            Self::Native(socket) => LockedSocket::Native(socket.lock()),
        }
    }
}

/// Calls a method that both kinds have. [`TcpConnection`] documents each.
macro_rules! either {
    ($socket:expr, $state:ident => $call:expr) => {
        match $socket {
            LockedSocket::Tcp($state) => $call,
            LockedSocket::Native($state) => $call,
        }
    };
}

/// Defines methods that only call the one of the same name, through [`either`].
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty)?) $(-> $result:ty)?;)*) => {
        $(pub fn $name(&mut self, $($argument: $type)?) $(-> $result)? {
            either!(self, state => state.$name($($argument)?))
        })*
    };
}

impl LockedSocket<'_> {
    /// For the steps that only TCP under the rings makes necessary.
    #[inline]
    pub fn connection(&mut self) -> Option<&mut TcpConnection> {
        match self {
            Self::Tcp(connection) => Some(connection),
            Self::Native(_) => None,
        }
    }

    /// Runs a step on the TCP connection. A native socket skips it, and gives the default.
    #[inline]
    pub fn with_connection<T: Default>(&mut self, step: impl FnOnce(&mut TcpConnection) -> T) -> T {
        self.connection().map_or_else(T::default, step)
    }

    #[inline]
    pub fn file(&mut self) -> &mut OpenFile {
        match self {
            Self::Tcp(connection) => &mut connection.host.file,
            Self::Native(native) => &mut native.file,
        }
    }

    #[inline]
    pub fn registrations(&mut self) -> &mut Registrations {
        &mut self.file().registrations
    }

    /// Whether the kernel's socket reports events of its own. Behind a native one it reports only a hang-up.
    #[inline]
    pub fn has_kernel_events(&self) -> bool {
        matches!(self, Self::Tcp(_))
    }

    /// Polls the socket, and gives its events with `POLLRDNORM` and `POLLWRNORM`.
    #[inline]
    pub fn readiness(&mut self) -> PollFlags {
        let mut events = either!(self, state => state.readiness());
        events.set(PollFlags::RDNORM, events.contains(PollFlags::IN));
        events.set(PollFlags::WRNORM, events.contains(PollFlags::OUT));
        events
    }

    /// Whether [`Self::readiness`] makes no system call, so that spinning on it is cheap.
    #[inline]
    pub fn is_worth_spinning_on(&self) -> bool {
        match self {
            Self::Tcp(connection) => connection.is_tcp_idle(),
            Self::Native(native) => native.socket.is_open(),
        }
    }

    #[inline]
    pub fn reads_ring(&self) -> bool {
        match self {
            Self::Tcp(connection) => connection.reads_ring(),
            Self::Native(_) => true,
        }
    }

    #[inline]
    pub fn send_blocked_until(&mut self) -> Option<Nanos> {
        self.connection()?.send_blocked_until()
    }

    pub fn invalidate_kernel_state(&mut self) {
        self.with_connection(TcpConnection::invalidate_kernel_state);
    }

    #[inline]
    pub fn ring_received(&self) -> u64 {
        either!(self, state => state.ring_received())
    }

    forward! {
        fn poll_queued_bytes() -> usize;
        fn copy_available(request: &mut ReceiveRequest<'_>);
        fn note_doorbell();
        fn arm() -> bool;
        fn begin_sleep(for_input: bool) -> Option<Waiter>;
        fn end_sleep(waiter: &Waiter);
        fn fall_back(reason: Reason);
    }

    pub fn with_options<T>(&mut self, work: impl FnOnce(&mut OptionCache) -> T) -> T {
        either!(self, state => state.with_options(|options, _| work(options)))
    }

    pub fn doorbell(&self) -> Option<RawFd> {
        either!(self, state => state.doorbell())
    }

    /// Asks for a new statistics record, if the socket has had one and the status board has come or gone since.
    pub fn renew_stats(&mut self) {
        either!(self, state => if state.stats.is_outdated() {
            state.start_stats();
        });
    }

    /// See [`proxy::leave_hooks`].
    pub fn leave_hooks(&mut self, reason: Reason) {
        match self {
            Self::Tcp(connection) => proxy::leave_hooks(connection, reason),
            Self::Native(native) => native.fall_back(reason),
        }
    }

    /// Records that the program has made `copy` another fd for the socket.
    pub fn add_fd(&mut self, copy: RawFd) {
        match self {
            Self::Tcp(connection) => tcp_socket::add_fd(connection, copy),
            Self::Native(native) => native.add_fd(copy),
        }
    }

    /// Forgets `fd`, which is about to be closed. If it is not `is_valid`, it was closed unseen.
    pub fn remove_fd(&mut self, fd: RawFd, is_valid: bool) {
        match self {
            Self::Tcp(connection) => tcp_socket::remove_fd(connection, fd, is_valid),
            Self::Native(native) => native.remove_fd(fd, is_valid),
        }
    }

    /// Returns whether the child must take a record lock on the socket.
    pub fn prepare_to_fork(&mut self) -> bool {
        match self {
            Self::Tcp(connection) => holding::prepare_to_fork(connection),
            Self::Native(native) => native.prepare_to_fork(),
        }
    }
}
