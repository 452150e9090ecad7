//! The *budget*: how much memory a process's upgraded connections may use between them. It is what the
//! settings allow, and at most a small part of what the cgroup, the host and the resource limits have left.
//!
//! A connection starts with a small receive ring, and takes a large one for bulk traffic.

pub mod sweep_timer;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rsocket_core::protocol::Geometry;
use rustix::process::Resource as Rlimit;

use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::runtime::config;
use crate::stats::board;
use crate::stats::reason::Reason;
use crate::sys::cgroup::{self, MemoryLevel};
use crate::sys::memory;

/// The largest ring that we let a peer have. Our writes to it take pages that count as ours.
pub const LARGEST_PEER_RING: usize = 8 << 20;
/// A connection's own small ring and queues, in whole pages.
const SMALL_RING: usize = 12 << 10;
const LARGE_RING: usize = Geometry::DEFAULT.large_bytes();
const CONNECTION_HEAP: usize = 8 << 10;
/// A Unix socket, a memfd, two mappings and their page tables.
const CONNECTION_IN_KERNEL: usize = 12 << 10;
const CONNECTION_RESIDENT: usize = 2 * SMALL_RING + CONNECTION_HEAP + CONNECTION_IN_KERNEL;
const CONNECTION_MAPPINGS: usize = 2 * (2 * SMALL_RING + LARGE_RING);
/// The state and the status record of a socket that is on TCP.
const TRACKED_SOCKET: usize = 1600;
/// Sockets with lower fds are always tracked.
const FREE_SOCKETS: usize = 64;
const NIC_SMALL_BUFFERS: usize = 28 << 10;
const NIC_SEND_BUFFER: usize = 256 << 10;

/// The library takes at most the program's free memory divided by this.
const SHARE_DIVISOR: usize = 8;
/// The program is taken to touch new memory no faster than this, which sets how often to measure.
const BYTES_PER_NANOSECOND: u64 = 2;
/// Growth beyond this forces a new measurement, since the process's cgroup or limit may have changed.
const LITTLE_GROWTH: usize = 256 << 10;
const SHORTEST_INTERVAL: Nanos = 20 * MILLISECOND;

#[derive(Clone, Copy)]
enum Resource {
    Connections,
    OwnRings,
    /// How many large rings, ours and our peers', are in use. No limit applies.
    LargeRings,
    /// Resident memory, with both ends' rings, since a page is charged to whoever touches it first.
    Resident,
    AddressSpace,
    Heap,
    Pinned,
}
use Resource::*;

/// The resources whose allowance is measured from the process's limits, and not set by the user.
const MEASURED: [Resource; 4] = [Resident, AddressSpace, Heap, Pinned];
const RESOURCES: usize = Pinned as usize + 1;

/// How much of each resource is reserved. Each drop undoes its own part, so forks and signals are safe.
static USED: [AtomicUsize; RESOURCES] = [const { AtomicUsize::new(0) }; RESOURCES];
/// Each resource's allowance as last measured, and when that goes stale. Measured under the status board's lock.
static ALLOWED: [AtomicUsize; RESOURCES] = [const { AtomicUsize::new(usize::MAX) }; RESOURCES];
static STALE_AT: AtomicU64 = AtomicU64::new(0);
/// The least resident memory that has been reserved since the last measurement.
static LEAST_RESIDENT: AtomicUsize = AtomicUsize::new(0);

impl Resource {
    #[inline(always)]
    fn used(self) -> usize {
        USED[self as usize].load(Relaxed)
    }

    fn allowed(self) -> usize {
        match self {
            Connections => config::settings().max_connections,
            OwnRings => config::settings().max_memory,
            _ => ALLOWED[self as usize].load(Relaxed),
        }
    }

    fn shortage(self) -> Reason {
        Reason::Budget(match self {
            Connections => "connections, RSOCKET_MAX_CONNECTIONS",
            OwnRings | LargeRings => "ring memory, RSOCKET_MAX_MEMORY",
            Resident => "the memory that its cgroup or its host has left",
            AddressSpace => "address space, ulimit -v",
            Heap => "data memory, ulimit -d",
            Pinned => "locked memory, ulimit -l",
        })
    }
}

