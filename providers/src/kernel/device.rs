//! An open kernel RDMA device: its limits, its ports and its asynchronous events.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rsocket_sys::generation::ForkGeneration;
use rsocket_verbs::{
    Capacities, DeviceAttributes, DeviceEvent, Error, Gid, LinkLayer, PortAttributes, PortState,
    Result,
};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use zerocopy::FromZeros;

use super::abi::{self, GidEntry};
use super::driver::{AsyncEvent, Driver};
use super::sysfs::{self, Listing};
use super::transition;
use super::work::MAX_SEGMENTS;

/// No attribute gives the inline limit, so these are tried in turn. NICs gain nothing above 512.
const INLINE_SIZES: [u32; 9] = [512, 256, 192, 128, 96, 64, 48, 32, 16];
/// Room for the GIDs in use: what most hosts need, and then the most that one call can carry.
const GID_COUNTS: [usize; 2] = [32, u16::MAX as usize / size_of::<GidEntry>()];
/// The least that a NIC's queue spends on an entry.
const ENTRY_BYTES: usize = 64;

/// Shared by a queue pair and its device, so that whoever polls a failed completion, or takes an
/// event, can fail the pair.
pub struct PairStatus {
    /// Names the pair in events. Unlike its number, this is never reused.
    pub cookie: u64,
    pub has_failed: AtomicBool,
}

impl PairStatus {
    pub fn fail(&self) {
        self.has_failed.store(true, Relaxed);
    }
}

pub struct Device<D> {
    driver: D,
    generation: ForkGeneration,
    pub attributes: DeviceAttributes,
    /// The queue pairs by number. Locked only to make, drop or fail one, and never in a forked
    /// child.
    pairs: Mutex<BTreeMap<u32, Arc<PairStatus>>>,
    last_cookie: AtomicU64,
    /// Set by the poller of a broken completion queue, until the event is taken.
    pub has_broken_queue: AtomicBool,
    is_lost: AtomicBool,
}

impl<D: Driver> Device<D> {
    pub fn open(listing: &Listing) -> Result<Self> {
        let driver = D::open(listing)?;
        let limits = driver.limits()?;
        let mut attributes = listing.attributes();
        attributes.provider = D::NAME;
        attributes.ports = limits.ports;
        attributes.max_requests = limits.requests;
        attributes.max_segments = limits.segments.min(MAX_SEGMENTS);
        attributes.max_completions = limits.completions;
        attributes.max_regions = limits.regions;
        attributes.max_reads = limits.reads.try_into().unwrap_or(u8::MAX);
        attributes.max_inline =
            probe_inline(&driver).map_err(|error| as_queue_memlock_error(&attributes, error, 1))?;
        Ok(Self {
            driver,
            generation: ForkGeneration::current(),
            attributes,
            pairs: Mutex::default(),
            last_cookie: AtomicU64::new(0),
            has_broken_queue: AtomicBool::new(false),
            is_lost: AtomicBool::new(false),
        })
    }

    /// The driver, or `None` in a forked child, which would take the parent's completions or
    /// corrupt its queues.
    #[inline]
    pub fn own_driver(&self) -> Option<&D> {
        self.generation.is_current().then_some(&self.driver)
    }

    pub fn driver(&self) -> Result<&D> {
        self.own_driver().ok_or(Error::Inherited)
    }

    /// Whether this thread should make new objects here.
    pub fn is_usable(&self) -> bool {
        // One byte is too short to be a command, but the kernel first compares our credentials with
        // those that opened the file.
        self.generation.is_current()
            && !self.is_unlinked()
            && rustix::io::write(self.driver.file(), &[0]) != Err(Errno::ACCESS)
    }

    /// Whether the device's file has been removed. Some drivers give no other sign of a removal.
    fn is_unlinked(&self) -> bool {
        rustix::fs::fstat(self.driver.file()).is_ok_and(|file| file.st_nlink == 0)
    }

