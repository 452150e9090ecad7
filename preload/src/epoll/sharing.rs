//! Sets that more than one process has held.
//!
//! Any holder may begin to wait at any time, and can learn nothing of another process's rings. So
//! a set's sockets start to read from rings only while no other process holds it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

use once_cell::race::OnceBox;
use rsocket_sys::generation::generation;
use rustix::io::Errno;

use super::membership::{Home, Membership, Operation};
use super::token::Token;
use super::watch::Interest;
use super::{Set, Watch, listing};
use crate::descriptors;
use crate::fd::Handle;
use crate::runtime::lock::Guard;
use crate::runtime::{config, process};
use crate::share::holders::{self, SetHolders};
use crate::socket::State;
use crate::stats::reason::Reason;

/// A process that waited on a set would take our entries' events, and know nothing of the rings.
pub const SHARED_SET: Reason = Reason::Interrupted("shared an epoll set with another process");
const UNHOOKED_SET: Reason =
    Reason::Feature("an epoll set that another process or io_uring waits on");

/// A registration has been kept out of an ancestor's set. It is a hint, which a child inherits.
pub(super) static HAS_WITHDRAWN: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(super) struct Sharing {
    /// The generation of the process that used it last before a fork, or zero if there has been none.
    last_user: AtomicU32,
    /// Made as another process is first about to get it.
    holders: OnceBox<SetHolders>,
}

impl Sharing {
    pub fn has_crossed_fork(&self) -> bool {
        self.last_user.load(Relaxed) != 0
    }

    fn holders(&self) -> &SetHolders {
        self.holders.get_or_init(|| Box::new(SetHolders::new()))
    }

    pub fn has_forked_holder(&self) -> bool {
        self.holders
            .get()
            .is_some_and(SetHolders::has_forked_holder)
    }

    /// This process is closing `fd`, its last number for the set.
    pub fn leave(&self, fd: RawFd) {
        self.holders.get().inspect(|holders| holders.leave(fd));
    }
}

/// Holds a set still across a fork.
pub struct Forking<'a> {
    set: &'a Set,
    parent: u32,
    _membership: Guard<'a, Membership>,
}

impl Drop for Forking<'_> {
    fn drop(&mut self) {
        if self.parent != generation() {
            // A child has none of the other threads.
            self.set.sleepers.store(0, SeqCst);
        }
    }
}

impl Set {
    /// Usually only one of the two processes will go on waiting, and it has yet to show itself.
    pub fn prepare_to_fork(&self) -> Forking<'_> {
        let (sharing, parent) = (&self.sharing, generation());
        sharing.holders().prepare_to_fork();
        self.is_waited_on.store(false, Relaxed);
        Token::prepare_to_fork();
        if !self.is_inherited.swap(true, Relaxed) {
            sharing.last_user.store(parent, Relaxed);
        }
        Forking {
            set: self,
            parent,
            _membership: self.lock_membership(),
        }
    }

    /// This process is about to wait on it, or for it, through the hooks.
    #[inline]
    pub fn note_wait(&self) {
        if !self.is_waited_on.load(Relaxed) {
            self.note_first_wait();
        }
    }

    #[cold]
    fn note_first_wait(&self) {
        // The lock keeps out signal handlers and forks.
        let membership = self.lock_membership();
        self.is_inherited.store(false, Relaxed);
        self.is_waited_on.store(true, Relaxed);
        drop(membership);
        if !self.sharing.has_crossed_fork() {
            return;
        }
        // Another process may have read the bytes that our entries stand for.
        for socket in self.sockets() {
            let mut state = socket.lock();
            state.readiness();
            // Only the kernel can fire a one-shot once for all holders.
            if state.watches.iter().any(Watch::is_armed_one_shot) {
                before_change(&mut state, self);
            }
        }
        if HAS_WITHDRAWN.load(SeqCst) {
            for socket in descriptors::all_sockets() {
                socket
                    .lock()
                    .watches
                    .iter_mut()
                    .for_each(|watch| _ = watch.restore());
            }
        }
    }

    /// For a change that cannot wait to see who uses the set next: whether it is an ancestor's.
    pub(super) fn is_foreign(&self) -> bool {
        self.is_inherited.load(Relaxed) && self.has_live_ancestor()
    }

    /// Whether another process forked with it, and may still have it.
    pub(super) fn has_live_ancestor(&self) -> bool {
        self.sharing.last_user.load(Relaxed) != generation() && self.sharing.has_forked_holder()
    }

    /// Whether its registrations still matter, here or in another process.
    pub(super) fn may_have_waiter(&self) -> bool {
        self.is_live()
            || (self.sharing.holders.get()).is_some_and(|holders| holders.has_others(|| None))
    }

    /// Whether it, or a set that it is in, could have a waiter that would not hear of a ring.
    pub(super) fn is_out_of_reach(&self) -> bool {
        let fd = || self.lock_membership().descriptor(Home::Main).ok();
        self.is_closed.load(SeqCst)
            || (self.sharing.holders.get()).is_some_and(|holders| holders.has_others(fd))
            || self.outers().iter().any(|outer| outer.is_out_of_reach())
    }

    /// Whether it, and the sets that it is in, are this process's to change. After a fork that is
    /// so once the process has waited on them.
    pub(super) fn is_claimed(&self) -> bool {
        let outers = self.outers();
        (!self.sharing.has_crossed_fork() || self.is_waited_on.load(Relaxed) || !outers.is_empty())
            && outers.iter().all(|outer| outer.is_claimed())
    }
}

