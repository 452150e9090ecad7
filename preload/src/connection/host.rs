//! [`Host`]: all that a connection needs from its process and the kernel, so that a test can fake it.
//!
//! The [parent module](super) defines the terms. `registry/host.rs` has the real implementation.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rsocket_cm::Address;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::kernel_socket::KernelSocket;
use crate::budget::{Cost, Reservation};
use crate::runtime::clock::Nanos;
use crate::runtime::service::TaskHandle;
use crate::stats::reason::{Hindrance, Reason};

/// The two ends of a TCP connection, as this one sees them.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub was_accepted: bool,
}

/// How to reach the peer's copy of the library.
pub enum Route {
    /// No process has accepted the far socket yet.
    Later,
    /// The peer is on this host, and runs as `user`. Both ends meet at the `rendezvous` address.
    SharedMemory { user: u32, rendezvous: Address },
    /// The service thread has started to look for the peer through a NIC.
    Nic(TaskHandle),
}

/// A proxy socket's unread bytes, or why they could not be kept.
pub type ProxyBytes = Result<Vec<u8>, Errno>;

/// One connection's surroundings: its fds, epoll registrations and other holders, and its process.
///
/// A method that fails with a [`Reason`] says why the connection must stay on TCP for now.
pub trait Host {
    type Socket: KernelSocket;
    /// Lets a holder ask a relay for the proxy socket, or for the real one.
    type Ticket: Copy;

    // The process.

    fn now() -> Nanos;
    /// The coarse clock, which is cheaper. One of its steps is called a *tick*.
    fn tick() -> Nanos;
    /// False in a `vfork` child, which must not close its parent's fds or command its NIC.
    fn owns_memory() -> bool;
    /// `RSOCKET_UPGRADE=eager`.
    fn upgrades_eagerly() -> bool;
    fn reserve(cost: Cost) -> Result<Reservation, Reason>;
    /// Fails unless there are fds to call the peer with, or to listen for it.
    fn check_spare_fds(will_listen: bool) -> Result<(), Reason>;
    /// Fails if a seccomp filter denies a call that the rings need. Unless `is_thorough`, an
    /// earlier pass is trusted.
    fn check_sandbox(is_thorough: bool) -> Result<(), Reason>;
    /// Drops a NIC's objects, at once or after a fork that is under way.
    fn defer_drop(objects: impl Send + 'static);

    // The kernel's socket.

    fn socket(&self) -> Self::Socket;
    /// For the log and the statistics. The fd is -1 once the socket is closed.
    fn fd(&self) -> RawFd;
    /// Keeps the socket open past its last `close`, under a private fd. Returns whether it could.
    fn open_keepalive_fd(&mut self) -> bool;
    fn close_keepalive_fd(&mut self);

    // The rendezvous.

    /// The checks that cost no system call, and so come before every step towards the peer.
    fn check_resources(&self) -> Result<(), Reason>;
    /// Moves the scan for inline system calls on. Fails until that has passed.
    fn continue_scan(&mut self) -> Result<(), Reason>;
    /// Whether a long call may be cut into pieces, between which the connection could upgrade.
    fn may_split_calls(&self) -> bool;
    fn route(&mut self, ends: Ends) -> Result<Route, Reason>;
    /// The last check, once the peer has been found.
    fn confirm_upgrade(&mut self, is_on_nic: bool) -> Result<(), Reason>;
    /// Has the service thread take the next step of a connection on a NIC.
    fn wake_service(&self);

    // Waiters and epoll registrations.

    /// Routes every wait on the socket through the hooks, unless one is in the kernel now.
    /// `rearmed` is a one-shot registration that the program is arming at this moment.
    fn claim_waits(&mut self, rearmed: Option<usize>) -> Result<(), Hindrance>;
    fn release_waits(&mut self);
    /// Replaces the program's entries in its epoll sets with ours, and adds the rings' doorbell.
    fn adopt_registrations(&mut self, doorbell: Option<RawFd>) -> Result<(), Errno>;
    fn restore_registrations(&mut self);
    /// Takes the socket out of every epoll set, though its file stays open.
    fn delete_registrations(&mut self, doorbell: Option<RawFd>);
    fn unregister_doorbell(&mut self, doorbell: Option<RawFd>);
    /// Has each epoll set poll the connection again, with an edge for `edges`.
    fn notify_sets(&mut self, edges: PollFlags);
    /// The last tick at which an epoll set polled the kernel's socket in this turn of its event loop.
    fn polled_by_set(&self, tick: Nanos) -> Option<Nanos>;

    // Other holders, and the relay.

    /// Keeps every other process that holds the socket on TCP.
    fn bar_other_holders(&self);
    /// Fails unless no other process holds the socket, and our record of its registrations is true.
    fn check_sole_holder(&mut self, is_proxied: bool) -> Result<(), Reason>;
    /// Fails if no relay could be started later, for bytes that leave the kernel now.
    fn check_relay(&self) -> Result<(), Reason>;
    /// Puts the real socket back in the proxy socket's place, and adopts the registrations if the
    /// proxy socket had unread bytes.
    fn recall_real_socket(&mut self, ticket: Self::Ticket) -> Result<ProxyBytes, Reason>;
    /// Resets the real socket, if the program's fds still name it.
    fn disconnect_real_socket(&self);
}
