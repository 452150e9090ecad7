//! A [`Host`] with no kernel under it: TCP is two queues that move only when the test says so, and
//! the clock is a number. The rings and their rendezvous are the real `shm` ones.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_cm::Address;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::sockopt::Timeout;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use crate::budget::{Cost, Reservation};
use crate::connection::{Ends, Host, KernelSocket, ProxyBytes, Route, TcpFd};
use crate::runtime::clock::{Deadline, MILLISECOND, Nanos, SECOND};
use crate::stats::reason::{Hindrance, Reason};
use crate::sys::tcp::{Linger, NO_LINGER, RESET_ON_CLOSE};

/// What one direction of the fake TCP holds before a write gives `EAGAIN`.
const TCP_BUFFER: usize = 192 << 10;

/// One end's kernel socket.
#[derive(Default)]
pub struct Kernel {
    /// Written here, and not yet delivered to the other end.
    pub in_flight: VecDeque<u8>,
    queued: VecDeque<u8>,
    pub written: u64,
    read: u64,
    has_shut_writing: bool,
    has_received_fin: bool,
    pub is_reset: bool,
    error: Option<Errno>,
    pub linger: Linger,
    pub oob_inline: bool,
    /// The processes that have it open.
    pub holders: usize,
    /// A thread is in the kernel's `poll` on it.
    pub has_kernel_waiter: bool,
}

#[derive(Default)]
pub struct World {
    pub ends: [Kernel; 2],
    pub now: Nanos,
    pub is_eager: bool,
    pub lacks_memory_for_large_rings: bool,
    cookie: u64,
}

thread_local! {
    static WORLD: RefCell<World> = RefCell::default();
}

pub fn world<T>(work: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(work)
}

impl World {
    pub fn new(is_eager: bool) -> Self {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let open = || Kernel {
            holders: 1,
            linger: NO_LINGER,
            ..Kernel::default()
        };
        Self {
            ends: [open(), open()],
            now: SECOND,
            is_eager,
            lacks_memory_for_large_rings: false,
            // No real socket has such a cookie, and no other test either.
            cookie: 1 << 63
                | u64::from(std::process::id()) << 32
                | CONNECTIONS.fetch_add(2, Relaxed),
        }
    }

    fn pair(&mut self, side: usize) -> (&mut Kernel, &mut Kernel) {
        let [own, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        (own, peer)
    }

    /// Carries up to `most` bytes from `side` to the other end, and then any FIN.
    pub fn deliver(&mut self, side: usize, most: usize) {
        let (own, peer) = self.pair(side);
        let len = most.min(own.in_flight.len());
        if len > 0 && peer.holders == 0 {
            return self.reset(1 - side);
        }
        peer.queued.extend(own.in_flight.drain(..len));
        peer.has_received_fin |= own.has_shut_writing && own.in_flight.is_empty();
    }

    fn reset(&mut self, side: usize) {
        self.ends[side].queued.clear();
        for end in self.ends.iter_mut().filter(|end| !end.is_reset) {
            (end.is_reset, end.error) = (true, Some(Errno::CONNRESET));
            end.in_flight.clear();
        }
    }

    /// One holder closes its fd.
    pub fn close(&mut self, side: usize) {
        let own = &mut self.ends[side];
        own.holders -= 1;
        if own.holders == 0 && (own.linger == RESET_ON_CLOSE || !own.queued.is_empty()) {
            self.reset(side);
        } else if own.holders == 0 {
            own.has_shut_writing = true;
        }
    }
}

#[derive(Clone, Copy)]
pub struct FakeSocket(pub usize);

impl FakeSocket {
    fn with<T>(self, work: impl FnOnce(&mut Kernel, &mut Kernel) -> T) -> T {
        world(|world| {
            let (own, peer) = world.pair(self.0);
            work(own, peer)
        })
    }
}

impl KernelSocket for FakeSocket {
    fn poll(self, doorbell: Option<RawFd>) -> (PollFlags, bool) {
        let events = self.with(|own, peer| {
            let has_ended = own.has_received_fin || own.is_reset;
            let has_room = own.in_flight.len() + peer.queued.len() < TCP_BUFFER;
            let mut events = PollFlags::empty();
            events.set(PollFlags::IN, has_ended || !own.queued.is_empty());
            events.set(PollFlags::RDHUP, has_ended);
            events.set(
                PollFlags::OUT,
                has_room || own.has_shut_writing || own.is_reset,
            );
            events.set(
                PollFlags::HUP,
                own.is_reset || has_ended && own.has_shut_writing,
            );
            events.set(PollFlags::ERR, own.error.is_some());
            events
        });
        (events, TcpFd(-1).poll(doorbell).1)
    }

