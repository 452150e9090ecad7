//! `epoll_ctl` on a socket. While the socket is read from a ring its registration is
//! [*adopted*](crate::registration), and a call changes only our record, with no system call.

use std::os::fd::RawFd;
use std::sync::Arc;

use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP,
    EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLWAKEUP, c_int, epoll_event,
};
use rustix::io::{Errno, Result};

use crate::registration::{Interest, KernelSet, Registration, Registrations};
use crate::registry::{LockedSocket, Socket, TcpConnection, holding, proxy, registrations};
use crate::stats::reason::Reason;

/// All that Linux allows in a registration with `EPOLLEXCLUSIVE`.
const EXCLUSIVE_EVENTS: u32 =
    (EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE) as u32;

/// One call, about the registration of `fd` in `set`.
struct Control<'a> {
    set: &'a Arc<KernelSet>,
    fd: RawFd,
    /// The program's `epoll_ctl`, with the operation given.
    kernel: &'a dyn Fn(c_int) -> Result<usize>,
}

pub fn control(
    set: &Arc<KernelSet>,
    socket: &Socket,
    (operation, fd): (c_int, RawFd),
    event: Option<epoll_event>,
    kernel: &dyn Fn(c_int) -> Result<usize>,
) -> Result<usize> {
    let interest = event.map(Interest::from);
    let is_exclusive = interest.is_some_and(|interest| interest.has(EPOLLEXCLUSIVE));
    set.sharing.note_use();
    let (mut socket, call) = (socket.lock_and_take_proxy(), Control { set, fd, kernel });
    socket.with_connection(|connection| proxy::before_registration_change(connection, set));
    let is_allowed = |interest: Interest| !is_exclusive || interest.events & !EXCLUSIVE_EVENTS == 0;
    let result = match (operation, interest) {
        (EPOLL_CTL_ADD, Some(interest)) if is_allowed(interest) => call.add(&mut socket, interest),
        (EPOLL_CTL_MOD, Some(interest)) if !is_exclusive => call.modify(&mut socket, interest),
        (EPOLL_CTL_DEL, _) => call.delete(socket.registrations()),
        // The call is wrong in a way that the kernel finds before it looks at the set.
        _ => kernel(operation),
    };
    // This comes last, because the fd may have changed to a proxy socket.
    if set.sharing.has_crossed_fork() {
        socket.with_connection(|connection| holding::note_shared_registration(&connection.host));
    }
    result
}

