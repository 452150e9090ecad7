//! Holding a [stand-in](crate::share::relay) in place of the real socket.
//!
//! Once a relay has started, every holder takes it at its next call. The last one left asks for the
//! real socket back.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use rsocket_sys::Descriptor;
use rustix::io::{Errno, Result};
use rustix::net::{self, Shutdown};

use super::leftover::Leftover;
use super::search::Search;
use super::{Path, Socket, State};
use crate::epoll::{self, Watch};
use crate::fd::{Handle, tags};
use crate::runtime::log::Level;
use crate::runtime::process;
use crate::share::holders::family::Gap;
use crate::share::holders::{Sharing, has_others_registration};
use crate::share::relay::addresses::Endpoint;
use crate::share::relay::{Origin, Ticket};
use crate::stats::reason::Reason;
use crate::sys::lease::Lease;
use crate::sys::option_table::OptionId;
use crate::sys::{self, pair, sandbox, tcp};
use crate::{limits, namespaces};

/// Which file a socket's numbers name, the real socket or a stand-in, and any change that is due.
#[derive(Default)]
pub(super) struct Relaying {
    /// Of the real socket, once it has been upgraded.
    pub inode: Option<u64>,
    /// Of the socket that its numbers named before they last changed files.
    former_inode: Option<u64>,
    /// A relay may have taken over, with a stand-in that this process has yet to take.
    pub may_move: bool,
    pub ticket: Option<Ticket>,
    /// Held from the start of a relay until this process next locks the socket, as a fork does.
    pub lease: Option<Lease>,
    /// Why it could not be taken.
    pub stranded: Option<Errno>,
    /// Set while its numbers are a stand-in's.
    pub stand_in: Option<Box<Ticket>>,
    /// The stand-in's label, for when a seccomp filter could kill for reading it.
    pub origin: Option<Box<Origin>>,
    /// Times that an option that needs TCP has been set on a stand-in, or has called for one.
    pub relayed_marks: u8,
}

impl Relaying {
    pub fn note_fallback_option(&mut self) {
        let is_relayed = self.stand_in.is_some();
        self.relayed_marks = self.relayed_marks.saturating_add(is_relayed.into());
    }
}

impl State {
    /// The caller's numbers for the real socket. A `vfork` child's may differ from the table's.
    pub(super) fn real_numbers(&self, also: RawFd) -> Vec<RawFd> {
        let numbers = self.fds.iter().copied().chain([also]);
        numbers
            .filter(|&fd| sys::inode(fd) == self.relaying.inode)
            .collect()
    }

    /// The ticket of a relay that has taken over, with a stand-in that this process has yet to take.
    pub(super) fn successor(&mut self) -> Option<Ticket> {
        match &mut self.path {
            Path::Draining(leftover) => self.relaying.ticket.or(leftover.successor()),
            _ => self.relaying.ticket,
        }
    }

    /// Takes the stand-in, if another holder has started a relay.
    #[cold]
    pub(super) fn follow(&mut self) {
        self.follow_with(None);
    }

    /// `proxy` spares the relay's starter from asking for it.
    pub(super) fn follow_with(&mut self, proxy: Option<Descriptor>) {
        let Some(ticket) = self.successor() else {
            self.relaying.may_move &= matches!(self.path, Path::Draining(_));
            return;
        };
        if !process::owns_memory() {
            return;
        }
        let lease = self.relaying.lease.take();
        match proxy.map_or_else(|| ticket.fetch_stand_in(), Ok) {
            Ok(stand_in) => self.take_stand_in(ticket, stand_in),
            // That matters only if this holder goes on to use the socket.
            Err(errno) => {
                self.relaying.stranded = Some(errno);
                if lease.is_some() {
                    // From now on a holder's lock keeps the stand-in.
                    self.shared.get_or_insert_with(Sharing::new);
                    self.show_again();
                }
            }
        }
    }

    /// Before a read, a write or a wait: a holder that could not take its stand-in would miss bytes.
    #[inline(always)]
    pub(super) fn reset_if_stranded(&mut self) {
        if self.relaying.stranded.is_some() {
            self.reset_stranded();
        }
    }

