//! One registration of a socket in an epoll set, and the changes to the kernel's entry for it.
//!
//! The [parent module](super) defines *adopted*, *hot* and *cold*.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLIN, EPOLLONESHOT, EPOLLPRI, EPOLLRDHUP};
use rustix::io::{Errno, Result};

use super::events::{INPUT, Interest, OUTPUT, Trigger};
use super::kernel_set::{Adoption, KernelSet, Operation};
use super::token::Token;
use crate::share::holders;
use crate::sys;

/// Most one-shots are armed again long before they have held an upgrade up this often.
const REFUSALS_BEFORE_LOOK_UP: u32 = 64;

/// Some registration has been kept out of an ancestor process's set. Only a hint, which a child inherits.
pub static HAS_WITHDRAWN: AtomicBool = AtomicBool::new(false);

pub struct Registration {
    pub set: Arc<KernelSet>,
    pub fd: RawFd,
    /// `None` once deleted. An adopted entry is kept, because many programs add it again at once.
    interest: Option<Interest>,
    entry: KernelEntry,
    /// For a one-shot whose entry is the program's: how often it has stood in the way of an upgrade.
    refusals: Cell<u32>,
    /// For such a one-shot: the kernel is known to have fired it.
    is_spent: Cell<bool>,
}

/// What the kernel's set holds for the registration.
enum KernelEntry {
    Programs,
    Ours {
        adoption: Adoption,
        is_hot: bool,
        trigger: Trigger,
    },
    /// Nothing: the registration is a one-shot that fired on the ring, which the kernel has no way to be told.
    Parked,
    /// Nothing, since its fd is being given to another file.
    Withdrawn,
}

/// Our entry for an adopted socket reports every change once, with a token in place of the program's data.
fn our_entry(adoption: Adoption) -> Interest {
    let events = INPUT | OUTPUT | (EPOLLPRI | EPOLLRDHUP | EPOLLET) as u32;
    let data = Token::Socket(adoption.slot).encode();
    Interest { events, data }
}

impl Registration {
    /// Records a registration that the kernel has just taken.
    pub fn recorded(set: &Arc<KernelSet>, fd: RawFd, interest: Interest) -> Self {
        Self {
            set: Arc::clone(set),
            fd,
            interest: Some(interest),
            entry: KernelEntry::Programs,
            refusals: Cell::new(0),
            is_spent: Cell::new(false),
        }
    }

    /// A registration that the kernel does not have yet.
    pub fn parked(set: &Arc<KernelSet>, fd: RawFd, interest: Interest) -> Self {
        Self {
            entry: KernelEntry::Parked,
            ..Self::recorded(set, fd, interest)
        }
    }

    #[inline]
    pub fn is_in(&self, set: &KernelSet) -> bool {
        std::ptr::eq(&*self.set, set)
    }

    #[inline]
    pub fn is_deleted(&self) -> bool {
        self.interest.is_none()
    }

    #[inline]
    pub fn has_programs_entry(&self) -> bool {
        matches!(self.entry, KernelEntry::Programs)
    }

    #[inline]
    pub fn adoption(&self) -> Option<Adoption> {
        match self.entry {
            KernelEntry::Ours { adoption, .. } => Some(adoption),
            _ => None,
        }
    }

    #[inline]
    pub fn is_adopted(&self) -> bool {
        self.adoption().is_some()
    }

    #[inline]
    pub fn has(&self, flag: i32) -> bool {
        self.interest.is_some_and(|interest| interest.has(flag))
    }

    /// The trigger and the interest, if the registration is adopted and not deleted.
    #[inline]
    fn trigger(&mut self) -> Option<(&mut Trigger, Interest)> {
        match &mut self.entry {
            KernelEntry::Ours { trigger, .. } => self.interest.map(|interest| (trigger, interest)),
            _ => None,
        }
    }

    /// The events that a wait of ours would report now.
    #[inline]
    pub fn wanted(&self) -> u32 {
        match (&self.entry, self.interest) {
            (KernelEntry::Ours { trigger, .. }, Some(interest)) => trigger.wanted(interest),
            _ => 0,
        }
    }

