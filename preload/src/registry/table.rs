//! Finds the socket, listener, epoll set or io_uring that one of the program's fds names.
//!
//! A look-up takes no lock. A `vfork` child shares this table but has its own fds, so once it has
//! changed those, only the functions that end in `_in_table` find anything for it.

use std::os::fd::RawFd;

use rsocket_intercept::uring::SubmissionQueue;

use super::epoll_set::EpollSet;
use super::listener::{Listener, ListenerState};
use super::native::NativeModeSocket;
use super::os::TcpConnection;
use super::socket::Socket;
use super::tcp_socket::TcpSocket;
use crate::fd::{FdMap, ObjectRef, tags};
use crate::runtime::lock::Lock;
use crate::runtime::process;

pub static SOCKETS: FdMap<Socket> = FdMap::new();
pub static LISTENERS: FdMap<Listener> = FdMap::new();
pub static SETS: FdMap<EpollSet> = FdMap::new();
pub static QUEUES: FdMap<SubmissionQueue> = FdMap::new();
/// Taken for every change to those four maps, so that none is half-changed at a `fork`.
pub static TABLE: Lock<()> = Lock::new(());

#[inline(always)]
fn look_up<T: Send + Sync>(map: &FdMap<T>, fd: RawFd, tag: u32) -> Option<ObjectRef<T>> {
    #[cold]
    fn await_change() {
        drop(TABLE.lock());
    }
    let found = map.get(fd).or_else(|| {
        // An fd that has its tag and no entry is in the middle of a `close`, which must end first.
        (tags::get(fd) & tag != 0 && !process::is_forking()).then(await_change)?;
        map.get(fd)
    })?;
    process::is_fd_table_valid().then_some(found)
}

#[inline(always)]
pub fn socket(fd: RawFd) -> Option<ObjectRef<Socket>> {
    look_up(&SOCKETS, fd, tags::SOCKET)
}

/// Runs `work` if `fd` names a native socket.
#[inline]
pub fn with_native<T>(fd: RawFd, work: impl FnOnce(&NativeModeSocket) -> T) -> Option<T> {
    let socket = (tags::get(fd) & tags::NATIVE != 0).then(|| socket(fd))??;
    socket.native().map(work)
}

#[inline]
pub fn listener(fd: RawFd) -> Option<ObjectRef<Listener>> {
    look_up(&LISTENERS, fd, tags::LISTENER)
}

#[inline(always)]
pub fn set(fd: RawFd) -> Option<ObjectRef<EpollSet>> {
    look_up(&SETS, fd, tags::EPOLL_SET)
}

pub fn queue(fd: RawFd) -> Option<ObjectRef<SubmissionQueue>> {
    QUEUES.get(fd).filter(|_| process::is_fd_table_valid())
}

#[inline(always)]
pub fn is_socket(fd: RawFd) -> bool {
    tags::get(fd) & tags::SOCKET != 0
}

#[inline]
pub fn socket_in_table(fd: RawFd) -> Option<ObjectRef<Socket>> {
    SOCKETS.get(fd).filter(|_| !process::is_forking())
}

pub fn set_in_table(fd: RawFd) -> Option<ObjectRef<EpollSet>> {
    SETS.get(fd).filter(|_| !process::is_forking())
}

/// Each object once, however many fds it has.
pub fn distinct<T>(objects: impl Iterator<Item = ObjectRef<T>>) -> Vec<ObjectRef<T>> {
    let mut objects: Vec<_> = objects.collect();
    objects.sort_unstable_by_key(ObjectRef::identity);
    objects.dedup();
    objects
}

pub fn all_sockets() -> Vec<ObjectRef<Socket>> {
    distinct(tags::fds_with(tags::SOCKET).filter_map(socket_in_table))
}

pub fn all_listeners() -> Vec<ObjectRef<Listener>> {
    distinct(tags::fds_with(tags::LISTENER).filter_map(|fd| LISTENERS.get(fd)))
}

pub fn all_sets() -> Vec<ObjectRef<EpollSet>> {
    distinct(tags::fds_with(tags::EPOLL_SET).filter_map(|fd| SETS.get(fd)))
}

/// Leaves out the native sockets, which have no TCP to fall back to.
pub fn tcp_only(sockets: &[ObjectRef<Socket>]) -> impl DoubleEndedIterator<Item = &TcpSocket> {
    sockets.iter().filter_map(|socket| socket.tcp())
}

/// Locks each TCP connection in turn, with any proxy socket in place.
pub fn each_connection(mut work: impl FnMut(&mut TcpConnection)) {
    for socket in tcp_only(&all_sockets()) {
        work(&mut socket.lock_and_take_proxy());
    }
}

pub fn each_listener(mut work: impl FnMut(&mut ListenerState)) {
    for listener in &all_listeners() {
        work(&mut listener.lock());
    }
}
