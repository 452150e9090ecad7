//! Sets that are themselves watched, by `poll` or by another set.
//!
//! The kernel tells such a watcher that the set is readable if any entry in it is, and ours cannot
//! be taken out of the way without taking the program's events too. So a nested set keeps them in a
//! private *side* set, and holds only a *beacon*, which [`super::publish`] lights while an adopted
//! socket has an event. The program's entry in the outer set is never touched.
//!
//! The side of an inner set is in the side of each outer one. For a thread that sleeps on a set, the
//! side is *relayed*: it is put into that set itself.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLIN, c_int};
use rsocket_core::engine::wait::bell::Bell;
use rsocket_sys::Descriptor;
use rustix::event::epoll::{self, CreateFlags};
use rustix::io::Result;

use super::Set;
use super::membership::{Home, Membership, Operation};
use super::token::Token;
use crate::descriptors::TABLE;
use crate::fd::Handle;
use crate::runtime::lock::Lock;
use crate::stats::reason::Reason;
use crate::sys;

/// Held while sides are made, joined and dropped. It is taken only under the table's lock or an
/// open socket's, so a fork never finds it held.
static FAMILY: Lock<()> = Lock::new(());

pub(super) struct Side {
    pub set: Descriptor,
    pub beacon: Bell,
    pub is_lit: bool,
    is_relayed: bool,
}

impl Membership {
    fn open_side(&mut self) -> Result<()> {
        let side = Side {
            set: sys::keep(epoll::create(CreateFlags::CLOEXEC)?)?,
            beacon: Bell::new()?,
            is_lit: false,
            is_relayed: false,
        };
        self.control_level(Operation::Add, side.beacon.descriptor().as_raw_fd())?;
        self.side = Some(side);
        Ok(())
    }

    fn control_level(&self, operation: Operation, fd: RawFd) -> Result<()> {
        let token = Token::Level.encode();
        self.control(Home::Main, operation, fd, EPOLLIN as u32, token)
    }

    fn relay(&mut self, is_wanted: bool) -> Result<()> {
        let Some(side) = self
            .side
            .as_ref()
            .filter(|side| side.is_relayed != is_wanted)
        else {
            return Ok(());
        };
        let operation = if is_wanted {
            Operation::Add
        } else {
            Operation::Delete
        };
        self.control_level(operation, side.set.as_raw_fd())?;
        self.side
            .iter_mut()
            .for_each(|side| side.is_relayed = is_wanted);
        Ok(())
    }
}

impl Set {
    /// An outer set would take the relay's events for the program's, so there it is kept brief.
    pub(super) fn update_relay(&self) -> Result<()> {
        let mut membership = self.lock_membership();
        let is_wanted = membership.outers.is_empty() || self.sleepers.load(SeqCst) > 0;
        membership.relay(is_wanted)
    }

    /// The sets that it is in.
    pub(super) fn outers(&self) -> Vec<Handle<Set>> {
        if !self.is_nested.load(SeqCst) || self.is_closed.load(SeqCst) {
            return Vec::new();
        }
        let membership = self.lock_membership();
        let outers = membership.outers.iter().map(|(outer, _)| outer);
        outers
            .filter(|outer| outer.may_have_waiter())
            .cloned()
            .collect()
    }

    /// The sets in it that have a side.
    pub(super) fn inners(&self) -> Vec<Handle<Set>> {
        let membership = self.lock_membership();
        let inners = membership.inners.iter();
        inners.map(|(_, inner)| inner.clone()).collect()
    }

    /// Whether a thread sleeps on it, or on a set that it is in.
    pub(super) fn is_awaited(&self) -> bool {
        self.sleepers.load(SeqCst) > 0 || self.outers().iter().any(|outer| outer.is_awaited())
    }
}

/// Gives the set a side if it needs one, or takes it away, and likewise the sets around it.
pub(super) fn adjust(set: &Handle<Set>) -> Result<()> {
    let _family = FAMILY.lock();
    adjust_upwards(set)
}

fn adjust_upwards(set: &Handle<Set>) -> Result<()> {
    let mut membership = set.lock_membership();
    let needs_side = !membership.inners.is_empty()
        || set.is_nested.load(SeqCst) && !membership.sockets.is_empty();
    let outers = membership.outers.clone();
    if needs_side {
        if membership.side.is_none() {
            membership.open_side()?;
            set.note_members(&membership);
        }
        drop(membership);
        set.update_relay()?;
        return outers.iter().try_for_each(|(outer, _)| attach(outer, set));
    }
    drop(membership);
    outers.iter().for_each(|(outer, _)| detach(outer, set));
    let mut membership = set.lock_membership();
    // Closing them is not enough while a forked child has copies. Until we use the set again, it may be relying on those.
    if let Some(side) = membership
        .side
        .as_ref()
        .filter(|_| !set.is_inherited.load(Relaxed))
    {
        for fd in [&side.set, side.beacon.descriptor()] {
            let _ = membership.control_level(Operation::Delete, fd.as_raw_fd());
        }
    }
    membership.side = None;
    set.note_members(&membership);
    Ok(())
}

