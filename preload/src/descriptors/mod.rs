//! Which of the program's descriptors are TCP sockets, epoll sets and io_urings.

pub mod listing;
pub mod room;

use std::os::fd::RawFd;

pub use room::{close_range, surrender, with_room};
use rsocket_intercept::uring::SubmissionQueue;
use rustix::io::{Result, fcntl_getfd};

use crate::coverage;
use crate::epoll::Set;
use crate::fd::{Handle, Indexer, tags};
use crate::runtime::lock::{Guard, Lock};
use crate::runtime::log::{Level, log};
use crate::runtime::{heap, process};
use crate::socket::{self, Closing, Heir, Native, Socket, State};
use crate::stats::board;
use crate::stats::reason::Reason;
use crate::sys::{self, proc, sandbox, tcp};

const REPLACING: Reason = Reason::Feature("dup2 onto a descriptor that other threads may be using");

static SOCKETS: Indexer<Socket> = Indexer::new();
static SETS: Indexer<Set> = Indexer::new();
static QUEUES: Indexer<SubmissionQueue> = Indexer::new();
/// Taken for every change to the indexers, so that `fork` can hold them still.
pub static TABLE: Lock<()> = Lock::new(());

#[inline(always)]
pub fn socket(fd: RawFd) -> Option<Handle<Socket>> {
    let socket = SOCKETS
        .get(fd)
        .or_else(|| after_change(&SOCKETS, fd, tags::SOCKET))?;
    process::trusts_table().then_some(socket)
}

#[inline]
pub fn native_socket(fd: RawFd) -> Option<Handle<Socket>> {
    (tags::get(fd) & tags::NATIVE != 0).then(|| socket(fd))?
}

#[inline(always)]
pub fn set(fd: RawFd) -> Option<Handle<Set>> {
    let set = SETS
        .get(fd)
        .or_else(|| after_change(&SETS, fd, tags::EPOLL_SET))?;
    process::trusts_table().then_some(set)
}

/// A number that has its tag and no entry is in the middle of [`close_with`], which must end first.
#[inline(always)]
fn after_change<T: Send + Sync>(indexer: &Indexer<T>, fd: RawFd, tag: u32) -> Option<Handle<T>> {
    #[cold]
    fn wait() {
        drop(TABLE.lock());
    }
    (tags::get(fd) & tag != 0 && !process::is_forking()).then(wait)?;
    indexer.get(fd)
}

pub fn queue(fd: RawFd) -> Option<Handle<SubmissionQueue>> {
    QUEUES.get(fd).filter(|_| process::trusts_table())
}

#[inline(always)]
pub fn is_socket(fd: RawFd) -> bool {
    tags::get(fd) & tags::SOCKET != 0
}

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

/// The socket that `fd` names in the table, even for a `vfork` child that shares its parent's.
pub fn socket_in_table(fd: RawFd) -> Option<Handle<Socket>> {
    SOCKETS.get(fd).filter(|_| !process::is_forking())
}

/// As [`socket_in_table`], for an epoll set.
pub fn set_in_table(fd: RawFd) -> Option<Handle<Set>> {
    SETS.get(fd).filter(|_| !process::is_forking())
}

pub fn all_sockets() -> Vec<Handle<Socket>> {
    distinct(tags::having(tags::SOCKET).filter_map(socket_in_table))
}

pub fn each_socket(work: impl Fn(&mut State)) {
    for socket in all_sockets() {
        work(&mut socket.lock());
    }
}

pub fn all_sets() -> Vec<Handle<Set>> {
    distinct(tags::having(tags::EPOLL_SET).filter_map(|fd| SETS.get(fd)))
}

fn distinct<T>(handles: impl Iterator<Item = Handle<T>>) -> Vec<Handle<T>> {
    let mut handles: Vec<_> = handles.collect();
    handles.sort_unstable_by_key(Handle::identity);
    handles.dedup();
    handles
}

/// Locks the table, unless it is another process's.
fn lock_to_change(fd: RawFd) -> Option<Guard<'static, ()>> {
    let may_change = if is_tracked(fd) {
        process::owns_memory()
    } else {
        process::may_track()
    };
    may_change.then(|| TABLE.lock())
}

