//! The real [`Host`]: a connection's view of the kernel, of its process and of its epoll sets.
//!
//! The trait documents each method, and the [connection module](crate::connection) defines the terms.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use rsocket_core::config::settings::Upgrade;
use rsocket_sys::Descriptor;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::os::Os;
use super::{nic_service, proxy, reconcile, remote_discovery, table};
use crate::budget::{Cost, Reservation, sweep_timer};
use crate::connection::{Ends, Host, ProxyBytes, Route, TcpFd};
use crate::eligibility::socket::PeerLocation::{ThisHost, ThroughNic, Unaccepted};
use crate::eligibility::socket::{check_settings, locate_peer};
use crate::eligibility::{limits, namespaces, scan};
use crate::fd::tags;
use crate::registration::{Adoption, KernelSet, Registration};
use crate::runtime::clock::{self, Nanos};
use crate::runtime::{config, process, sandbox, service, signals, stack};
use crate::share::holders;
use crate::share::relay::{RelayTicket, pair};
use crate::stats::reason::{Hindrance, Reason};
use crate::sys::{self, socket_options, tcp};

/// Each option change on a proxy socket may have cost a new process, which is more than the rings would save.
const MAX_OPTION_CHANGES: u8 = 4;

impl Host for Os {
    type Socket = TcpFd;
    type Ticket = RelayTicket;

    #[inline(always)]
    fn now() -> Nanos {
        clock::now()
    }

    #[inline(always)]
    fn tick() -> Nanos {
        clock::last_tick()
    }

    fn owns_memory() -> bool {
        process::check_is_owner()
    }

    #[inline]
    fn upgrades_eagerly() -> bool {
        config::settings().upgrade == Upgrade::Eager
    }

    fn reserve(cost: Cost) -> Result<Reservation, Reason> {
        Reservation::new(cost).inspect(|_| sweep_timer::schedule())
    }

    fn check_spare_fds(will_listen: bool) -> Result<(), Reason> {
        limits::check_spare_fds(will_listen)
    }

    fn check_sandbox(is_thorough: bool) -> Result<(), Reason> {
        let denial = (is_thorough || !sandbox::probe_allows_rings()).then(sandbox::probe_denial);
        (denial.flatten()).map_or(Ok(()), |denial| Err(Reason::Sandbox(denial)))
    }

    fn defer_drop(objects: impl Send + 'static) {
        service::dispose(objects);
    }

    #[inline(always)]
    fn socket(&self) -> TcpFd {
        TcpFd(self.file.fd())
    }

    fn fd(&self) -> RawFd {
        self.file.fd()
    }

    fn open_keepalive_fd(&mut self) -> bool {
        let copy = sys::duplicate(self.fd()).ok();
        self.keepalive_fd = copy.and_then(|copy| copy.into_long_lived().ok());
        if let Some(fd) = self.keepalive_fd.as_ref().map(AsRawFd::as_raw_fd) {
            tags::set(fd, tags::PRIVATE | tags::KEEPALIVE);
            self.file.fds.push(fd);
        }
        self.keepalive_fd.is_some()
    }

    fn close_keepalive_fd(&mut self) {
        self.take_keepalive_fd();
    }

    fn check_resources(&self) -> Result<(), Reason> {
        let mut fds = self.file.fds.iter().copied();
        if let Some(reason) = fds.find_map(Reason::for_streams_on) {
            Err(reason)
        } else if stack::is_missing() && !sandbox::is_restricted() {
            Err(Reason::Budget("address space for stacks"))
        } else if limits::is_out_of_fds() {
            Err(Reason::NO_FDS)
        } else {
            Ok(())
        }
    }

    fn continue_scan(&mut self) -> Result<(), Reason> {
        if sandbox::has_kill_filter() {
            Self::check_sandbox(false)?;
        }
        scan::check(self.fd(), &mut self.scan_calls)
    }

    fn may_split_calls(&self) -> bool {
        // Until the scan has passed, an inline call may have given the fd to another file.
        sandbox::probe_allows_rings() && tcp::is_tcp(self.fd())
    }

    fn route(&mut self, ends: Ends) -> Result<Route, Reason> {
        if self.proxy.option_changes >= MAX_OPTION_CHANGES {
            return Err(Reason::Feature("ever-changing socket options"));
        }
        let fd = self.fd();
        check_settings(fd, ends)?;
        namespaces::check_upgrade(fd)?;
        let location = locate_peer(fd, ends)?;
        // These come last, so that a process whose connections cannot upgrade never scans.
        scan::check(fd, &mut self.scan_calls)?;
        limits::check_relay(fd)?;
        Ok(match (location, table::socket_in_table(fd)) {
            (ThisHost { user, rendezvous }, _) => Route::SharedMemory { user, rendezvous },
            (ThroughNic, Some(socket)) => Route::Nic(remote_discovery::start(socket, fd, ends)?),
            // An fd that is being closed has left the table already.
            (Unaccepted, _) | (_, None) => Route::Later,
        })
    }

    fn confirm_upgrade(&mut self, is_on_nic: bool) -> Result<(), Reason> {
        (self.file.fds.iter()).for_each(|&fd| tags::set(fd, tags::UPGRADED));
        // With the fence in `all_sockets::leave_hooks`: either that sees the tag, or this sees its blind spot.
        fence(SeqCst);
        Reason::check_coverage()?;
        if is_on_nic {
            nic_service::start_task(self.task_id(), &self.file).map_err(Reason::from_service)?;
        }
        signals::intercept_sigbus();
        self.proxy.real_inode = sys::inode(self.fd());
        Ok(())
    }

    fn wake_service(&self) {
        service::wake(self.task_id());
    }