    #[inline]
    pub fn wants_input(&self) -> bool {
        self.wanted() & INPUT != 0
    }

    pub fn wants_output(&self) -> bool {
        self.wanted() & OUTPUT != 0
    }

    /// Takes the program's new interest, or its deletion, and leaves the kernel's entry as it is.
    #[inline]
    pub(super) fn set_interest(&mut self, interest: Option<Interest>) {
        self.interest = interest;
        self.is_spent.set(false);
        if let Some((trigger, _)) = self.trigger() {
            trigger.rearm();
        }
    }

    pub fn note_edge(&mut self, events: u32) {
        if let Some((trigger, interest)) = self.trigger() {
            trigger.note_edge(interest, events);
        }
    }

    /// See [`Trigger::fire`].
    #[inline]
    pub fn fire(&mut self, readiness: u32, ring_received: u64) -> Option<Interest> {
        let (trigger, interest) = self.trigger()?;
        trigger.fire(interest, readiness, ring_received)
    }

    /// Has the registration report nothing more, and leave no entry in the kernel when it ends.
    pub fn disarm(&mut self) {
        if let KernelEntry::Ours { trigger, .. } = &mut self.entry {
            trigger.has_fired = true;
        }
    }

    fn has_fired_on_ring(&self) -> bool {
        matches!(&self.entry, KernelEntry::Ours { trigger, .. } if trigger.has_fired)
    }

    /// Has the set's next wait poll the registration, and wakes nobody. Returns whether it was cold.
    #[inline]
    pub fn make_hot(&mut self) -> bool {
        if let KernelEntry::Ours { is_hot, .. } = &mut self.entry
            && !std::mem::replace(is_hot, true)
        {
            self.adoption().inspect(|&hot| self.set.newly_hot.push(hot));
            return true;
        }
        false
    }

    pub fn make_cold(&mut self) {
        if let KernelEntry::Ours { is_hot, .. } = &mut self.entry {
            *is_hot = false;
        }
    }

    pub fn can_be_adopted(&self, is_being_armed: bool) -> bool {
        !self.set.is_out_of_reach()
            && (is_being_armed || !self.may_have_fired() || self.learn_whether_fired())
    }

    /// Whether this is a one-shot with the program's own entry, which the kernel can fire unseen.
    pub fn may_have_fired(&self) -> bool {
        self.has_programs_entry() && self.has(EPOLLONESHOT) && !self.is_spent.get()
    }

    /// Asking the kernel is slow in a large set, so it is done less and less often. Returns whether we know.
    fn learn_whether_fired(&self) -> bool {
        let refusals = self.refusals.get().wrapping_add(1);
        self.refusals.set(refusals);
        if refusals < REFUSALS_BEFORE_LOOK_UP || !refusals.is_power_of_two() {
            return false;
        }
        let has_fired = self.has_kernel_fired();
        self.is_spent.set(has_fired == Some(true));
        // Another thread's wait could fire it at any moment.
        has_fired.is_some_and(|has_fired| has_fired || sys::is_single_threaded())
    }

    /// The kernel clears a one-shot's events as it fires, `EPOLLERR` included.
    fn has_kernel_fired(&self) -> Option<bool> {
        Some(!self.set.look_up(self.fd).ok()??.has(EPOLLERR))
    }

    /// Puts our entry in the program's place, and the doorbell beside it. `needs_waker` is false for
    /// leftover bytes, which must be reported even with no fd to spare.
    pub fn adopt(&mut self, doorbell: Option<RawFd>, needs_waker: bool) -> Result<()> {
        let has_fired = match self.entry {
            KernelEntry::Programs => self.is_spent.get(),
            KernelEntry::Parked => true,
            KernelEntry::Withdrawn => false,
            KernelEntry::Ours { .. } => return Ok(()),
        };
        let adoption = self.set.add_member(self.fd, needs_waker)?;
        self.add_doorbell_for(adoption, doorbell)
            .and_then(|()| match self.entry {
                KernelEntry::Programs => self.replace(our_entry(adoption)),
                _ => self.add(our_entry(adoption)),
            })
            .inspect_err(|_| self.set.remove_member(adoption))?;
        self.set.has_new_entry.store(true, Relaxed);
        self.set.sharing.note_use();
        let mut trigger = Trigger::default();
        trigger.has_fired = has_fired;
        self.entry = KernelEntry::Ours {
            adoption,
            is_hot: false,
            trigger,
        };
        Ok(())
    }