    fn receive(self, into: &mut [u8], flags: RecvFlags) -> Result<usize, Errno> {
        self.with(|own, _| {
            if own.queued.is_empty() {
                let has_ended = own.has_received_fin || own.is_reset;
                return own
                    .error
                    .take()
                    .or((!has_ended).then_some(Errno::AGAIN))
                    .map_or(Ok(0), Err);
            }
            let len = into.len().min(own.queued.len());
            into[..len].copy_from_slice(&own.queued.make_contiguous()[..len]);
            if !flags.contains(RecvFlags::PEEK) {
                own.queued.drain(..len);
                own.read += len as u64;
            }
            Ok(len)
        })
    }

    fn send(self, parts: &[IoSlice<'_>], _: SendFlags) -> Result<usize, Errno> {
        self.with(|own, peer| {
            if own.has_shut_writing || own.is_reset {
                return Err(own.error.take().unwrap_or(Errno::PIPE));
            }
            let (before, room) = (
                own.in_flight.len(),
                TCP_BUFFER - own.in_flight.len() - peer.queued.len(),
            );
            for part in parts {
                let len = part.len().min(room - (own.in_flight.len() - before));
                own.in_flight.extend(&part[..len]);
            }
            let len = own.in_flight.len() - before;
            own.written += len as u64;
            if len == 0 { Err(Errno::AGAIN) } else { Ok(len) }
        })
    }

    fn shutdown(self, how: Shutdown) {
        self.with(|own, _| own.has_shut_writing |= how != Shutdown::Read);
    }

    fn take_error(self) -> Result<(), Errno> {
        self.with(|own, _| own.error.take().map_or(Ok(()), Err))
    }

    fn reset(self) {
        world(|world| world.reset(self.0));
    }

    fn push(self) {}

    fn queued(self) -> usize {
        self.with(|own, _| own.queued.len())
    }

    fn is_at_urgent_mark(self) -> bool {
        false
    }

    fn read_so_far(self) -> Result<Option<RangeInclusive<u64>>, Errno> {
        Ok(self
            .with(|own, _| (!own.has_received_fin && !own.is_reset).then_some(own.read..=own.read)))
    }

    fn written(self) -> Result<u64, Errno> {
        Ok(self.with(|own, _| own.written))
    }

    fn sequence_used(self) -> Option<u64> {
        // Side 0 has connected, and so sent a SYN.
        Some(self.with(|own, _| own.written) + u64::from(self.0 == 0))
    }

    fn has_shut_writing(self) -> bool {
        self.with(|own, _| own.has_shut_writing)
    }

    fn addresses(self) -> Option<(SocketAddr, SocketAddr)> {
        let address = |side: usize| SocketAddr::from(([127, 0, 0, 1], 1 + side as u16));
        self.with(|own, _| (!own.is_reset).then(|| (address(self.0), address(1 - self.0))))
    }

    fn linger(self) -> Linger {
        self.with(|own, _| own.linger)
    }

    fn swap_linger(self, linger: Linger) -> Linger {
        self.with(|own, _| std::mem::replace(&mut own.linger, linger))
    }

    fn force_oob_inline(self) -> bool {
        self.with(|own, _| !std::mem::replace(&mut own.oob_inline, true))
    }

    fn clear_oob_inline(self) {
        self.with(|own, _| own.oob_inline = false);
    }

    fn is_nonblocking(self) -> bool {
        true
    }

    fn timeout(self, _: Timeout) -> Deadline {
        Deadline::Never
    }
}

/// One process's view of one end.
#[derive(Clone)]
pub struct FakeHost {
    pub side: usize,
    pub has_claimed_waits: bool,
    pub has_adopted_registrations: bool,
}

impl Host for FakeHost {
    type Socket = FakeSocket;
    /// The fake starts no relay.
    type Ticket = std::convert::Infallible;