    fn claim_waits(&mut self, rearmed: Option<usize>) -> Result<(), Hindrance> {
        let is_in_the_way = |(index, entry): (usize, &Registration)| {
            entry.set.may_have_waiter() && !entry.can_be_adopted(rearmed == Some(index))
        };
        let mut entries = self.file.registrations.iter().enumerate();
        if entries.any(is_in_the_way) {
            return Err(Hindrance::Registration);
        }
        if !self.try_tag_as_ring() {
            self.release_waits();
            return Err(Hindrance::KernelWaiter);
        }
        (self.file.registrations).retain(|entry| entry.set.may_have_waiter());
        Ok(())
    }

    fn release_waits(&mut self) {
        (self.file.fds.iter()).for_each(|&fd| tags::clear(fd, tags::RING));
    }

    fn adopt_registrations(&mut self, doorbell: Option<RawFd>) -> Result<(), Errno> {
        let mut registrations = self.file.registrations.iter_mut();
        registrations.try_for_each(|entry| entry.adopt(doorbell, doorbell.is_some()))
    }

    fn restore_registrations(&mut self) {
        self.file.registrations.update_each(Registration::restore);
    }

    fn delete_registrations(&mut self, doorbell: Option<RawFd>) {
        self.file.registrations.unregister_all(doorbell);
    }

    fn unregister_doorbell(&mut self, doorbell: Option<RawFd>) {
        self.file.registrations.remove_doorbell(doorbell);
    }

    fn notify_sets(&mut self, edges: PollFlags) {
        self.file.registrations.notify(edges);
    }

    #[inline]
    fn polled_by_set(&self, tick: Nanos) -> Option<Nanos> {
        let sets = self.file.registrations.adopted().map(|entry| &entry.set);
        sets.filter_map(|set| set.polled_this_turn(tick)).max()
    }

    fn bar_other_holders(&self) {
        if self.holder_lock.is_some() && process::check_is_owner() {
            holders::force_tcp(self.fd());
        }
    }

    fn check_sole_holder(&mut self, is_proxied: bool) -> Result<(), Reason> {
        let (Some(lock), fd) = (&self.holder_lock, self.fd()) else {
            return Ok(());
        };
        lock.check_sole_holder(fd)?;
        // A proxy socket keeps its flags for the holders of the real socket that have yet to take it.
        let is_stale = match is_proxied {
            true => holders::has_others_registration(fd),
            false => holders::clear_flags(fd),
        };
        if is_stale && !reconcile::read_back_registrations(&mut self.file) {
            let feature = "an epoll registration that another process has changed";
            return Err(Reason::Feature(feature));
        }
        self.holder_lock.take_if(|_| !is_proxied);
        Ok(())
    }

    fn check_relay(&self) -> Result<(), Reason> {
        namespaces::check_relay()?;
        limits::check_relay(self.fd())
    }

    fn recall_real_socket(&mut self, ticket: RelayTicket) -> Result<ProxyBytes, Reason> {
        let fd = self.fd();
        // A program that inherited the proxy socket may have started kernel TLS, whose state cannot be copied.
        if let Some(id) = socket_options::find_fallback_option(fd) {
            return Err(Reason::Option(id));
        }
        // Afterwards it would be too late to find that an epoll set lacks an fd.
        let entries = self.file.registrations.iter();
        let slots: Result<Vec<_>, _> = entries.map(ReservedSlot::new).collect();
        let Some(real) = fetch_real_socket(self, ticket, slots.is_ok()) else {
            self.release_waits();
            return Err(Reason::Proxied);
        };
        rsocket_sys::fault_point!("recall.fetched");
        // The relay has closed its end, after the last bytes that it took.
        let unread = pair::read_to_end(fd);
        socket_options::copy_all(fd, real.as_raw_fd(), ticket.uncopied);
        let fds = self.file.fds.clone();
        proxy::replace_file(self, fds, real, reconcile::delete_stale_entries);
        self.proxy.real_info = None;
        rsocket_sys::fault_point!("recall.in_place");
        Ok(match unread {
            Ok(bytes) if !bytes.is_empty() => self.adopt_registrations(None).map(|()| bytes),
            other => other,
        })
    }

    fn disconnect_real_socket(&self) {
        if let Some(&real) = proxy::real_fds(self, -1).first() {
            let _ = rustix::net::connect_unspec(sys::borrow(real));
        }
    }
}

/// Asks the relay for the real socket. Unless we can report the proxy socket's unread bytes ourselves,
/// the relay must find that there are none.
fn fetch_real_socket(os: &mut Os, ticket: RelayTicket, can_adopt: bool) -> Option<Descriptor> {
    let fd = os.fd();
    if tcp::has_shut_writing(fd) {
        return None;
    }
    let can_keep_bytes = can_adopt && tcp::low_water_mark(fd) == 1 && os.claim_waits(None).is_ok();
    let read = match can_keep_bytes {
        true => None,
        // A thread that is waiting for the proxy socket would never hear of the real one.
        false if os.try_tag_as_ring() => Some(*tcp::read_so_far(fd).ok()??.start()),
        false => return None,
    };
    let written = tcp::written(fd).ok()?;
    ticket.fetch_real_socket(read, written).ok()?
}

/// While this exists, a registration can be adopted with no new fd.
struct ReservedSlot(Arc<KernelSet>, Adoption);

impl ReservedSlot {
    fn new(entry: &Registration) -> Result<Self, Errno> {
        let adoption = entry.set.add_member(entry.fd, true)?;
        Ok(Self(Arc::clone(&entry.set), adoption))
    }
}

impl Drop for ReservedSlot {
    fn drop(&mut self) {
        self.0.remove_member(self.1);
    }
}
