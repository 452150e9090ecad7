//! What happens to an epoll set as a whole: it is closed, *nested* (watched by `poll` or another set),
//! shared with another process, or must give up its *waker*, the eventfd by which we wake its sleepers.
//!
//! A set's *members* are the registrations that we have [adopted](crate::registration). For each, *our
//! entries* in the kernel's set replace the program's: the socket with our token, and its ring's doorbell.

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::EPOLLONESHOT;
use rsocket_sys::generation::generation;

use crate::fd::ObjectRef;
use crate::registration::{HAS_WITHDRAWN, KernelSet, Members, Operation, Registration, Token};
use crate::registry::proxy::{self, SHARED_SET};
use crate::registry::{EpollSet, Socket, TcpSocket, nic_service, registrations, table};
use crate::runtime::lock::LockGuard;
use crate::runtime::{config, process};
use crate::stats::reason::Reason;
use crate::sys;

const UNHOOKED_SET: Reason =
    Reason::Feature("an epoll set that another process or io_uring waits on");
const NESTED_SET: Reason =
    Reason::Interrupted("waited on an epoll set through poll, select or another set");

/// The sockets whose registrations the set has adopted.
fn member_sockets(set: &KernelSet) -> Vec<ObjectRef<Socket>> {
    let fds = set.member_fds().into_iter();
    fds.filter_map(table::socket_in_table).collect()
}

fn fall_back_members(set: &KernelSet, reason: &Reason) {
    for socket in table::tcp_only(&member_sockets(set)) {
        let mut connection = socket.lock_and_take_proxy();
        // Stopping the rings would otherwise wake the set's sleepers for nothing.
        let doorbell = connection.doorbell();
        let entries = registrations(&mut connection).in_set(set);
        entries.for_each(|entry| entry.remove_doorbell(doorbell));
        connection.fall_back(reason.clone());
    }
}

/// The program is closing one of its fds for the set.
pub fn remove_fd(EpollSet { kernel: set, hot }: &EpollSet, fd: RawFd) {
    if set.lock_members().fds.iter().any(|&other| other != fd) {
        return set.lock_members().fds.retain(|&other| other != fd);
    }
    set.is_closed.store(true, SeqCst);
    if sys::is_single_threaded() {
        // Only a signal handler could be closing it under a sleeper, whose sleep has then ended.
        set.sleepers.store(0, SeqCst);
    }
    if set.is_live() {
        // Threads are asleep on the closed set. They go on waiting, where only the kernel's own events can reach them.
        let reason = Reason::Interrupted("closed an epoll set during a wait on it");
        fall_back_members(set, &reason);
    }
    set.sharing.leave(fd);
    let (mut hot, sockets) = (hot.lock(), member_sockets(set));
    set.lock_members().fds.clear();
    let stays = |entry: &Registration| !entry.is_in(set) || !entry.is_adopted();
    for socket in sockets {
        socket.lock_and_take_proxy().registrations().retain(stays);
    }
    set.clear_members();
    hot.entries.clear();
}

/// Closes the set's waker if that is among `fds`, which the program needs.
pub fn release_private_fds(set: &KernelSet, fds: &Range<RawFd>) {
    let waker = set.lock_members().waker_fd();
    if !waker.is_some_and(|waker| fds.contains(&waker)) {
        return;
    }
    fall_back_members(set, &Reason::NO_FDS);
    // A native socket cannot do without the waker.
    if config::is_native() {
        return;
    }
    set.lock_members().close_waker();
    if set.sleepers.load(SeqCst) > 0 {
        // A wake-up that no sleeper had taken yet has gone with the waker.
        for socket in member_sockets(set) {
            let mut socket = socket.lock_and_take_proxy();
            let entries = socket.registrations().in_set(set);
            entries.for_each(|entry| entry.raise_kernel_event());
        }
    }
}

/// The set is about to be watched itself, by `poll` or another set. The kernel would take our entries'
/// events for the program's, and knows of no ring bytes, so the set's connections leave their rings.
///
/// A native socket has no TCP to go to. It stays armed, and the waker rings while it may be ready.
pub fn nest(set: &KernelSet) {
    if !set.is_nested.swap(true, SeqCst) {
        if set.sharing.has_crossed_fork() {
            // The other holder cannot see the flag, and may be the one to wait on the outer set.
            set.sharing.force_tcp(set.fd().unwrap_or(-1));
        }
        if set.has_members() || set.sharing.has_crossed_fork() || !sys::is_single_threaded() {
            restore_programs_entries(set, &NESTED_SET);
        }
        set.wake();
    }
}