    fn now() -> Nanos {
        world(|world| world.now)
    }

    fn tick() -> Nanos {
        Self::now() / MILLISECOND * MILLISECOND
    }

    fn owns_memory() -> bool {
        true
    }

    fn upgrades_eagerly() -> bool {
        world(|world| world.is_eager)
    }

    fn reserve(cost: Cost) -> Result<Reservation, Reason> {
        let is_large = matches!(cost, Cost::OwnLargeRing { .. } | Cost::PeerLargeRing { .. });
        match is_large && world(|world| world.lacks_memory_for_large_rings) {
            true => Err(Reason::Budget("memory")),
            false => Ok(Reservation::default()),
        }
    }

    fn check_spare_fds(_: bool) -> Result<(), Reason> {
        Ok(())
    }

    fn check_sandbox(_: bool) -> Result<(), Reason> {
        Ok(())
    }

    fn defer_drop(_: impl Send + 'static) {}

    fn socket(&self) -> FakeSocket {
        FakeSocket(self.side)
    }

    fn fd(&self) -> RawFd {
        -1
    }

    fn open_keepalive_fd(&mut self) -> bool {
        unreachable!("no call of the pair is under way during a close")
    }

    fn close_keepalive_fd(&mut self) {}

    fn check_resources(&self) -> Result<(), Reason> {
        Ok(())
    }

    fn continue_scan(&mut self) -> Result<(), Reason> {
        Ok(())
    }

    fn may_split_calls(&self) -> bool {
        true
    }

    fn route(&mut self, _: Ends) -> Result<Route, Reason> {
        let cookie = world(|world| world.cookie);
        Ok(Route::SharedMemory {
            user: rustix::process::geteuid().as_raw(),
            rendezvous: Address::Sockets([cookie, cookie + 1]),
        })
    }

    fn confirm_upgrade(&mut self, _: bool) -> Result<(), Reason> {
        Ok(())
    }

    fn wake_service(&self) {}

    fn claim_waits(&mut self, _: Option<usize>) -> Result<(), Hindrance> {
        self.has_claimed_waits = !self.socket().with(|own, _| own.has_kernel_waiter);
        self.has_claimed_waits
            .then_some(())
            .ok_or(Hindrance::KernelWaiter)
    }

    fn release_waits(&mut self) {
        self.has_claimed_waits = false;
    }

    fn adopt_registrations(&mut self, _: Option<RawFd>) -> Result<(), Errno> {
        self.has_adopted_registrations = true;
        Ok(())
    }

    fn restore_registrations(&mut self) {
        self.has_adopted_registrations = false;
    }

    fn delete_registrations(&mut self, _: Option<RawFd>) {}

    fn unregister_doorbell(&mut self, _: Option<RawFd>) {}

    fn notify_sets(&mut self, _: PollFlags) {}

    fn polled_by_set(&self, _: Nanos) -> Option<Nanos> {
        None
    }

    fn bar_other_holders(&self) {}

    fn check_sole_holder(&mut self, _: bool) -> Result<(), Reason> {
        let is_alone = self.socket().with(|own, _| own.holders == 1);
        is_alone.then_some(()).ok_or(Reason::Forked)
    }

    fn check_relay(&self) -> Result<(), Reason> {
        Ok(())
    }

    fn recall_real_socket(&mut self, ticket: Self::Ticket) -> Result<ProxyBytes, Reason> {
        match ticket {}
    }

    fn disconnect_real_socket(&self) {}
}