    /// Wakes a sleeper without the set's waker: a change to an entry reports the socket's state anew.
    #[cold]
    pub fn raise_kernel_event(&self) {
        if let Some(adoption) = self.adoption().filter(|_| !self.was_restored_by_other()) {
            let _ = self.replace(our_entry(adoption));
        }
    }

    fn add(&self, interest: Interest) -> Result<()> {
        self.set.control(Operation::Add(interest), self.fd)
    }

    fn delete(&self) -> Result<()> {
        self.set.control(Operation::Delete, self.fd)
    }

    fn replace(&self, new: Interest) -> Result<()> {
        if !self.has(EPOLLEXCLUSIVE) {
            return self.set.control(Operation::Modify(new), self.fd);
        }
        // The kernel lets no entry be changed into an exclusive one, or out of it.
        self.delete()?;
        let undo = |_: &Errno| _ = self.interest.map(|interest| self.add(interest));
        self.add(new).inspect_err(undo)
    }

    fn add_doorbell_for(&self, adoption: Adoption, doorbell: Option<RawFd>) -> Result<()> {
        let data = Token::Doorbell(adoption.slot).encode();
        let events = (EPOLLIN | EPOLLET) as u32;
        let add = Operation::Add(Interest { events, data });
        match doorbell.map(|doorbell| self.set.control(add, doorbell)) {
            // Another fd of this socket is in the set, and the one doorbell serves them all.
            None | Some(Err(Errno::EXIST)) => Ok(()),
            Some(added) => added,
        }
    }

    /// For a registration that was adopted before its socket had this doorbell.
    pub(super) fn add_doorbell(&self, doorbell: Option<RawFd>) -> Result<()> {
        let adoption = self.adoption().filter(|_| self.set.may_have_waiter());
        adoption.map_or(Ok(()), |adoption| self.add_doorbell_for(adoption, doorbell))
    }

    pub fn remove_doorbell(&self, doorbell: Option<RawFd>) {
        if let (Some(doorbell), Some(_)) = (doorbell, self.adoption()) {
            // The doorbell has gone already if another fd of the socket was in this set.
            let _ = self.set.control(Operation::Delete, doorbell);
        }
    }

    /// Gives the program its own entry back, if the registration is adopted.
    pub fn restore(&mut self) {
        let Some(adoption) = self.adoption() else {
            return;
        };
        let (has_fired, is_restored) = (self.has_fired_on_ring(), self.was_restored_by_other());
        if self.has(EPOLLONESHOT) && self.set.sharing.has_forked_holder() {
            // Another holder that restored it too would arm it a second time.
            holders::note_registration(self.fd);
        }
        // These fail only if the set or the entry has gone, or the kernel has no memory.
        let _ = match self.interest {
            _ if is_restored => Ok(()),
            Some(interest) if !has_fired => self.replace(interest),
            _ => self.delete(),
        };
        self.entry = match has_fired && !is_restored {
            true => KernelEntry::Parked,
            false => KernelEntry::Programs,
        };
        self.is_spent.set(false);
        self.refusals.set(0);
        self.set.remove_member(adoption);
    }

    /// Whether another process has taken our entry out of the set since a fork, and may have changed the program's.
    fn was_restored_by_other(&self) -> bool {
        let is_not_ours =
            |entry: Option<Interest>| entry.is_none_or(|entry| Token::decode(entry.data).is_none());
        self.set.sharing.has_crossed_fork()
            && holders::has_others_registration(self.fd)
            && self.set.look_up(self.fd).is_ok_and(is_not_ours)
    }

