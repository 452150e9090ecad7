//! Sets that more than one process has held.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32};

use once_cell::race::OnceBox;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::membership::{Home, Membership, Operation};
use super::token::Token;
use super::{Set, Watch};
use crate::descriptors::{self, Handle};
use crate::process::this_process;
use crate::reason::Reason;
use crate::runtime::lock::Guard;
use crate::sys::shared::SharedCounter;

/// A process that waited on a set would take our entries' events, and know nothing of the rings.
pub const SHARED_SET: Reason =
    Reason::Feature("an epoll set that another process or io_uring waits on");

/// A registration has been kept out of an ancestor's set. It is a hint, which a child inherits.
pub(super) static HAS_WITHDRAWN: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(super) struct Sharing {
    /// The process that used it last before a fork, or zero if there has been none.
    last_user: AtomicI32,
    /// The last two processes that have waited on it and not closed it, one in each half.
    waiters: OnceBox<SharedCounter>,
    /// The last process that closed it after forking with it.
    quitter: OnceBox<SharedCounter>,
    /// It has gone where we cannot learn who waits on it.
    has_left_hooks: AtomicBool,
}

fn is_another_process(id: i32) -> bool {
    id > 0
        && id != this_process()
        && Pid::from_raw(id).is_some_and(|id| test_kill_process(id) != Err(Errno::SRCH))
}

impl Sharing {
    pub fn has_crossed_fork(&self) -> bool {
        self.last_user.load(Relaxed) != 0
    }

    fn change_waiters<T>(&self, change: impl FnOnce(&mut [i32; 2]) -> T) -> Option<T> {
        Some(self.waiters.get()?.update(|word| {
            let mut waiters = [*word as i32, (*word >> 32) as i32];
            let result = change(&mut waiters);
            *word = waiters[0] as usize | (waiters[1] as usize) << 32;
            result
        }))
    }

    fn join(&self) {
        self.change_waiters(|waiters| {
            let own = this_process();
            if !waiters.contains(&own) {
                let kept = usize::from(!is_another_process(waiters[0]));
                *waiters = [own, waiters[kept]];
            }
        });
    }

    /// This process is closing it.
    pub fn leave(&self) {
        if let Some(quitter) = self.quitter.get()
            && self.last_user.load(Relaxed) == this_process()
        {
            quitter.update(|id| *id = this_process() as usize);
        }
        self.change_waiters(|waiters| {
            *waiters = waiters.map(|id| if id == this_process() { 0 } else { id });
        });
    }

    fn has_other_waiter(&self) -> bool {
        self.has_left_hooks.load(SeqCst)
            || self.change_waiters(|waiters| waiters.iter().copied().any(is_another_process))
                == Some(true)
    }
}

/// Holds a set still across a fork.
pub struct Forking<'a> {
    set: &'a Set,
    parent: i32,
    _membership: Guard<'a, Membership>,
}

impl Drop for Forking<'_> {
    fn drop(&mut self) {
        if self.parent != this_process() {
            // A child has none of the other threads.
            self.set.sleepers.store(0, SeqCst);
        }
    }
}

impl Set {
    /// Usually only one of the two processes will go on waiting, and it has yet to show itself.
    pub fn prepare_to_fork(&self) -> Forking<'_> {
        let (sharing, parent) = (&self.sharing, this_process());
        let make = || SharedCounter::new(0).map(Box::new);
        if [&sharing.waiters, &sharing.quitter]
            .iter()
            .any(|word| word.get_or_try_init(make).is_err())
        {
            sharing.has_left_hooks.store(true, SeqCst);
        }
        if self.is_waited_on.swap(false, Relaxed) {
            sharing.join();
        }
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
        self.sharing.join();
        self.is_inherited.store(false, Relaxed);
        self.is_waited_on.store(true, Relaxed);
        drop(membership);
        if !self.sharing.has_crossed_fork() {
            return;
        }
        // Changes to the kernel's set were put off until we knew that it is ours.
        for socket in self.sockets() {
            socket.lock().readiness();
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

    /// Whether the process that forked with it still has it, and so could begin to wait on it.
    pub(super) fn has_live_ancestor(&self) -> bool {
        let (ancestor, quitter) = (
            self.sharing.last_user.load(Relaxed),
            self.sharing.quitter.get(),
        );
        is_another_process(ancestor)
            && quitter.is_none_or(|word| word.update(|id| *id != ancestor as usize))
    }

    /// Whether it, or a set that it is in, has a waiter that would not hear of a ring.
    pub(super) fn is_out_of_reach(&self) -> bool {
        self.is_closed.load(SeqCst)
            || self.sharing.has_other_waiter()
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
        self.sharing.has_left_hooks.store(true, SeqCst);
        self.inners().iter().for_each(Self::leave_hooks);
        for socket in self.sockets() {
            socket.lock().leave_hooks(SHARED_SET);
        }
    }
}

/// Makes a socket's records true again, after another process has changed its registrations.
/// Returns false if they cannot be known.
pub fn reconcile_after_fork(watches: &mut Vec<Watch>, fds: &[RawFd]) -> bool {
    inherited_sets().all(|set| fds.iter().all(|&fd| reconcile(watches, &set, fd)))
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

fn reconcile(watches: &mut Vec<Watch>, set: &Handle<Set>, fd: RawFd) -> bool {
    let Ok(entry) = set.look_up(fd) else {
        return false;
    };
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