fn attach(outer: &Handle<Set>, inner: &Handle<Set>) -> Result<()> {
    let mut membership = outer.lock_membership();
    if outer.is_closed.load(SeqCst) || membership.inners.iter().any(|(_, known)| known == inner) {
        return Ok(());
    }
    let token = Token::Inner(membership.inners.insert(inner.clone())).encode();
    drop(membership);
    let side = inner.lock_membership().descriptor(Home::Side);
    let events = (EPOLLIN | EPOLLET) as u32;
    adjust_upwards(outer)
        .and_then(|()| outer.control(Home::Side, Operation::Add, side?, events, token))
        .inspect_err(|_| detach(outer, inner))
}

fn detach(outer: &Handle<Set>, inner: &Handle<Set>) {
    let side = inner.lock_membership().descriptor(Home::Side);
    let mut membership = outer.lock_membership();
    let Some((key, _)) = membership.inners.iter().find(|(_, known)| *known == inner) else {
        return;
    };
    membership.inners.remove(key);
    if let (Ok(side), false) = (side, outer.is_inherited.load(Relaxed)) {
        // It fails only if it had not been added yet.
        let _ = membership.control(Home::Side, Operation::Delete, side, 0, 0);
    }
    drop(membership);
    // Needing less cannot fail.
    let _ = adjust_upwards(outer);
}

/// Readies a set for being watched, by moving our entries to its side.
pub fn nest(set: &Handle<Set>) {
    if set.is_nested.load(SeqCst) {
        return;
    }
    // A forked holder would not have the side, and so would lose the entries that move there.
    for socket in set.sockets() {
        super::sharing::before_change(&mut socket.lock(), set);
    }
    let locks = (TABLE.lock(), set.lock_scan());
    let membership = set.lock_membership();
    set.is_nested.store(true, SeqCst);
    drop(membership);
    let has_side = adjust(set).and_then(|()| set.move_waker()).is_ok();
    for socket in set.sockets() {
        let mut state = socket.lock();
        let doorbell = state.doorbell();
        let mut watches = state.watches.iter_mut().filter(|watch| watch.is_in(set));
        if !has_side || watches.any(|watch| watch.move_aside(doorbell).is_err()) {
            state.hand_back(Reason::NO_REGISTRATIONS);
        }
    }
    drop(locks);
    if !has_side && set.has_members() {
        // Without a beacon, only the kernel can report the bytes that are left unread.
        crate::socket::relay_unread_bytes(Reason::NO_REGISTRATIONS);
    }
    set.wake();
}

/// `epoll_ctl` on a set. `outer` is `None` if that was made where we could not see.
pub fn control_inner(
    outer: Option<Handle<Set>>,
    inner: &Handle<Set>,
    (operation, fd): (c_int, RawFd),
    kernel: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let Some(outer) = outer else {
        return kernel().inspect(|_| inner.leave_hooks());
    };
    if operation != EPOLL_CTL_ADD && operation != EPOLL_CTL_DEL || outer == *inner {
        return kernel();
    }
    outer.is_inherited.store(false, Relaxed);
    let entry = (outer.clone(), fd);
    if operation == EPOLL_CTL_DEL {
        let _table = TABLE.lock();
        return kernel().inspect(|_| part(inner, &entry));
    }
    if outer.has_live_ancestor() && inner.has_live_ancestor() {
        // The ancestor cannot learn of the nest, and its entries would pass for events in the outer set.
        return kernel().inspect(|_| inner.leave_hooks());
    }
    nest(inner);
    let _table = TABLE.lock();
    // The kernel must not count the relay as a level, nor report it to the outer set.
    let _ = inner
        .lock_membership()
        .relay(inner.sleepers.load(SeqCst) > 0);
    let result = kernel();
    if result.is_ok() {
        let mut membership = inner.lock_membership();
        membership
            .outers
            .retain(|known| known.0.may_have_waiter() && *known != entry);
        membership.outers.push(entry);
    }
    if adjust(inner).is_err() {
        inner.hand_back_all(&Reason::NO_REGISTRATIONS);
    } else if inner.is_out_of_reach() {
        inner.hand_back_all(&super::SHARED_SET);
    }
    // A thread that sleeps on the outer set has yet to look at the inner one's rings.
    wake_within(inner);
    result
}

fn wake_within(set: &Set) {
    set.wake();
    set.inners().iter().for_each(|inner| wake_within(inner));
}

fn part(inner: &Handle<Set>, entry: &(Handle<Set>, RawFd)) {
    let _family = FAMILY.lock();
    let mut membership = inner.lock_membership();
    membership.outers.retain(|known| known != entry);
    // It may be there under another number as well.
    let has_left = membership.outers.iter().all(|(outer, _)| *outer != entry.0);
    drop(membership);
    if has_left {
        detach(&entry.0, inner);
    }
    // The next sleeper tries again.
    let _ = inner.update_relay();
}
