//! Changing what the kernel holds for a registration: adopting it, and giving it back.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{
    EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLPRI, EPOLLRDHUP,
    EPOLLRDNORM, EPOLLWRNORM,
};
use rustix::io::{Errno, Result};

use super::{Adopted, Entry, Interest, Published, Watch};
use crate::epoll::Set;
use crate::epoll::membership::{Adoption, Home, Operation};
use crate::epoll::sharing::HAS_WITHDRAWN;
use crate::epoll::token::Token;
use crate::fd::Handle;
use crate::share::holders;
use crate::socket::Socket;
use crate::sys;

const SOCKET_EVENTS: u32 =
    (EPOLLIN | EPOLLRDNORM | EPOLLOUT | EPOLLWRNORM | EPOLLPRI | EPOLLRDHUP | EPOLLET) as u32;
const DOORBELL_EVENTS: u32 = (EPOLLIN | EPOLLET) as u32;

/// Most one-shots are armed again long before they have held an upgrade up this often.
const FIRST_LOOK_UP: u32 = 64;

fn ours(adoption: Adoption) -> Interest {
    Interest {
        events: SOCKET_EVENTS,
        data: Token::Socket(adoption.key).encode(),
    }
}

/// The nearest to a one-shot that has fired. Unlike that, it reports an error or a hang-up, once.
fn disarmed(interest: Interest) -> Interest {
    Interest {
        events: EPOLLONESHOT as u32,
        ..interest
    }
}

impl Watch {
    pub(in crate::epoll) fn adopting_set(&self) -> Option<Handle<Set>> {
        self.adoption().map(|_| self.set.clone())
    }

    pub(in crate::epoll) fn is_in_open_set(&self) -> bool {
        self.set.is_live()
    }

    pub fn can_be_adopted(&self, is_being_armed: bool) -> bool {
        !self.set.is_out_of_reach()
            && (is_being_armed || !self.may_have_fired() || self.learn_whether_fired())
    }

    /// We do not see the kernel fire a one-shot that is the program's.
    pub(in crate::epoll) fn may_have_fired(&self) -> bool {
        self.is_the_programs() && self.has(EPOLLONESHOT) && !self.is_spent.get()
    }

    /// Asking is slow in a large set, so it is done less and less often. Returns whether we know.
    fn learn_whether_fired(&self) -> bool {
        let refusals = self.refusals.get().wrapping_add(1);
        self.refusals.set(refusals);
        if refusals < FIRST_LOOK_UP || !refusals.is_power_of_two() {
            return false;
        }
        let has_fired = self.has_kernel_fired();
        self.is_spent.set(has_fired == Some(true));
        // Another thread's wait could fire it at any moment.
        has_fired.is_some_and(|has_fired| has_fired || sys::is_single_threaded())
    }

    /// While the result lives, [`Self::adopt`] needs no new descriptor.
    pub fn reserve(&self, socket: &Handle<Socket>) -> Result<impl Drop + use<>> {
        struct Reservation(Handle<Set>, Adoption);
        impl Drop for Reservation {
            fn drop(&mut self) {
                self.0.dismiss(self.1);
            }
        }
        let (adoption, _) = self.set.admit(socket, true)?;
        Ok(Reservation(self.set.clone(), adoption))
    }

    pub fn adopt(&mut self, socket: &Handle<Socket>, doorbell: Option<RawFd>) -> Result<()> {
        let has_fired = match self.entry {
            Entry::Programs => self.is_spent.get(),
            Entry::Parked => true,
            Entry::Withdrawn => false,
            Entry::Ours(_) => return Ok(()),
        };
        // Bytes that are left over must be reported even with no descriptor to spare.
        let needs_waker = doorbell.is_some() || socket.is_native;
        let (adoption, home) = self.set.admit(socket, needs_waker)?;
        self.control_doorbell(home, doorbell, adoption)
            .and_then(|()| match self.entry {
                Entry::Programs => self.replace(Home::Main, home, ours(adoption)),
                _ => self.add(home, ours(adoption)),
            })
            .inspect_err(|_| self.set.dismiss(adoption))?;
        self.set.has_new_entry.store(true, Relaxed);
        self.set.is_inherited.store(false, Relaxed);
        self.entry = Entry::Ours(Adopted {
            socket: socket.clone(),
            adoption,
            is_hot: false,
            has_edge: false,
            arrivals: 0,
            has_fired,
            home,
            published: Published::default(),
        });
        Ok(())
    }

    /// Wakes a sleeper without the waker: a change to an entry reports the socket's state anew.
    #[cold]
    pub(in crate::epoll) fn raise_event(&self) {
        if let Entry::Ours(Adopted { adoption, home, .. }) = self.entry
            && !self.was_returned_by_other(home)
        {
            let _ = self.replace(home, home, ours(adoption));
        }
    }