/// What a connection asks the budget for.
#[derive(Clone, Copy)]
pub enum Cost {
    /// The small rings and queues, from the start of its handshake.
    Connection,
    NicSmallBuffers,
    OwnLargeRing {
        is_on_nic: bool,
    },
    /// The pages that our writes touch in a peer's ring of this size.
    PeerLargeRing {
        bytes: usize,
    },
    NicSendBuffer,
}

/// A part of the budget, which goes back when it is dropped.
#[derive(Default)]
pub struct Reservation([u32; RESOURCES]);

impl Reservation {
    fn take(costs: &[(Resource, usize)]) -> Result<Self, Reason> {
        let least = LEAST_RESIDENT.fetch_min(Resident.used(), Relaxed);
        if Resident.used() > least + (least / SHARE_DIVISOR).max(LITTLE_GROWTH) {
            expire();
        }
        measure_if_stale();
        let mut reservation = Self::default();
        for &(resource, amount) in costs {
            let allowed = resource.allowed();
            let within = |used: usize| used.checked_add(amount).filter(|&sum| sum <= allowed);
            let taken = USED[resource as usize].fetch_update(Relaxed, Relaxed, within);
            taken.map_err(|_| resource.shortage())?;
            reservation.0[resource as usize] = amount as u32;
        }
        Ok(reservation)
    }