    pub fn query_port(&self, number: u8) -> Result<PortAttributes> {
        let driver = self.driver()?;
        let port = driver.port(number)?;
        let mut attributes = PortAttributes::default();
        attributes.state = match port.state {
            abi::PORT_INIT | abi::PORT_ARMED => PortState::Initializing,
            abi::PORT_ACTIVE | abi::PORT_ACTIVE_DEFER => PortState::Active,
            _ => PortState::Down,
        };
        attributes.link_layer = match port.link_layer {
            abi::LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        attributes.mtu = transition::mtu_bytes(port.mtu);
        attributes.max_message = port.max_message;
        attributes.lid = port.lid;
        attributes.gids = self.gids(driver, number, port.gid_table_len as usize);
        Ok(attributes)
    }

    /// The first `len` entries of a port's GID table.
    pub fn gids(&self, driver: &D, port: u8, len: usize) -> Vec<Option<Gid>> {
        let in_use = GID_COUNTS.into_iter().find_map(|room| {
            let mut entries = vec![GidEntry::new_zeroed(); room];
            let count = driver.gids(&mut entries)?;
            entries.truncate(count);
            Some(entries)
        });
        let mut table = vec![None; len];
        if let Some(entries) = in_use {
            for entry in entries.iter().filter(|entry| entry.port_num == port.into()) {
                if let Some(place) = table.get_mut(entry.gid_index as usize) {
                    *place = Some(Gid(entry.gid));
                }
            }
        } else {
            for (index, place) in table.iter_mut().enumerate() {
                *place = sysfs::gid(&self.attributes.name, port, index);
            }
        }
        // An unused entry is zero, or on InfiniBand the bare link-local prefix.
        let is_used = |gid: &Gid| ![0, 0xfe80 << 112].contains(&u128::from_be_bytes(gid.0));
        table.into_iter().map(|gid| gid.filter(is_used)).collect()
    }

    pub fn next_event(&self) -> Result<Option<DeviceEvent>> {
        let driver = self.driver()?;
        if self.has_broken_queue.swap(false, Relaxed) {
            return Ok(Some(DeviceEvent::QueueFailed));
        }
        loop {
            let AsyncEvent { kind, subject } = match driver.next_event() {
                Ok(Some(event)) => event,
                Ok(None) if !self.is_unlinked() => return Ok(None),
                Err(error) if error.errno() != Errno::IO.raw_os_error() => return Err(error),
                _ => return Ok(self.set_lost()),
            };
            let event = match kind {
                abi::EVENT_DEVICE_FATAL => self.set_lost(),
                abi::EVENT_CQ_ERR => Some(DeviceEvent::QueueFailed),
                _ if AsyncEvent::is_pair_failure(kind) => {
                    let pairs = self.pairs();
                    let pair = pairs.iter().find(|(_, status)| status.cookie == subject);
                    pair.map(|(&number, status)| {
                        status.fail();
                        DeviceEvent::PairFailed { number }
                    })
                }
                abi::EVENT_PORT_ACTIVE
                | abi::EVENT_PORT_ERR
                | abi::EVENT_LID_CHANGE
                | abi::EVENT_PKEY_CHANGE
                | abi::EVENT_SM_CHANGE
                | abi::EVENT_CLIENT_REREGISTER
                | abi::EVENT_GID_CHANGE => Some(DeviceEvent::PortChanged {
                    port: subject as u8,
                }),
                _ => None,
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    /// Fails every queue pair. Gives the event only once, so that a loop over events ends.
    fn set_lost(&self) -> Option<DeviceEvent> {
        self.pairs().values().for_each(|status| status.fail());
        (!self.is_lost.swap(true, Relaxed)).then_some(DeviceEvent::Lost)
    }

    #[cold]
    pub fn fail_pair(&self, number: u32) {
        if let Some(status) = self.pairs().get(&number) {
            status.fail();
        }
    }

    pub fn new_pair_status(&self) -> Arc<PairStatus> {
        Arc::new(PairStatus {
            cookie: self.last_cookie.fetch_add(1, Relaxed) + 1,
            has_failed: AtomicBool::new(false),
        })
    }

    pub fn pairs(&self) -> MutexGuard<'_, BTreeMap<u32, Arc<PairStatus>>> {
        self.pairs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Finds the inline limit by trial. A driver refuses a size before it allocates anything, so this
/// makes one tiny pair in all.
fn probe_inline<D: Driver>(driver: &D) -> Result<u32> {
    let domain = driver.create_domain()?;
    let queue = driver.create_queue(2, None)?;
    let attempt = |bytes| {
        let mut capacities = Capacities::default();
        capacities.send_requests = 1;
        capacities.receive_requests = 1;
        capacities.inline_bytes = bytes;
        let pair = driver.create_pair(&domain, [&queue; 2], &mut capacities, 0);
        pair.map(|_| bytes)
    };
    let largest = INLINE_SIZES.into_iter().find_map(|size| attempt(size).ok());
    largest.map_or_else(|| attempt(0), Ok)
}

/// Names `RLIMIT_MEMLOCK` as the cause of a failure to pin `bytes`. The kernel says only `ENOMEM`,
/// or `EPERM` if the limit is zero.
pub fn as_memlock_error(error: Error, bytes: usize) -> Error {
    let limit = getrlimit(Resource::Memlock).current;
    match (Errno::from_raw_os_error(error.errno()), limit) {
        (Errno::NOMEM, Some(_)) | (Errno::PERM, Some(0)) => Error::LockedMemory { bytes },
        _ => error,
    }
}

/// As [`as_memlock_error`], for a failure to create a queue, which a NIC pins too.
pub fn as_queue_memlock_error(device: &DeviceAttributes, error: Error, entries: u32) -> Error {
    if device.is_software {
        return error;
    }
    let bytes = (entries as usize * ENTRY_BYTES).next_multiple_of(4096);
    as_memlock_error(error, bytes)
}