    #[cold]
    fn reset_stranded(&mut self) {
        self.disconnect_if_stranded(-1);
        self.forget_rings();
        let _ = net::shutdown(sys::borrow(self.fd()), Shutdown::Both);
        // The relay has the socket too, and may take its error first.
        self.owes_reset = true;
    }

    /// Before a reader beyond the hooks gets the socket, perhaps as `fd`. If the relay takes the
    /// reset's error, that reader gets `ENOTCONN`, where a shutdown would give it an end of file.
    pub(super) fn disconnect_if_stranded(&self, fd: RawFd) {
        if let Some(errno) = self.relaying.stranded
            && let Some(&real) = self.real_numbers(fd).first()
        {
            self.log(
                Level::Error,
                format_args!("reset, because its relay cannot be reached: {errno}"),
            );
            let _ = net::connect_unspec(sys::borrow(real));
        }
    }

    fn forget_rings(&mut self) {
        self.retire(false);
        self.path = Path::Tcp(Search::new(1));
        let relaying = &mut self.relaying;
        (relaying.ticket, relaying.stranded, relaying.may_move) = (None, None, false);
        self.clear_ring_tags();
        self.finish_draining();
    }

    fn take_stand_in(&mut self, ticket: Ticket, stand_in: Descriptor) {
        rsocket_sys::fault_point!("stand_in.fetched");
        // An entry that was given back in an ancestor's set would be reported beside the stand-in's.
        self.watches.iter_mut().for_each(Watch::withdraw);
        self.forget_rings();
        self.relaying.origin = Origin::attached_to(stand_in.as_raw_fd()).map(Box::new);
        self.replace_file(self.real_numbers(-1), stand_in);
        self.relaying.stand_in = Some(Box::new(ticket));
        rsocket_sys::fault_point!("stand_in.in_place");
        self.log(
            Level::Info,
            format_args!("a relay delivers its unread bytes, through a stand-in"),
        );
    }

    /// Before the last close: while the relay has a copy of the stand-in, epoll sets go on reporting it.
    pub(super) fn release_stand_in(&self) {
        if let Some(ticket) = &self.relaying.stand_in
            && (self.shared.is_some() || !self.watches.is_empty())
            && !sys::sandbox::is_deadly()
        {
            ticket.release_stand_in();
        }
    }

    /// For the stand-in's only holder. Fails unless the real socket is back in its place.
    pub(super) fn leave_stand_in(
        &mut self,
        socket: &Handle<Socket>,
    ) -> std::result::Result<(), Reason> {
        namespaces::check_relay()?;
        limits::check_relay(self.fd())?;
        self.take_real_socket(socket)
    }

    /// Leaves a relay that has nothing to deliver, if no other holder or reader needs it. Returns whether it has.
    pub(super) fn leave_idle_relay(&mut self, socket: &Handle<Socket>) -> bool {
        let fd = self.fd();
        let is_alone =
            |sharing: &Sharing| sharing.check_alone(fd).is_ok() && !has_others_registration(fd);
        self.relaying.stand_in.is_some()
            && !self.reason.is_final()
            && tcp::queued(fd) == 0
            && self.shared.iter().all(is_alone)
            && self.take_real_socket(socket).is_ok()
    }