    fn add(&self, home: Home, Interest { events, data }: Interest) -> Result<()> {
        self.set
            .control(home, Operation::Add, self.fd, events, data)
    }

    fn delete(&self, home: Home) -> Result<()> {
        self.set.control(home, Operation::Delete, self.fd, 0, 0)
    }

    fn replace(&self, from: Home, to: Home, new: Interest) -> Result<()> {
        if from != to {
            self.add(to, new)?;
            self.delete(from).inspect_err(|_| _ = self.delete(to))
        } else if self.has(EPOLLEXCLUSIVE) {
            // The kernel lets no entry be changed into such a one, or out of it.
            self.delete(from)?;
            let undo = |_: &Errno| _ = self.interest.map(|interest| self.add(from, interest));
            self.add(to, new).inspect_err(undo)
        } else {
            self.set
                .control(to, Operation::Modify, self.fd, new.events, new.data)
        }
    }

    /// Its set has become nested.
    pub(in crate::epoll) fn move_aside(&mut self, doorbell: Option<RawFd>) -> Result<()> {
        let Entry::Ours(Adopted {
            adoption,
            home: Home::Main,
            ..
        }) = self.entry
        else {
            return Ok(());
        };
        self.control_doorbell(Home::Side, doorbell, adoption)?;
        self.replace(Home::Main, Home::Side, ours(adoption))?;
        self.forget_doorbell(doorbell);
        if let Entry::Ours(adopted) = &mut self.entry {
            adopted.home = Home::Side;
        }
        Ok(())
    }

    fn control_doorbell(
        &self,
        home: Home,
        doorbell: Option<RawFd>,
        adoption: Adoption,
    ) -> Result<()> {
        let Some(doorbell) = doorbell else {
            return Ok(());
        };
        let token = Token::Doorbell(adoption.key).encode();
        match self
            .set
            .control(home, Operation::Add, doorbell, DOORBELL_EVENTS, token)
        {
            // Another number of this socket is in the set, and the doorbell heats them all.
            Err(Errno::EXIST) => Ok(()),
            added => added,
        }
    }

    /// For a socket that was adopted before it had a doorbell.
    pub fn add_doorbell(&self, doorbell: Option<RawFd>) -> Result<()> {
        match &self.entry {
            Entry::Ours(adopted) if self.is_live() => {
                self.control_doorbell(adopted.home, doorbell, adopted.adoption)
            }
            _ => Ok(()),
        }
    }

    pub fn forget_doorbell(&self, doorbell: Option<RawFd>) {
        if let (Some(doorbell), Entry::Ours(adopted)) = (doorbell, &self.entry) {
            // It has gone already if another number of the socket was in this set.
            let _ = self
                .set
                .control(adopted.home, Operation::Delete, doorbell, 0, 0);
        }
    }

    /// Gives the program its own registration back. Returns false if there is none left to record.
    pub fn return_to_kernel(&mut self) -> bool {
        self.give_back();
        self.is_registered()
    }

    fn give_back(&mut self) {
        let Entry::Ours(adopted) = &self.entry else {
            return;
        };
        let (adoption, home) = (adopted.adoption, adopted.home);
        // The kernel's socket behind a native one would report a hang-up for ever.
        let has_fired = adopted.has_fired || adopted.socket.is_native;
        let is_stale = self.was_returned_by_other(home);
        if self.has(EPOLLONESHOT) && self.set.sharing.has_forked_holder() {
            // Another holder that gave it back too would arm it a second time.
            holders::note_registration(self.fd);
        }
        // These fail only if the set or the registration has gone, or the kernel has no memory.
        let _ = match self.interest {
            _ if is_stale => Ok(()),
            Some(interest) if !has_fired => self.replace(home, Home::Main, interest),
            _ => self.delete(home),
        };
        self.entry = if has_fired && !is_stale {
            Entry::Parked
        } else {
            Entry::Programs
        };
        self.is_spent.set(false);
        self.refusals.set(0);
        self.set.dismiss(adoption);
    }

    /// Whether another process has taken our entry out of the set since a fork, and may have changed the program's.
    fn was_returned_by_other(&self, home: Home) -> bool {
        self.set.sharing.has_crossed_fork()
            && holders::has_others_registration(self.fd)
            && self.set.look_up(self.fd).is_ok_and(|entry| {
                entry.map_or(home == Home::Main, |entry| {
                    Token::decode(entry.data).is_none()
                })
            })
    }

    /// Gives a one-shot that fired on the ring an entry, so that a process without our record can arm it again.
    pub(in crate::epoll) fn unpark(&mut self) {
        if let (Entry::Parked, Some(interest)) = (&self.entry, self.interest)
            && self.add(Home::Main, disarmed(interest)).is_ok()
        {
            self.entry = Entry::Programs;
            self.is_spent.set(true);
        }
    }

