//! Leaving the rings, with no help from the peer.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rsocket_verbs::{Descriptor, Freeze};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::leftover::Leftover;
use super::search::Search;
use super::{Path, State};
use crate::reason::Reason;
use crate::runtime::log::Level;
use crate::sys::{self, tcp};
use crate::{epoll, process};

impl State {
    /// Records why the connection is on TCP. A final reason is never replaced.
    pub(super) fn explain(&mut self, reason: Reason) {
        if reason.is_inherited() {
            self.legacy.get_or_insert_with(|| reason.clone());
        }
        if self.reason.is_final() || self.reason == reason {
            return;
        }
        let level = match reason {
            Reason::Fault(_) => Level::Error,
            Reason::Failed(_) | Reason::Budget(_) | Reason::NoNetlink(_) | Reason::UnmappedUser => {
                Level::Warn
            }
            // It is said at each upgrade's first step, and again at the close if it stays true.
            Reason::NoAnswer => Level::Debug,
            _ if self.addresses.is_some() => Level::Info,
            _ => Level::Debug,
        };
        self.log(level, format_args!("on TCP, because {reason}"));
        self.reason = reason;
    }

    /// Puts the connection on TCP. Bytes that have arrived on the ring are still read first.
    #[cold]
    pub fn hand_back(&mut self, reason: Reason) {
        let is_open =
            matches!(&self.path, Path::Tcp(search) if search.is_open()) || self.link().is_some();
        if is_open && !process::owns_memory() {
            // A `vfork` child must not close its parent's descriptors. Stopping wakes the parent,
            // which does the rest.
            if let Some(link) = self.link() {
                let _ = link.stream.stop();
            }
            return self.explain(reason);
        }
        if let Path::Tcp(search) = &mut self.path {
            search.pause();
        }
        self.retire(false);
        self.explain(reason);
    }

    /// Closes every descriptor of ours that the connection holds.
    pub fn give_way(&mut self) {
        match &mut self.path {
            Path::Tcp(search) => search.pause(),
            Path::Rings(_) => self.hand_back(Reason::Budget("descriptors")),
            Path::Draining(_) => {}
        }
    }

    /// Drops the rings, keeping what is unread. If the stream cannot be whole, or `reset` says so,
    /// the connection is reset; as after a real reset, what had arrived can still be read.
    pub(super) fn retire(&mut self, reset: bool) {
        let fd = self.fd();
        let Some(link) = self.link() else { return };
        let stream = &mut link.stream;
        let is_whole = stream.stop() == Freeze::Done && stream.fault().is_none();
        let (fault, received, sent) = (
            stream.fault(),
            stream.inbound().received(),
            stream.outbound().sent(),
        );
        let mut leftover = Leftover::new(stream, link.upgrades);
        if reset || !is_whole && received + sent > 0 {
            // A reader that is in the kernel has no way to what we would take from there.
            if stream.inbound().is_offering() {
                leftover.absorb(fd);
            }
            tcp::reset(fd);
        }
        let doorbell = self.doorbell();
        self.watches
            .iter()
            .for_each(|watch| watch.forget_doorbell(doorbell));
        self.counters.ring_received += received;
        self.counters.ring_sent += sent;
        self.path = Path::Draining(Box::new(leftover));
        if let Some(fault) = fault {
            self.explain(Reason::Fault(fault));
        }
        self.finish_draining();
        epoll::notify_all(&mut self.watches);
    }

    /// Returns wholly to the kernel once nothing is left over.
    pub(super) fn finish_draining(&mut self) {
        if let Path::Draining(leftover) = &mut self.path
            && leftover.unread() == 0
        {
            self.path = Path::Tcp(Search::new(leftover.upgrades));
            self.clear_ring_tags();
            if let Some(linger) = self.own_linger.take() {
                tcp::swap_linger(self.fd(), linger);
            }
        }
        if !self.reads_ring() {
            self.watches.retain_mut(|watch| watch.return_to_kernel());
        }
    }

    /// Bytes that only we can deliver.
    pub fn unread(&mut self) -> usize {
        match &mut self.path {
            Path::Tcp(_) => 0,
            Path::Rings(link) => link.stream.inbound().unread(),
            Path::Draining(leftover) => leftover.unread(),
        }
    }

    pub fn prepare_to_fork(&mut self) {
        self.hand_back(Reason::Forked);
        self.shared = true;
        if let Path::Draining(leftover) = &mut self.path
            && leftover.share().is_err()
        {
            self.abandon("the process has no memory left to share them with its child");
        }
    }

    /// Other threads and later destructors may go on reading, so nothing is dropped.
    pub fn prepare_to_exit(&mut self) {
        if let Some(link) = self.link() {
            let _ = link.stream.stop();
            self.log_ending("open at exit");
            self.reason = Reason::Closed;
        }
        self.reset_on_close_if_unread();
    }

    /// As Linux does at the last close.
    pub(super) fn reset_on_close_if_unread(&mut self) {
        if self.unread() > 0 && !self.shared {
            let linger = tcp::swap_linger(self.fd(), Some(Duration::ZERO));
            self.own_linger.get_or_insert(linger);
        }
    }

    /// Hands back a socket that is going to a reader that the hooks cannot follow. That reader
    /// must not miss unread bytes in silence, so the connection is reset if there are any.
    pub fn leave_hooks(&mut self, reason: Reason) {
        self.hand_back(reason);
        if self.unread() > 0 {
            self.abandon("its next reader is out of the library's reach");
        }
    }

    /// Hands back a socket that a new program will inherit as `fd`. If bytes are unread and another
    /// process can still read them, the program gets an unconnected socket in its place.
    pub fn bequeath(&mut self, fd: RawFd) {
        self.hand_back(Reason::Inherited);
        let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
        if self.unread() > 0
            && (self.shared || !process::owns_memory())
            && let Ok(unconnected) = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)
        {
            self.log(
                Level::Warn,
                format_args!("withheld from a new program, which would miss unread bytes"),
            );
            return sys::replace(fd, Descriptor::transient(unconnected).as_raw_fd());
        }
        self.leave_hooks(Reason::Inherited);
    }

    /// The socket is about to be sent to another process.
    pub fn pass_on(&mut self) {
        self.leave_hooks(Reason::Passed);
        self.shared = true;
    }

    /// The program is about to reset the connection, which drops what is unread.
    pub fn disconnect(&mut self) {
        self.hand_back(Reason::Feature("a disconnect"));
        self.discard();
    }

    fn discard(&mut self) {
        if let Path::Draining(leftover) = &mut self.path {
            leftover.discard();
        }
        self.finish_draining();
    }

    fn abandon(&mut self, cause: &str) {
        let unread = self.unread();
        self.log(
            Level::Error,
            format_args!("reset with {unread} bytes unread, because {cause}"),
        );
        tcp::reset(self.fd());
        self.discard();
    }
}
