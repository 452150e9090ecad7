//! Keeps the [fd table](crate::registry::table) in step with the kernel's, as the program makes,
//! copies and closes fds.

use std::os::fd::RawFd;

use rsocket_intercept::uring::SubmissionQueue;
use rustix::io::{Result, fcntl_getfd};
use rustix::net::sockopt::socket_acceptconn;

use super::all_sockets::{self, Launch};
use crate::connection::{KernelSocket, TcpFd, closing};
use crate::epoll::sets;
use crate::fd::{FdMap, ObjectRef, tags};
use crate::registry::table::{self, LISTENERS, QUEUES, SETS, SOCKETS, TABLE};
use crate::registry::{
    EpollSet, Listener, ListenerState, LockedSocket, NativeModeSocket, Socket, TcpSocket, holding,
};
use crate::runtime::clock::Nanos;
use crate::runtime::lock::LockGuard;
use crate::runtime::log::Level;
use crate::runtime::{config, heap, process, sandbox, stack};
use crate::share::holders::fork_tree::LockGap;
use crate::socket::control;
use crate::stats::board;
use crate::stats::reason::{InheritedReason, Reason};
use crate::stats::record::log_about;
use crate::sys::{errno, proc};
use crate::{budget, sys};

const ALL_TAGS: u32 = tags::TRACKED | tags::RING | tags::NATIVE | tags::UPGRADED;

/// Whether `fd` is *private*: one of the library's own, which to the program is not open.
#[inline]
pub fn is_private(fd: RawFd) -> bool {
    let is_tagged = || tags::get(fd) & tags::PRIVATE != 0;
    is_tagged() && {
        board::verify();
        is_tagged()
    }
}

#[inline]
fn is_tracked(fd: RawFd) -> bool {
    tags::get(fd) & tags::TRACKED != 0
}

/// Locks the fd table, unless it belongs to another process, as it does in a `vfork` child.
fn lock_to_change(fd: RawFd) -> Option<LockGuard<'static, ()>> {
    let may_change = match is_tracked(fd) {
        true => process::check_is_owner(),
        false => process::may_track_fds(),
    };
    may_change.then(|| TABLE.lock())
}

/// As [`lock_to_change`], for an fd that the kernel has just made. Any entry that the fd still has is for a
/// file that was closed past the hooks, and is removed.
fn lock_for_new(fd: RawFd) -> Option<LockGuard<'static, ()>> {
    lock_to_change(fd).inspect(|_| drop(remove(fd, false, |_| ())))
}

fn insert<T: Send + Sync>(map: &FdMap<T>, fd: RawFd, object: ObjectRef<T>, tags: u32) -> bool {
    let is_inserted = map.insert(fd, object);
    if is_inserted {
        tags::set(fd, tags);
    }
    is_inserted
}

/// What remains to be done once the kernel has closed a socket's fd. Drop it then, with no lock held.
pub struct CloseGuard {
    socket: ObjectRef<Socket>,
    /// Closing one of a shared socket's several fds drops this process's record lock on it.
    gap: Option<LockGap>,
    linger_until: Option<Nanos>,
}

impl CloseGuard {
    fn new(socket: &ObjectRef<Socket>, locked: &mut LockedSocket<'_>) -> Option<Self> {
        let has_lock = locked.with_connection(|connection| connection.host.holder_lock.is_some());
        let is_shared = has_lock && !locked.file().fds.is_empty();
        let linger_until = control::linger_deadline(locked);
        (is_shared || linger_until.is_some()).then(|| Self {
            socket: socket.clone(),
            gap: is_shared.then(LockGap::open),
            linger_until,
        })
    }
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        errno::kept(|| {
            let mut socket = self.socket.lock_and_take_proxy();
            socket.with_connection(holding::reacquire_holder_lock);
            self.gap = None;
            drop(socket);
            if let Some(until) = self.linger_until {
                control::linger(&self.socket, until);
            }
        });
    }
}

/// Removes `fd` from the table, whose lock the caller holds. No other call on `fd` can go on during
/// `meanwhile`, which is told whether the kernel's `close` should wait until the locks are dropped: that is
/// safe on plain TCP, and the `close` may take long.
fn remove(fd: RawFd, is_valid: bool, meanwhile: impl FnOnce(bool)) -> Option<CloseGuard> {
    let mut guard = None;
    if let Some(socket) = SOCKETS.remove(fd) {
        let mut locked = socket.lock_and_take_proxy();
        let had_ring = locked.reads_ring();
        locked.remove_fd(fd, is_valid);
        guard = CloseGuard::new(&socket, &mut locked);
        let is_over = locked.with_connection(|connection| {
            connection.life().is_closed() && !connection.is_leaving()
        });
        let lingers = || closing::linger_time(TcpFd(fd).linger()).is_some();
        meanwhile(is_over && (!had_ring || is_valid && lingers()));
    } else {
        LISTENERS.remove(fd).inspect(|old| old.lock().remove_fd(fd));
        SETS.remove(fd).inspect(|set| sets::remove_fd(set, fd));
        QUEUES.remove(fd);
        meanwhile(false);
    }
    tags::clear(fd, ALL_TAGS);
    guard
}