    fn take_real_socket(&mut self, socket: &Handle<Socket>) -> std::result::Result<(), Reason> {
        let fd = self.fd();
        // A program that inherited it may have started kernel TLS, whose state cannot be copied.
        if let Some(id) = sys::settings::find_fallback_option(fd) {
            return Err(Reason::Option(id));
        }
        // Afterwards it would be too late to find that an epoll set lacks a descriptor.
        let reserved: Result<Vec<_>> = self
            .watches
            .iter()
            .map(|watch| watch.reserve(socket))
            .collect();
        let Some(real) = self.recall_real_socket(reserved.is_ok()) else {
            self.clear_ring_tags();
            return Err(Reason::StandIn);
        };
        rsocket_sys::fault_point!("recall.fetched");
        // The relay has closed its end, after the last bytes that it took.
        let unread = pair::read_to_end(fd);
        let uncopied = self
            .relaying
            .stand_in
            .as_ref()
            .map(|ticket| ticket.uncopied);
        sys::settings::copy_all(fd, real.as_raw_fd(), uncopied.unwrap_or_default());
        self.replace_file(self.fds.clone(), real);
        (self.relaying.stand_in, self.relaying.origin) = (None, None);
        rsocket_sys::fault_point!("recall.in_place");
        let kept = unread.and_then(|bytes| {
            let is_empty = bytes.is_empty();
            self.path = Path::Draining(Box::new(Leftover::of_bytes(bytes)));
            self.watches
                .iter_mut()
                .filter(|_| !is_empty)
                .try_for_each(|watch| watch.adopt(socket, None))
        });
        if let Err(errno) = kept {
            self.abandon(&format!("its stand-in's bytes cannot be kept: {errno}"));
        }
        self.reset_on_close_if_unread();
        self.force_oob_inline();
        self.finish_draining();
        epoll::notify_all(&mut self.watches);
        Ok(())
    }

    fn recall_real_socket(&mut self, can_adopt: bool) -> Option<Descriptor> {
        let (fd, ticket) = (self.fd(), **self.relaying.stand_in.as_ref()?);
        if self.kernel_readers + self.kernel_writers > 0 || tcp::has_shut_writing(fd) {
            return None;
        }
        let can_keep_bytes =
            can_adopt && tcp::low_water_mark(fd) == 1 && self.claim_input(None).is_ok();
        // A thread that is waiting for the stand-in would never hear of the real socket.
        let read = match can_keep_bytes {
            true => None,
            false if self.fds.iter().all(|&fd| tags::try_set_ring(fd)) => {
                Some(*tcp::read_so_far(fd).ok()??.start())
            }
            false => return None,
        };
        ticket
            .fetch_real_socket(read, tcp::written(fd).ok()?)
            .ok()?
    }

    /// The kernel may have made `copy` just before the other numbers changed files.
    pub(super) fn align_copy(&mut self, copy: RawFd) {
        if self.relaying.former_inode.is_some() && sys::inode(copy) == self.relaying.former_inode {
            let gap = Gap::open();
            sys::replace(copy, sys::borrow(self.fd()));
            self.show_again();
            drop(gap);
        }
    }

    fn replace_file(&mut self, numbers: Vec<RawFd>, file: Descriptor) {
        let gap = Gap::open();
        self.relaying.former_inode = numbers.first().and_then(|&fd| sys::inode(fd));
        self.watches.iter_mut().for_each(Watch::withdraw);
        numbers
            .into_iter()
            .for_each(|fd| crate::sys::rlimit::replace_fd(fd, &file));
        drop(file);
        self.show_again();
        if self.relaying.stand_in.is_some() {
            epoll::delete_stale_entries(&self.fds);
        }
        self.watches.retain_mut(Watch::restore);
        if !self.watches.is_empty() {
            self.note_shared_registration();
        }
        drop(gap);
        self.show_new_file();
    }

    /// Whether the program holds a proxy socket whose value of the option is not the real socket's.
    pub(super) fn does_proxy_lack(&self, id: OptionId) -> bool {
        let ticket = self.relaying.stand_in.as_ref();
        ticket.is_some_and(|ticket| ticket.uncopied.contains(id))
    }

    /// The address to show the program in place of a stand-in's. Any holder's disconnect erases the
    /// label, so that decides, unless a filter could kill for reading it.
    pub fn real_address(&self, end: Endpoint) -> Option<SocketAddr> {
        let (local, peer) = self.relaying.stand_in.as_ref().and(self.addresses)?;
        match end {
            Endpoint::Local if sandbox::is_deadly() => Some(local),
            Endpoint::Peer if sandbox::is_deadly() => Some(peer),
            _ => end.behind_proxy(self.fd()),
        }
    }
}