/// The set is about to be sent to another process or submitted to the kernel.
pub fn leave_hooks(set: &KernelSet) {
    set.sharing.force_tcp(set.fd().unwrap_or(-1));
    restore_programs_entries(set, &UNHOOKED_SET);
}

/// A new program is about to get the set as `fd`. Only one that `replaces_this_process` has a known pid,
/// by which it can say that it has let go.
pub fn prepare_for_exec(set: &KernelSet, fd: RawFd, replaces_this_process: bool) {
    match replaces_this_process {
        true => set.sharing.prepare_for_exec(fd),
        false => set.sharing.force_tcp(fd),
    }
    restore_programs_entries(set, &SHARED_SET);
}

/// Leaves only the program's own entries in the set, with no event that they would miss.
fn restore_programs_entries(set: &KernelSet, reason: &Reason) {
    let is_vfork_child = process::is_vfork_child();
    if set.has_members() {
        // Our entries must go even from an ancestor's set.
        set.sharing.note_use();
    }
    // Every socket is locked, so that none can be in the middle of an adoption.
    for socket in table::tcp_only(&table::all_sockets()) {
        restore_entries_of(socket, set, reason, is_vfork_child);
    }
    let waker = set.lock_members().waker_fd();
    if let Some(waker) = waker.filter(|_| is_vfork_child && !config::is_native()) {
        // This fails only if the child has closed the waker.
        let _ = set.control(Operation::Delete, waker);
    }
}

fn restore_entries_of(socket: &TcpSocket, set: &KernelSet, reason: &Reason, is_vfork_child: bool) {
    let is_member = registrations(&mut socket.lock()).is_adopted_in(set);
    let connection = &mut match is_member {
        true => nic_service::lock_off_nic(socket, reason),
        false => socket.lock_and_take_proxy(),
    };
    if registrations(connection).is_adopted_in(set) {
        let doorbell = connection.doorbell();
        // A `vfork` child must leave the records to its parent, which may make no call for a long time.
        if is_vfork_child {
            let entries = registrations(connection).in_set(set);
            entries.for_each(|entry| entry.silence_in_kernel(doorbell));
        }
        proxy::leave_hooks(connection, reason.clone());
        if is_vfork_child {
            (registrations(connection).in_set(set)).for_each(Registration::register_in_kernel);
        }
    }
    (registrations(connection).in_set(set)).for_each(Registration::unpark);
}

/// Call this before the process waits on the set, or for it, through the hooks.
#[inline]
pub fn note_wait(set: &KernelSet) {
    if !set.sharing.is_waited_on.load(Relaxed) {
        claim(set);
    }
}

/// After a fork, the first wait shows that the set is this process's.
#[cold]
fn claim(set: &KernelSet) {
    // The lock keeps out signal handlers and forks.
    let members = set.lock_members();
    set.sharing.note_use();
    set.sharing.is_waited_on.store(true, Relaxed);
    drop(members);
    if !set.sharing.has_crossed_fork() {
        return;
    }
    for socket in member_sockets(set) {
        let mut socket = socket.lock_and_take_proxy();
        // Another process may have read the bytes that our entries stand for.
        socket.readiness();
        // Only the kernel can fire a one-shot once for all holders.
        let is_armed = |entry: &Registration| entry.has(EPOLLONESHOT) && entry.wanted() != 0;
        if socket.registrations().iter().any(is_armed) {
            socket.with_connection(|connection| proxy::before_registration_change(connection, set));
        }
    }
    // Registrations that were kept out of an ancestor's set can go in, now that it is ours.
    if HAS_WITHDRAWN.load(SeqCst) {
        table::each_connection(|connection| {
            (registrations(connection).iter_mut()).for_each(Registration::reinstate)
        });
    }
}

/// Keeps a set's members from changing across a fork.
pub struct ForkGuard<'a> {
    set: &'a KernelSet,
    parent: u32,
    _members: LockGuard<'a, Members>,
}

pub fn prepare_to_fork(set: &KernelSet) -> ForkGuard<'_> {
    set.sharing.prepare_to_fork(set.fd().unwrap_or(-1));
    Token::prepare_to_fork();
    ForkGuard {
        set,
        parent: generation(),
        _members: set.lock_members(),
    }
}

impl Drop for ForkGuard<'_> {
    fn drop(&mut self) {
        if self.parent != generation() {
            // A child has none of the other threads.
            self.set.sleepers.store(0, SeqCst);
        }
    }
}