/// Call this before a libc function closes `fd` by itself: after that, the fd may name another file.
#[must_use]
pub fn untrack(fd: RawFd) -> Option<CloseGuard> {
    let _table = is_tracked(fd).then(|| lock_to_change(fd))??;
    remove(fd, true, |_| ())
}

/// Runs a system call that closes or replaces `fd`. Another thread's call on that fd comes wholly
/// before it or wholly after, and so cannot reach TCP past bytes that are on a ring.
pub fn close_with<T>(fd: RawFd, kernel: impl Fn() -> T) -> T {
    let Some(table) = is_tracked(fd).then(|| lock_to_change(fd)).flatten() else {
        return kernel();
    };
    let mut result = None;
    let _guard = remove(fd, true, |is_deferred| {
        result = (!is_deferred).then(&kernel)
    });
    drop(table);
    result.unwrap_or_else(kernel)
}

/// Runs a system call that makes `target` a copy of `fd`.
pub fn copy_with<T>(fd: RawFd, target: RawFd, kernel: impl Fn() -> Result<T>) -> Result<T> {
    if is_tracked(fd) && process::check_is_owner() {
        let objects = |fd| (table::socket(fd), table::listener(fd), table::set(fd));
        if objects(fd) == objects(target) && table::queue(fd).is_none() {
            let _guard = table::socket(fd)
                .and_then(|socket| CloseGuard::new(&socket, &mut socket.lock_and_take_proxy()));
            return kernel();
        }
        // Another thread may have looked `target` up as its old file, and be about to enter the kernel with
        // it. Nothing shows when such a call is over, so the socket must stay on TCP.
        if tags::get(fd) & (tags::NATIVE | tags::LISTENER) == 0
            && !sandbox::has_kill_filter()
            && fcntl_getfd(sys::borrow(target)).is_ok()
            && proc::has_other_threads()
        {
            let feature = "dup2 onto a descriptor that other threads may be using";
            leave_hooks(fd, Reason::Feature(feature));
        }
    }
    close_with(target, kernel).inspect(|_| track_copy(fd, target))
}

/// Records that the kernel has just made `fd`, a TCP socket. `reason` is [`Reason::NotBusy`] if it may upgrade.
pub fn track_tcp(fd: RawFd, reason: Reason) {
    if sandbox::has_kill_filter() {
        return note_other(fd);
    }
    if process::may_track_fds() && (heap::check_exhausted() || !budget::has_memory_for_socket(fd)) {
        let message = format_args!("on TCP, because {}", Reason::Budget("memory"));
        log_about(fd, None, Level::Warn, message);
        board::note_memory_is_short();
        return note_other(fd);
    }
    let reason = match Reason::check_coverage() {
        Err(blind_spot) if !reason.is_permanent() => blind_spot,
        _ => reason,
    };
    track_socket(fd, Socket::Tcp(TcpSocket::new(fd, reason)), tags::SOCKET);
}

/// Records that the kernel has just made `fd`, an unconnected TCP socket that holds the fd for a native one.
pub fn track_native(fd: RawFd, socket: NativeModeSocket) {
    let tags = tags::SOCKET | tags::RING | tags::NATIVE;
    track_socket(fd, Socket::Native(socket), tags);
    table::with_native(fd, |native| native.lock().update(|_| ()));
}

fn track_socket(fd: RawFd, socket: Socket, tags: u32) {
    if let Some(_table) = lock_for_new(fd) {
        insert(&SOCKETS, fd, SOCKETS.create(socket), tags);
    }
    board::recover(|| {
        table::all_sockets()
            .iter()
            .for_each(|socket| socket.lock_and_take_proxy().renew_stats());
        table::each_listener(|listener| listener.renew_stats());
    });
}

/// The listener that `fd` names, if it listens. A tracked TCP socket becomes one here. Any other was
/// inherited, and `is_tcp` is asked about it, once.
pub fn track_listener(fd: RawFd, is_tcp: impl FnOnce() -> bool) -> Option<ObjectRef<Listener>> {
    if let Some(listener) = table::listener(fd) {
        return Some(listener);
    } else if !config::is_on() || sandbox::has_kill_filter() || heap::check_exhausted() {
        return None;
    }
    let _table = lock_to_change(fd)?;
    let (mut fds, mut reason) = (vec![fd], InheritedReason::default());
    if let Some(listener) = LISTENERS.get(fd) {
        return Some(listener);
    } else if socket_acceptconn(sys::borrow(fd)) != Ok(true) {
        return None;
    } else if let Some(socket) = SOCKETS.get(fd) {
        let connection = socket.tcp()?.lock();
        fds = connection.host.file.fds.clone();
        reason = connection.inherited_reason.clone();
    } else if !is_tcp() {
        reason.note(&Reason::NotTcp);
    }
    let listener = LISTENERS.create(Listener::new(ListenerState::new(fds.clone(), reason)));
    for fd in fds {
        drop(remove(fd, false, |_| ()));
        insert(&LISTENERS, fd, listener.clone(), tags::LISTENER);
    }
    Some(listener)
}