    pub fn new(cost: Cost) -> Result<Self, Reason> {
        match cost {
            Cost::Connection => Self::take(&[
                (Connections, 1),
                (OwnRings, SMALL_RING),
                (Resident, CONNECTION_RESIDENT),
                (AddressSpace, CONNECTION_MAPPINGS),
                (Heap, CONNECTION_HEAP),
            ]),
            Cost::NicSmallBuffers => Self::take(&[(Pinned, NIC_SMALL_BUFFERS)]),
            Cost::OwnLargeRing { is_on_nic } => {
                let mut costs = vec![
                    (OwnRings, LARGE_RING),
                    (Resident, LARGE_RING),
                    (LargeRings, 1),
                ];
                costs.extend(is_on_nic.then_some((Pinned, LARGE_RING)));
                Self::take(&costs)
            }
            Cost::PeerLargeRing { bytes } => Self::take(&[(Resident, bytes), (LargeRings, 1)]),
            Cost::NicSendBuffer => Self::take(&[
                (Pinned, NIC_SEND_BUFFER),
                (Resident, NIC_SEND_BUFFER),
                (LargeRings, 1),
            ]),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (used, &amount) in USED.iter().zip(&self.0) {
            used.fetch_sub(amount as usize, Relaxed);
        }
    }
}

/// Whether there is memory to track a new socket. Linux gives out the lowest free fd, so `fd`
/// bounds how many there are, and a socket below the highest so far reuses the memory of an earlier one.
#[inline]
pub fn has_memory_for_socket(fd: RawFd) -> bool {
    static ALLOWED_FDS: AtomicUsize = AtomicUsize::new(FREE_SOCKETS);
    static REQUESTED_FDS: AtomicUsize = AtomicUsize::new(0);
    (fd as usize) < ALLOWED_FDS.load(Relaxed) || {
        let count = (fd as usize + 1).next_power_of_two();
        let bytes = count * TRACKED_SOCKET;
        if REQUESTED_FDS.fetch_max(count, Relaxed) < count && bytes > LITTLE_GROWTH {
            expire();
        }
        let has_room = |resource: Resource| bytes <= resource.allowed() / 2;
        let fits = || [Resident, AddressSpace, Heap].into_iter().all(has_room);
        if STALE_AT.load(Relaxed) == 0 || !fits() {
            measure_if_stale();
        }
        let is_allowed = fits();
        ALLOWED_FDS.fetch_max(if is_allowed { count } else { 0 }, Relaxed);
        is_allowed
    }
}

#[inline(always)]
pub fn has_large_rings() -> bool {
    LargeRings.used() > 0
}

pub fn has_connections() -> bool {
    Connections.used() > 0
}

/// The tick at which to ask for the [`excess`] again. `None` while we hold too little to matter,
/// so that a few small rings cost no system call.
pub fn next_check() -> Option<Nanos> {
    let is_notable = |resource: Resource| resource.used() > resource.allowed() / 64;
    (Resident.used() >= LARGE_RING || MEASURED.into_iter().any(is_notable))
        .then(|| STALE_AT.load(Relaxed))
}

/// Names a resource of which we hold more than is allowed now, by over `percent`.
pub fn excess(percent: usize) -> Option<Reason> {
    let is_exceeded = |resource: &Resource| {
        let allowed = resource.allowed();
        resource.used() > allowed.saturating_add(allowed / 100 * percent)
    };
    let exceeded = MEASURED.into_iter().find(is_exceeded);
    exceeded.map(Resource::shortage)
}

/// Marks the allowances as stale, as when a limit has changed, so that their next use measures them.
pub fn expire() {
    STALE_AT.store(0, Relaxed);
}

pub fn measure_if_stale() {
    let is_stale = || clock::last_tick() >= STALE_AT.load(Relaxed);
    if is_stale() {
        // A fork holds this lock too, so no child inherits a file that is open for the measurement.
        let _board = board::lock();
        if is_stale() {
            measure();
        }
    }
}

#[cold]
fn measure() {
    let allow = |resource: Resource, bytes| ALLOWED[resource as usize].store(bytes, Relaxed);
    // If the files cannot be read, as in a `chroot` or with no fd to spare, the last figure stands.
    if let (Ok(limits), Some(free)) = (cgroup::limits(), memory::available_on_host()) {
        let (ours, host) = (Resident.used(), MemoryLevel { free, shared: 0 });
        let levels = limits.levels.iter().chain([&host]);
        let allowances = levels.map(|level| allowance(level, limits.processes.max(1), ours));
        allow(Resident, allowances.min().unwrap_or(usize::MAX));
    }
    // The allowance may be doubled, if one bulk connection would not fit otherwise.
    for (resource, limit, one_connection) in [
        (AddressSpace, Rlimit::As, CONNECTION_MAPPINGS),
        (Heap, Rlimit::Data, CONNECTION_HEAP),
        (Pinned, Rlimit::Memlock, 2 * LARGE_RING),
    ] {
        let allowed = match memory::left_under(limit, resource.used()) {
            None => usize::MAX,
            // The program is past its limit even without us, so giving back would gain it nothing.
            Some(0) => resource.used(),
            Some(left) => one_connection.clamp(left / SHARE_DIVISOR, 2 * (left / SHARE_DIVISOR)),
        };
        allow(resource, allowed);
    }
    LEAST_RESIDENT.store(Resident.used(), Relaxed);
    let tightest = Resident.allowed().min(AddressSpace.allowed());
    let time_to_fill = tightest.saturating_mul(SHARE_DIVISOR) as u64 / BYTES_PER_NANOSECOND;
    let interval = (time_to_fill / 2).clamp(SHORTEST_INTERVAL, SECOND);
    STALE_AT.store(clock::last_tick() + interval, Relaxed);
}

/// The resident memory allowed to a process that has `ours` now. A cgroup's processes share one allowance.
/// The others' rings count as its shared memory, and each is assumed to have no more than this process.
fn allowance(level: &MemoryLevel, processes: usize, ours: usize) -> usize {
    let shared_by_others = level.shared.saturating_sub(ours);
    let theirs = shared_by_others.min(ours.saturating_mul(processes - 1));
    let for_all = (level.free + ours + theirs) / SHARE_DIVISOR;
    // The kernel charges 256 KiB ahead for each core, so even a cgroup that seems full has room for one small ring.
    (for_all / processes)
        .max(for_all.saturating_sub(shared_by_others))
        .max(CONNECTION_RESIDENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 800 << 20;

    /// What processes hold in all, once they have taken large rings in turn for as long as they may.
    fn taken_by(processes: usize, programs_shared: usize) -> usize {
        let mut held = vec![0; processes];
        for turn in 0..processes * LIMIT / LARGE_RING {
            let total: usize = held.iter().sum();
            let level = MemoryLevel {
                free: LIMIT - total,
                shared: programs_shared + total,
            };
            let ours = &mut held[turn % processes];
            if *ours + LARGE_RING <= allowance(&level, processes, *ours) {
                *ours += LARGE_RING;
            }
        }
        held.iter().sum()
    }

    #[test]
    fn the_processes_of_a_cgroup_take_one_part_between_them() {
        for (processes, programs_shared) in [(1, 0), (1, LIMIT), (16, 0), (16, LIMIT)] {
            let taken = taken_by(processes, programs_shared);
            let part = LIMIT / SHARE_DIVISOR;
            let expected = part * 9 / 10..=part;
            assert!(expected.contains(&taken), "{processes}: {taken}");
        }
    }
}