    /// Gives a one-shot that fired on the ring an entry, so that a process without our record can arm it again.
    pub fn unpark(&mut self) {
        if let (KernelEntry::Parked, Some(interest)) = (&self.entry, self.interest)
            && self.add(interest.disarmed()).is_ok()
        {
            self.entry = KernelEntry::Programs;
            self.is_spent.set(true);
        }
    }

    /// For a `vfork` child: silences our entries, and leaves the record for the parent's next wait to put right.
    pub fn silence_in_kernel(&mut self, doorbell: Option<RawFd>) {
        if self.is_adopted() {
            let disarm = |interest: Interest| Operation::Modify(interest.disarmed());
            let operation = self.interest.map_or(Operation::Delete, disarm);
            // This fails only if the child has closed the fds.
            let _ = self.set.control(operation, self.fd);
            self.remove_doorbell(doorbell);
            self.make_hot();
        }
    }

    /// After [`Self::silence_in_kernel`]: registers the file that has the fd now, which may be a proxy socket.
    pub fn register_in_kernel(&mut self) {
        if sys::tcp::is_tcp(self.fd)
            && let Some((trigger, mut interest)) = self.trigger()
        {
            // The parent would otherwise delete the entry of a one-shot that has fired.
            if std::mem::take(&mut trigger.has_fired) {
                interest = interest.disarmed();
            }
            self.interest = Some(interest);
            let _ = (self.delete(), self.add(interest));
        }
    }

    /// Takes the entry out of the kernel's set, before the fd is given to another file. An ancestor's
    /// set is left alone: the entry there is for the ancestor's fd, which does not change.
    pub fn withdraw(&mut self) {
        if self.set.sharing.is_ancestors() {
            self.dismiss();
            if self.has_fired_on_ring() {
                self.entry = KernelEntry::Parked;
            } else if !matches!(self.entry, KernelEntry::Parked) {
                self.entry = KernelEntry::Withdrawn;
            }
            return HAS_WITHDRAWN.store(true, SeqCst);
        }
        self.restore();
        if !self.has_programs_entry() {
            return;
        }
        let has_fired = self.has(EPOLLONESHOT) && self.has_kernel_fired() == Some(true);
        let was_there = self.delete().is_ok();
        self.interest = self.interest.filter(|_| was_there);
        self.entry = match has_fired || !was_there {
            true => KernelEntry::Parked,
            false => KernelEntry::Withdrawn,
        };
    }

    /// After [`Self::withdraw`]: registers the fd's new file. In an ancestor's set, that waits until
    /// this process has waited on the set, unless the set is nested and so is waited on unseen.
    pub fn reinstate(&mut self) {
        let sharing = &self.set.sharing;
        if let (KernelEntry::Withdrawn, Some(interest)) = (&self.entry, self.interest)
            && (!sharing.is_ancestors() || sharing.is_claimed() || self.set.is_nested.load(SeqCst))
        {
            // An ancestor that has taken the new file has registered it too, by a newer record than ours.
            let is_stale = sharing.has_live_ancestor() && holders::has_others_registration(self.fd);
            self.entry = match if is_stale { Ok(()) } else { self.add(interest) } {
                // Another holder of the new file may have been first.
                Ok(()) | Err(Errno::EXIST) => KernelEntry::Programs,
                // The program's next change tries again, and gets the error.
                Err(_) => KernelEntry::Parked,
            };
        }
    }

    /// Ends the record, and the kernel's entry too.
    pub(super) fn unregister(self, doorbell: Option<RawFd>) {
        self.remove_doorbell(doorbell);
        // This fails only if there is no entry.
        let _ = self.delete();
        self.dismiss();
    }

    /// Takes the registration from the set's members, without touching the kernel's set. Drop it afterwards.
    pub fn dismiss(&self) {
        self.adoption().inspect(|&own| self.set.remove_member(own));
    }
}