/// Tracks a listener or a native socket afresh under all its `fds`, as a TCP socket.
pub fn retrack_as_tcp(fds: &[RawFd], reason: Reason) {
    if let Some((&first, copies)) = fds.split_first() {
        copies.iter().copied().for_each(note_other);
        track_tcp(first, reason);
        copies.iter().for_each(|&copy| track_copy(first, copy));
    }
}

/// Records that the kernel has just made `fd`, which is of no interest to us.
pub fn note_other(fd: RawFd) {
    if is_tracked(fd) {
        lock_for_new(fd);
    }
}

pub fn track_set(fd: RawFd) {
    if let Some(_table) = lock_for_new(fd)
        // Under a filter that kills, a set is tracked only while some ring has unread bytes, which the kernel
        // cannot report.
        && (!sandbox::has_kill_filter() || tags::fds_with(tags::RING).next().is_some())
        && !heap::check_exhausted()
    {
        insert(&SETS, fd, SETS.create(EpollSet::new(fd)), tags::EPOLL_SET);
    }
}

pub fn track_queue(fd: RawFd, queue: SubmissionQueue) {
    if let Some(_table) = lock_for_new(fd) {
        insert(&QUEUES, fd, QUEUES.create(queue), tags::IO_URING);
    }
}

/// Records that the kernel has just made `copy` a copy of `fd`.
pub fn track_copy(fd: RawFd, copy: RawFd) {
    if !is_tracked(fd) && !is_tracked(copy) {
        return;
    }
    let table = process::check_is_owner().then(|| lock_for_new(copy));
    let Some(_table) = table.flatten() else {
        // A `vfork` child is arranging fds for the program that it will start.
        let socket = table::socket_in_table(fd).map(|socket| (copy, socket));
        all_sockets::prepare_for_exec(socket.into_iter().collect(), Launch::Child);
        return prepare_set_for_exec(fd, copy);
    };
    if let Some(socket) = SOCKETS.get(fd) {
        let tags = tags::SOCKET | tags::get(fd) & tags::NATIVE;
        let is_inserted = insert(&SOCKETS, copy, socket.clone(), tags);
        let mut socket = socket.lock_and_take_proxy();
        match is_inserted {
            true => socket.add_fd(copy),
            false => socket.leave_hooks(Reason::UnseenCalls),
        }
    } else if let Some(listener) = LISTENERS.get(fd)
        && insert(&LISTENERS, copy, listener.clone(), tags::LISTENER)
    {
        listener.lock().fds.push(copy);
    } else if let Some(set) = SETS.get(fd)
        && insert(&SETS, copy, set.clone(), tags::EPOLL_SET)
    {
        set.kernel.lock_members().fds.push(copy);
    } else if let Some(queue) = QUEUES.get(fd) {
        insert(&QUEUES, copy, queue, tags::IO_URING);
    }
}

/// Prepares the epoll set that `fd` names, if any, for a new program that will inherit it as `inherited_as`.
pub fn prepare_set_for_exec(fd: RawFd, inherited_as: RawFd) {
    table::set_in_table(fd).inspect(|set| sets::prepare_for_exec(&set.kernel, inherited_as, false));
}

/// Makes the socket or epoll set that `fd` names, if any, safe for calls that no hook sees.
pub fn leave_hooks(fd: RawFd, reason: Reason) {
    if is_tracked(fd) {
        stack::run(|| {
            table::listener(fd).inspect(|listener| listener.lock().leave_hooks(&reason));
            table::set(fd).inspect(|set| sets::leave_hooks(&set.kernel));
            table::socket(fd).inspect(|socket| socket.lock_and_take_proxy().leave_hooks(reason));
        });
    }
}

/// Empties the table, and returns its lock. Calls that are under way keep what they have.
pub fn forget_all() -> LockGuard<'static, ()> {
    let table = TABLE.lock();
    for fd in tags::fds_with(tags::TRACKED) {
        // A socket with ring bytes stays, and so does a set with members: only our own waits can hide the
        // library's entries in it from the program.
        if tags::get(fd) & tags::RING == 0
            && SETS.get(fd).is_none_or(|set| !set.kernel.has_members())
        {
            if let Some(socket) = SOCKETS.remove(fd).as_deref().and_then(Socket::tcp) {
                closing::end_stats(&mut socket.lock());
            }
            LISTENERS.remove(fd).inspect(|old| old.lock().end_stats());
            SETS.remove(fd);
            QUEUES.remove(fd);
            tags::clear(fd, ALL_TAGS);
        }
    }
    table
}