impl Handle<Set> {
    /// It is about to be sent to another process or submitted to the kernel, or is in a set that we
    /// do not know.
    pub fn leave_hooks(&self) {
        let fd = self.lock_membership().descriptor(Home::Main);
        self.sharing.holders().bar(fd.unwrap_or(-1));
        self.return_to_kernel(&UNHOOKED_SET);
    }

    /// A new program is about to get it as `fd`.
    pub fn bequeath(&self, fd: RawFd) {
        self.sharing.holders().bar(fd);
        self.return_to_kernel(&SHARED_SET);
    }

    /// Leaves only the program's own entries in it and the sets in it, with no event that they would miss.
    fn return_to_kernel(&self, reason: &Reason) {
        let is_guest = process::is_guest();
        if self.has_members() {
            // Our entries must go even from an ancestor's set.
            self.is_inherited.store(false, Relaxed);
        }
        for inner in self.inners() {
            inner.return_to_kernel(reason);
        }
        for socket in descriptors::all_sockets() {
            let is_adopted = |watch: &Watch| watch.is_in(self) && watch.adoption().is_some();
            let is_member = socket.lock().watches.iter().any(is_adopted);
            let mut state = match is_member {
                true => socket.lock_off_card(),
                false => socket.lock(),
            };
            if state.watches.iter().any(is_adopted) {
                match is_guest && !socket.is_native {
                    true => self.return_from_guest(&mut state, reason),
                    false => state.leave_hooks(reason.clone()),
                }
            }
            if !socket.is_native {
                self.each_watch(&mut state, Watch::unpark);
            }
        }
        let waker = self
            .lock_membership()
            .waker
            .as_ref()
            .map(|waker| waker.descriptor().as_raw_fd());
        if let Some(waker) = waker.filter(|_| is_guest && !config::is_native()) {
            // It fails only if the child has closed it.
            let _ = self.control(Home::Main, Operation::Delete, waker, 0, 0);
        }
    }

    /// A `vfork` child must leave the records to its parent, which may make no call for a long time.
    fn return_from_guest(&self, state: &mut State, reason: &Reason) {
        let doorbell = state.doorbell();
        self.each_watch(state, |watch| watch.disarm_in_kernel(doorbell));
        state.leave_hooks(reason.clone());
        self.each_watch(state, Watch::register_in_kernel);
    }

    fn each_watch(&self, state: &mut State, work: impl Fn(&mut Watch)) {
        state
            .watches
            .iter_mut()
            .filter(|watch| watch.is_in(self))
            .for_each(work);
    }
}

/// Call this before the program changes a registration in `set`, or closes its socket. Each holder
/// reports the bytes left over from a fork by its own record, which would be stale or gone, so a relay takes them.
pub(super) fn before_change(state: &mut State, set: &Set) {
    if !state.is_draining() || !set.sharing.has_crossed_fork() {
        return;
    }
    if state.unread() == 0 {
        // The holder that read them has given the registration back, so the change must reach the kernel.
        state.finish_draining();
    } else if set.sharing.has_forked_holder() {
        set.is_inherited.store(false, Relaxed);
        // An entry for the real socket that stayed in another set would be reported beside the stand-in's.
        for other in state.watches.iter().filter_map(Watch::adopting_set) {
            other.is_inherited.store(false, Relaxed);
        }
        state.leave_hooks(SHARED_SET);
    }
}

/// The program is about to close `fd`. While another process has the socket, the sets that this one keeps go on reporting it.
pub fn before_close(state: &mut State, fd: RawFd) {
    if state.is_draining() && !state.watches.is_empty() && holders::has_other_holder(fd) {
        let watches = state.watches.iter().filter(|watch| watch.is_registered());
        let sets: Vec<_> = watches.filter_map(Watch::adopting_set).collect();
        sets.iter().for_each(|set| before_change(state, set));
    }
}

/// Makes a socket's records true again, after another process has changed its registrations.
/// Returns false if they cannot be known.
pub fn reconcile_after_fork(watches: &mut Vec<Watch>, fds: &[RawFd]) -> bool {
    // What became of a registration in a set that we have closed cannot be known.
    watches.retain(Watch::is_in_open_set);
    inherited_sets().all(|set| {
        let listed = (set.lock_membership().descriptor(Home::Main))
            .and_then(|set| listing::entries(set, *fds.first().ok_or(Errno::BADF)?));
        listed.is_ok_and(|entries| {
            // An entry outlives the fd that the other process added it under, and we could not change it.
            entries.iter().all(|(added, _)| fds.contains(added))
                && (fds.iter()).all(|&fd| reconcile(watches, &set, fd, listing::find(&entries, fd)))
        })
    })
}

/// A socket that comes back from a relay may still have the entries of holders that have gone.
pub fn delete_stale_entries(fds: &[RawFd]) {
    for set in inherited_sets() {
        fds.iter()
            .for_each(|&fd| _ = set.control(Home::Main, Operation::Delete, fd, 0, 0));
    }
}

fn inherited_sets() -> impl Iterator<Item = Handle<Set>> {
    descriptors::all_sets()
        .into_iter()
        .filter(|set| set.sharing.has_crossed_fork())
}

fn reconcile(
    watches: &mut Vec<Watch>,
    set: &Handle<Set>,
    fd: RawFd,
    entry: Option<Interest>,
) -> bool {
    // What the program asked for was in the memory of the other process.
    let is_ours = |watch: &Watch| watch.fd() == fd && watch.is_in(set) && watch.is_aside();
    if entry.is_some_and(|entry| Token::decode(entry.data).is_some()) || watches.iter().any(is_ours)
    {
        return false;
    }
    watches
        .extract_if(.., |watch| watch.fd() == fd && watch.is_in(set))
        .for_each(Watch::abandon);
    watches.extend(entry.map(|interest| Watch::recorded(set.clone(), fd, interest)));
    true
}
