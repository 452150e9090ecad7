//! Tests, on a fake driver, of what NICs do and Soft-RoCE never does.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{
    Access, Capacities, CompletionQueue, Device, DeviceEvent, DomainOptions, Error, Gid, LinkLayer,
    ProtectionDomain, QueuePair, RegionKeys, Result, State, Window,
};
use rustix::io::Errno;

use super::abi::{self, GidEntry, WorkCompletion};
use super::driver::{AsyncEvent, Driver, Limits};
use super::provider::Kernel;
use super::sysfs::Listing;
use super::transition::{ModifyQp, RawPort};
use super::work::{Receives, WorkRequest};

const INLINE_LIMIT: u32 = 101;
const GIDS_IN_USE: u32 = 100;

thread_local! {
    static EVENTS: RefCell<VecDeque<Result<AsyncEvent, Errno>>> = RefCell::default();
}

struct FakeNic(std::fs::File);

impl Driver for FakeNic {
    const NAME: &str = "fake";

    type Domain = ();
    type Region = ();
    type Channel = ();
    type Queue = ();
    type Pair = ();

    fn open(_: &Listing) -> Result<Self> {
        Ok(Self(std::fs::File::open("/dev/null").unwrap()))
    }

    fn file(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn limits(&self) -> Result<Limits> {
        Ok(Limits {
            ports: 2,
            requests: 64,
            segments: 100,
            completions: 64,
            regions: 8,
            reads: 256,
        })
    }

    fn port(&self, _: u8) -> Result<RawPort> {
        Ok(RawPort {
            state: abi::PORT_ACTIVE,
            link_layer: 1,
            flags: 0,
            mtu: abi::MTU_4096,
            max_message: 1 << 30,
            lid: 9,
            gid_table_len: 1024,
        })
    }

    /// Entry `n` is on port 1 if `n` is even. The first has only a prefix.
    fn gids(&self, into: &mut [GidEntry]) -> Option<usize> {
        for (index, entry) in (0..).zip(into.get_mut(..GIDS_IN_USE as usize)?) {
            (entry.gid, entry.gid_index, entry.port_num) = (gid(index).0, index, 1 + index % 2);
        }
        Some(GIDS_IN_USE as usize)
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let event = EVENTS.with_borrow_mut(VecDeque::pop_front);
        event.transpose().map_err(Error::from_call("read"))
    }

    fn create_domain(&self) -> Result<()> {
        Ok(())
    }

    fn create_queue(&self, _: u32, _: Option<(&(), u64)>) -> Result<()> {
        Ok(())
    }

    fn poll(&self, (): &()) -> Result<Option<WorkCompletion>, Errno> {
        Err(Errno::IO)
    }

    /// A pair's number is 100 more than its cookie.
    fn create_pair(
        &self,
        (): &(),
        _: [&(); 2],
        wanted: &mut Capacities,
        cookie: u64,
    ) -> Result<((), u32)> {
        if wanted.inline_bytes > INLINE_LIMIT {
            return Err(Error::from_call("creating a queue pair")(Errno::INVAL));
        }
        Ok(((), 100 + cookie as u32))
    }

    fn register(&self, (): &(), _: Window<'_>, _: Access) -> Result<((), RegionKeys)> {
        unreachable!()
    }

    fn create_channel(&self) -> Result<((), Arc<Descriptor>)> {
        unreachable!()
    }

    fn next_tag(&self, (): &()) -> Result<Option<u64>> {
        unreachable!()
    }

    fn arm(&self, (): &()) -> Result<()> {
        unreachable!()
    }

    fn modify(&self, (): &mut (), _: &ModifyQp) -> Result<()> {
        unreachable!()
    }

    fn post_send(&self, (): &mut (), _: &WorkRequest<'_>) -> Result<(), Errno> {
        unreachable!()
    }

    fn post_receives(&self, (): &mut (), _: Receives<'_>) -> Result<(), Errno> {
        unreachable!()
    }
}

fn gid(index: u32) -> Gid {
    Gid((0xfe80 << 112 | u128::from(index)).to_be_bytes())
}

fn open() -> Device<Kernel<FakeNic>> {
    let listing = Listing {
        name: "nic0".to_owned(),
        node: String::new(),
        abi_version: 1,
        guid: 1,
        is_rxe: false,
        is_software: false,
        is_iwarp: false,
    };
    Device::new(Kernel::<FakeNic>::open(&listing).unwrap()).unwrap()
}

fn pair(device: &Device<Kernel<FakeNic>>) -> QueuePair<Kernel<FakeNic>> {
    let domain = ProtectionDomain::new(device, DomainOptions::default()).unwrap();
    let queue = CompletionQueue::new(device, 1).unwrap();
    QueuePair::new(&domain, &queue, &queue, Capacities::default()).unwrap()
}

fn raise(kind: u32, subject: u64) {
    EVENTS.with_borrow_mut(|events| events.push_back(Ok(AsyncEvent { kind, subject })));
}

#[test]
fn limits_and_ports_are_the_nics_own() {
    let device = open();
    let limits = device.attributes();
    assert_eq!((limits.max_inline, limits.max_segments), (96, 32));
    assert_eq!(limits.max_reads, 255);
    let port = device.query_port(1).unwrap();
    assert_eq!(port.link_layer, LinkLayer::InfiniBand);
    assert_eq!((port.lid, port.gids.len()), (9, 1024));
    assert_eq!(port.gids[..4], [None, None, Some(gid(2)), None]);
    assert_eq!(port.gids[98..101], [Some(gid(98)), None, None]);
}

#[test]
fn an_event_fails_only_the_pair_that_it_names() {
    let device = open();
    let [dropped, failing, healthy] = [(); 3].map(|()| pair(&device));
    let number = failing.number();
    raise(abi::EVENT_QP_FATAL, u64::from(dropped.number()) - 100);
    drop(dropped);
    // An event of a kind that we ignore.
    raise(4, u64::from(healthy.number()) - 100);
    raise(abi::EVENT_QP_ACCESS_ERR, u64::from(number) - 100);
    let failed = DeviceEvent::PairFailed { number };
    assert_eq!(device.next_event().unwrap(), Some(failed));
    assert_eq!(device.next_event().unwrap(), None);
    assert_eq!(failing.state(), State::Error);
    assert_eq!(healthy.state(), State::Reset);
}

#[test]
fn a_nic_that_is_removed_is_lost_once() {
    for says_so in [true, false] {
        let device = open();
        let pair = pair(&device);
        if says_so {
            raise(abi::EVENT_DEVICE_FATAL, 0);
        }
        EVENTS.with_borrow_mut(|events| events.extend([Err(Errno::IO), Err(Errno::IO)]));
        assert_eq!(device.next_event().unwrap(), Some(DeviceEvent::Lost));
        assert_eq!(pair.state(), State::Error);
        (0..2).for_each(|_| assert_eq!(device.next_event().unwrap(), None));
    }
}

#[test]
fn a_queue_that_cannot_be_polled_is_reported_once() {
    let device = open();
    let mut queue = CompletionQueue::new(&device, 1).unwrap();
    for event in [Some(DeviceEvent::QueueFailed), None] {
        assert_eq!(queue.poll(), None);
        assert_eq!(device.next_event().unwrap(), event);
    }
}