impl Control<'_> {
    /// Fails for an adopted entry that the program has deleted, which the kernel would still find.
    #[inline]
    fn find_registered(&self, registrations: &Registrations) -> Result<Option<usize>> {
        match registrations.find(self.set, self.fd) {
            Some(index) if registrations[index].is_deleted() => Err(Errno::NOENT),
            found => Ok(found),
        }
    }

    fn add(&self, socket: &mut LockedSocket<'_>, interest: Interest) -> Result<usize> {
        let registrations = socket.registrations();
        if let Some(index) = registrations.find(self.set, self.fd) {
            if registrations[index].has_programs_entry() {
                // Another process that shares the set may have deleted it.
                (self.kernel)(EPOLL_CTL_ADD)?;
            } else if !registrations[index].is_deleted() {
                return Err(Errno::EXIST);
            }
            registrations.change(index, Some(interest));
            return Ok(0);
        }
        registrations.retain(|entry| entry.set.may_have_waiter());
        if socket.with_connection(|connection| connection.reads_ring())
            && self.set.is_out_of_reach()
        {
            let reason = Reason::Interrupted("added it to a nested or shared epoll set");
            socket.leave_hooks(reason);
        }
        if socket.reads_ring() {
            let Err(errno) = self.adopt_new(socket, interest) else {
                return Ok(0);
            };
            socket.fall_back(Reason::NO_REGISTRATIONS);
            if socket.reads_ring() {
                // The program's own entry would never report the bytes that are left over.
                let lacks_fds = errno == Errno::MFILE;
                return Err(if lacks_fds { Errno::NOMEM } else { errno });
            }
        }
        (self.kernel)(EPOLL_CTL_ADD)?;
        let entry = Registration::recorded(self.set, self.fd, interest);
        socket.registrations().push(entry);
        Ok(0)
    }

    fn adopt_new(&self, socket: &mut LockedSocket<'_>, interest: Interest) -> Result<()> {
        let mut entry = Registration::parked(self.set, self.fd, interest);
        let doorbell = socket.doorbell();
        entry.adopt(doorbell, doorbell.is_some() || !socket.has_kernel_events())?;
        let registrations = socket.registrations();
        registrations.push(entry);
        registrations.change(registrations.len() - 1, Some(interest));
        Ok(())
    }

    fn modify(&self, socket: &mut LockedSocket<'_>, interest: Interest) -> Result<usize> {
        if !socket.reads_ring() {
            socket.with_connection(|connection| self.adopt_while_arming(connection));
        }
        let registrations = socket.registrations();
        let Some(index) = self.find_registered(registrations)? else {
            return (self.kernel)(EPOLL_CTL_MOD);
        };
        let entry = &mut registrations[index];
        if entry.has(EPOLLEXCLUSIVE) {
            return Err(Errno::INVAL);
        } else if entry.adoption().is_some() {
            registrations.change(index, Some(interest));
            return Ok(0);
        }
        match (self.kernel)(EPOLL_CTL_MOD) {
            // We took it out of the kernel's set, and no other process has put it back.
            Err(Errno::NOENT) if !entry.has_programs_entry() => (self.kernel)(EPOLL_CTL_ADD),
            result => result,
        }?;
        *entry = Registration::recorded(self.set, self.fd, interest);
        Ok(0)
    }

    /// Only as the program arms a one-shot do we know that it has not fired, so that is the moment to
    /// offer the ring. If the socket has another, the two are never armed at once, and this one is
    /// adopted ahead of the offer.
    fn adopt_while_arming(&self, connection: &mut TcpConnection) {
        if let index @ Some(_) = registrations(connection).find(self.set, self.fd) {
            connection.try_offer(index);
        }
        let (doorbell, entries) = (connection.doorbell(), registrations(connection));
        let Some(index) = doorbell.and(entries.find(self.set, self.fd)) else {
            return;
        };
        let uncertain = entries.iter().filter(|entry| entry.may_have_fired());
        let (uncertain, entry) = (uncertain.count(), &mut entries[index]);
        if uncertain > 1 && entry.has(EPOLLONESHOT) && entry.can_be_adopted(true) {
            // The entry stays the program's if this fails.
            let _ = entry.adopt(doorbell, true);
        }
    }

    fn delete(&self, registrations: &mut Registrations) -> Result<usize> {
        let Some(index) = self.find_registered(registrations)? else {
            return (self.kernel)(EPOLL_CTL_DEL);
        };
        if registrations[index].adoption().is_some() {
            registrations.change(index, None);
            return Ok(0);
        }
        let is_in_kernel = registrations.swap_remove(index).has_programs_entry();
        (self.kernel)(EPOLL_CTL_DEL).or_else(|errno| if is_in_kernel { Err(errno) } else { Ok(0) })
    }
}

/// For an io_uring's `EPOLL_CTL`: makes the kernel's set refuse a change to `fd` with `errno`, as
/// [`control`] has just done. Only an adopted entry can make the two disagree.
pub fn prepare_kernel_to_refuse(set: &KernelSet, socket: &Socket, fd: RawFd, errno: Errno) {
    let mut socket = socket.lock_and_take_proxy();
    let (doorbell, registrations) = (socket.doorbell(), socket.registrations());
    let entry = registrations.in_set(set).find(|entry| entry.fd == fd);
    let Some(entry) = entry.filter(|entry| !entry.has_programs_entry()) else {
        return;
    };
    if entry.is_deleted() {
        if registrations.purge_deleted(fd, doorbell).is_err() {
            socket.fall_back(Reason::NO_REGISTRATIONS);
        }
    } else if errno == Errno::INVAL && entry.has(EPOLLEXCLUSIVE) {
        let action = "submitted a change to an epoll set that only the kernel can refuse";
        socket.leave_hooks(Reason::Interrupted(action));
    }
}