/// Locks the table, with `fd` free in it, unless the table is another process's.
fn vacate(fd: RawFd) -> Option<Guard<'static, ()>> {
    lock_to_change(fd).inspect(|_| drop(remove(fd, false, |_| ())))
}

/// Under the table's lock. No other call on `fd` can go on during `meanwhile`, which is told whether
/// closing it should wait until the locks are dropped: that is safe on plain TCP, and may take long.
fn remove(fd: RawFd, is_open: bool, meanwhile: impl FnOnce(bool)) -> Option<Closing> {
    let mut closing = None;
    if let Some(socket) = SOCKETS.remove(fd) {
        let mut state = socket.lock();
        let had_ring = state.reads_ring();
        state.remove_descriptor(fd, is_open);
        closing = Closing::new(&socket, &state);
        meanwhile(
            state.is_closed() && !state.is_leaving() && (!had_ring || is_open && tcp::lingers(fd)),
        );
    } else {
        SETS.remove(fd).inspect(|set| set.remove_descriptor(fd));
        QUEUES.remove(fd);
        meanwhile(false);
    }
    tags::clear(fd, tags::TRACKED | tags::RING | tags::NATIVE);
    closing
}

/// Call this before a library function closes `fd`: after that, its number may be another file's.
/// Keep the result until it has been closed.
#[must_use]
pub fn untrack(fd: RawFd) -> Option<Closing> {
    let _table = is_tracked(fd).then(|| lock_to_change(fd))??;
    remove(fd, true, |_| ())
}

/// Runs a system call that closes or replaces `fd`. Another thread's call on that number comes
/// wholly before it or wholly after, and so cannot reach TCP past bytes that are on a ring.
pub fn close_with<T>(fd: RawFd, kernel: impl Fn() -> T) -> T {
    let Some(table) = is_tracked(fd).then(|| lock_to_change(fd)).flatten() else {
        return kernel();
    };
    let mut result = None;
    let closing = remove(fd, true, |is_put_off| result = (!is_put_off).then(&kernel));
    drop(table);
    let result = result.unwrap_or_else(kernel);
    drop(closing);
    result
}

/// Runs a system call that makes `target` another number for `fd`.
pub fn copy_with<T>(fd: RawFd, target: RawFd, kernel: impl Fn() -> Result<T>) -> Result<T> {
    if is_tracked(fd) && process::owns_memory() {
        let (source, epoll) = (socket(fd), set(fd));
        if (&source, &epoll) == (&socket(target), &set(target)) && queue(fd).is_none() {
            let _closing = source.and_then(|socket| Closing::new(&socket, &socket.lock()));
            return kernel();
        }
        // Another thread may have found `target` to be its old file, and be about to enter the
        // kernel with it. Nothing can show when such a call is over.
        if tags::get(fd) & tags::NATIVE == 0
            && !sandbox::is_deadly()
            && fcntl_getfd(sys::borrow(target)).is_ok()
            && proc::has_other_threads()
        {
            leave_hooks(fd, REPLACING);
        }
    }
    close_with(target, kernel).inspect(|_| track_copy(fd, target))
}

/// Records that the kernel has just made `fd`. Whatever had that number was closed unseen.
pub fn track_socket(fd: RawFd, reason: Reason) {
    if sandbox::is_deadly() {
        return note_other(fd);
    }
    if process::may_track() && (heap::is_short() || !socket::may_track(fd)) {
        log(
            Level::Warn,
            format_args!(
                "descriptor {fd}: on TCP, because {}",
                Reason::Budget("memory")
            ),
        );
        board::note_memory_is_short();
        return note_other(fd);
    }
    let reason = coverage::reason()
        .filter(|_| !reason.is_final())
        .unwrap_or(reason);
    track(fd, Socket::new(fd, reason), tags::SOCKET);
}