    /// For a `vfork` child: silences our entries, and leaves the record for the parent's next wait to put right.
    pub(in crate::epoll) fn disarm_in_kernel(&mut self, doorbell: Option<RawFd>) {
        if let Entry::Ours(Adopted { home, .. }) = self.entry {
            // These fail only if the child has closed the descriptors.
            let _ = match self.interest.map(disarmed) {
                Some(Interest { events, data }) => {
                    self.set
                        .control(home, Operation::Modify, self.fd, events, data)
                }
                None => self.delete(home),
            };
            self.forget_doorbell(doorbell);
            self.make_hot();
        }
    }

    /// After [`Self::disarm_in_kernel`]: registers the file that has the number now, which may be a stand-in.
    pub(in crate::epoll) fn register_in_kernel(&mut self) {
        if let (Entry::Ours(adopted), Some(interest)) = (&mut self.entry, self.interest)
            && sys::tcp::is_tcp(self.fd)
        {
            // The parent would otherwise delete the entry of a one-shot that has fired.
            let interest = if std::mem::take(&mut adopted.has_fired) {
                disarmed(interest)
            } else {
                interest
            };
            self.interest = Some(interest);
            let _ = (self.delete(Home::Main), self.add(Home::Main, interest));
        }
    }

    /// Takes it out of the kernel's set, before its number is given to another file. An ancestor's
    /// set is left alone: the entry there is for the ancestor's descriptor, which does not change.
    pub fn withdraw(&mut self) {
        if self.set.is_foreign() {
            self.adoption()
                .inspect(|&adoption| self.set.dismiss(adoption));
            self.entry = match &self.entry {
                Entry::Parked
                | Entry::Ours(Adopted {
                    has_fired: true, ..
                }) => Entry::Parked,
                _ => Entry::Withdrawn,
            };
            return HAS_WITHDRAWN.store(true, SeqCst);
        }
        self.give_back();
        if !self.is_the_programs() {
            return;
        }
        let has_fired = self.has(EPOLLONESHOT) && self.has_kernel_fired() == Some(true);
        let was_there = self.delete(Home::Main).is_ok();
        self.interest = self.interest.filter(|_| was_there);
        self.entry = if has_fired || !was_there {
            Entry::Parked
        } else {
            Entry::Withdrawn
        };
    }

    /// Registers the file that has the number now; in an ancestor's set, only once we wait on that.
    /// Returns false if there is nothing left to record.
    pub fn restore(&mut self) -> bool {
        if let (Entry::Withdrawn, Some(interest)) = (&self.entry, self.interest)
            && (!self.set.is_foreign() || self.set.is_claimed())
        {
            // An ancestor that has taken the new file has registered it too, by a record that is newer than ours.
            let is_stale =
                self.set.has_live_ancestor() && holders::has_others_registration(self.fd);
            let added = if is_stale {
                Ok(())
            } else {
                self.add(Home::Main, interest)
            };
            self.entry = match added {
                // Another holder of the new file may have been first.
                Ok(()) | Err(Errno::EXIST) => Entry::Programs,
                // The program's next change tries again, and gets the error.
                Err(_) => Entry::Parked,
            };
        }
        self.is_registered()
    }

    /// Of a one-shot that is the program's. The kernel clears its events as it fires.
    fn has_kernel_fired(&self) -> Option<bool> {
        let entry = self.set.look_up(self.fd).ok()??;
        Some(entry.events & EPOLLERR as u32 == 0)
    }

    /// Its descriptor is about to be closed. The kernel keeps the entry while the socket has others.
    pub fn close(mut self) {
        // In a set that we have not used since a fork, the entry may be serving the other process.
        if !self.set.is_inherited.load(Relaxed) {
            self.give_back();
        }
        self.abandon();
    }

    /// As [`Self::close`], when a private fd is to keep the file open, and with it the kernel's entry.
    pub fn unregister(self, doorbell: Option<RawFd>) {
        self.forget_doorbell(doorbell);
        // It fails only if there is no entry.
        let _ = self.delete(if self.is_aside() {
            Home::Side
        } else {
            Home::Main
        });
        self.abandon();
    }

    /// As [`Self::close`], while the socket has another number here. No later wait could give it back.
    pub fn outlive(mut self) {
        if !self.set.is_foreign() {
            self.give_back();
        }
        self.abandon();
    }

    /// Its native socket is becoming an ordinary one, whose registration is the kernel's alone.
    pub fn release_to_kernel(mut self) {
        let has_fired = matches!(
            self.entry,
            Entry::Ours(Adopted {
                has_fired: true,
                ..
            })
        );
        self.give_back();
        if let Some(interest) = self.interest {
            let interest = if has_fired {
                disarmed(interest)
            } else {
                interest
            };
            // It fails only if the set has gone, or the kernel has no memory.
            let _ = self.add(Home::Main, interest);
        }
    }

    /// Forgets it without touching the kernel's set.
    pub fn abandon(self) {
        self.adoption()
            .inspect(|&adoption| self.set.dismiss(adoption));
    }
}