/// As [`track_socket`], for a descriptor that stands for a native socket.
pub fn track_native(fd: RawFd, native: Box<Native>) {
    track(
        fd,
        Socket::native(fd, native),
        tags::SOCKET | tags::RING | tags::NATIVE,
    );
    // A connection that has just been accepted has news for its new socket.
    socket(fd).inspect(|socket| _ = socket.lock().with_native(|_| ()));
}

fn track(fd: RawFd, socket: Socket, tagged: u32) {
    if let Some(_table) = vacate(fd)
        && SOCKETS.insert(fd, SOCKETS.create(socket))
    {
        tags::set(fd, tagged);
    }
    board::recover(|| each_socket(State::renew_record));
}

/// Records that the kernel has just made `fd`, which is of no interest to us.
pub fn note_other(fd: RawFd) {
    if is_tracked(fd) {
        vacate(fd);
    }
}

/// Makes a native socket that has neither listened nor connected the kernel's own.
pub fn leave_native_mode(socket: &Socket, reason: Reason) {
    let fds = socket.lock().release_to_kernel();
    if let Some((&first, copies)) = fds.split_first() {
        copies.iter().copied().for_each(note_other);
        track_socket(first, reason);
        copies.iter().for_each(|&copy| track_copy(first, copy));
    }
}

pub fn track_set(fd: RawFd) {
    if let Some(_table) = vacate(fd)
        // Unread ring bytes would need a relay to reach a set that we do not follow.
        && (!sandbox::is_deadly() || tags::having(tags::RING).next().is_some())
        && !heap::is_short()
        && SETS.insert(fd, SETS.create(Set::new(fd)))
    {
        tags::set(fd, tags::EPOLL_SET);
    }
}

pub fn track_queue(fd: RawFd, queue: SubmissionQueue) {
    if let Some(_table) = vacate(fd)
        && QUEUES.insert(fd, QUEUES.create(queue))
    {
        tags::set(fd, tags::QUEUE);
    }
}

/// Leaves the socket or epoll set that `fd` names, if any, to a caller that no hook sees.
pub fn leave_hooks(fd: RawFd, reason: Reason) {
    if !is_tracked(fd) {
        return;
    }
    crate::runtime::stack::run(|| match (socket(fd), set(fd)) {
        (Some(socket), _) => socket.lock().leave_hooks(reason),
        (_, Some(set)) => set.leave_hooks(),
        _ => {}
    });
}

/// Empties the table, whose lock the caller holds. Calls that are under way keep what they have.
pub fn forget_all() {
    for fd in tags::having(tags::TRACKED) {
        // Only our own waits can keep our entries in such a set from the program.
        if SETS.get(fd).is_none_or(|set| !set.has_members()) {
            SOCKETS
                .remove(fd)
                .inspect(|socket| socket.lock().stop_showing());
            SETS.remove(fd);
            QUEUES.remove(fd);
            tags::clear(fd, tags::TRACKED | tags::RING);
        }
    }
}

/// Records that the kernel has just made `copy` another number for `fd`.
pub fn track_copy(fd: RawFd, copy: RawFd) {
    if !is_tracked(fd) && !is_tracked(copy) {
        return;
    }
    let Some(_table) = process::owns_memory().then(|| vacate(copy)).flatten() else {
        // A `vfork` child is arranging descriptors for the program that it will start.
        if let Some(socket) = socket_in_table(fd) {
            socket::bequeath(vec![(copy, socket)], Heir::Child);
        }
        crate::exec::bequeath_set(fd, copy);
        return;
    };
    if let Some(socket) = SOCKETS.get(fd) {
        if SOCKETS.insert(copy, socket.clone()) {
            tags::set(copy, tags::SOCKET | tags::get(fd) & tags::NATIVE);
            socket.lock().add_descriptor(copy);
        } else {
            socket.lock().leave_hooks(Reason::UnseenCalls);
        }
    } else if let Some(set) = SETS.get(fd)
        && SETS.insert(copy, set.clone())
    {
        tags::set(copy, tags::EPOLL_SET);
        set.add_descriptor(copy);
    } else if let Some(queue) = QUEUES.get(fd)
        && QUEUES.insert(copy, queue)
    {
        tags::set(copy, tags::QUEUE);
    }
}
