//! Living inside someone else's process: forks, descriptors, cancellation and limits.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use rsocket_providers::ProviderKind;
use rsocket_sys::descriptor::{FdPlacement, set_placement};
use rsocket_verbs::{
    Access, ChannelEvent, CompletionKind, DomainOptions, Error, MemoryRegion, Operation, Payload,
    PostError, ProtectionDomain, SendRequest, State, Transition,
};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_getfd};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::support::{
    cancel_this_thread, connect, descriptors, in_child, in_new_process, shared_device, transfer,
    wait_for,
};

pub fn a_child_sees_regions_and_leaves_the_parent_unharmed(kind: ProviderKind) {
    let device = shared_device(kind);
    let (mut a, mut b) = connect(&device, &device);
    transfer(&mut a, &mut b, b"before");
    let (to, immediate) = (b.region.remote_address(), None);
    a.queue.arm().unwrap();
    a.post(7, Operation::Write { to, immediate }, 0, 6);

    let mut objects = Some((a, b, device));
    in_child(|| {
        let (mut a, b, device) = objects.take().unwrap();
        assert_eq!(b.bytes(0, 6), b"before");
        b.fill(100, b"from the child");
        let request = SendRequest::new(Operation::Write { to, immediate }, Payload::Inline(b"x"));
        let refused = Err(PostError::Device {
            errno: libc::EACCES,
        });
        assert_eq!(a.pair.post_send(request), refused);
        assert_eq!(a.pair.post_empty_receives(1), refused);
        assert_eq!(a.queue.poll(), None);
        assert!(matches!(a.channel.next_event(), Err(Error::Inherited)));
        assert!(matches!(
            a.pair.modify(Transition::Error),
            Err(Error::Inherited)
        ));
        assert!(matches!(device.next_event(), Err(Error::Inherited)));
    });

    let (mut a, mut b, _) = objects.unwrap();
    assert_eq!(b.bytes(100, 14), b"from the child");
    let done = a.completion();
    assert_eq!((done.id, done.outcome), (7, Ok(CompletionKind::Written)));
    let event = wait_for("the event", || a.channel.next_event().unwrap());
    assert!(matches!(event, ChannelEvent::Completions { .. }));
    transfer(&mut a, &mut b, b"after");
    transfer(&mut b, &mut a, b"and back");
    assert_eq!(a.pair.state(), State::ReadyToSend);
}

#[test]
#[ignore = "needs an RDMA device"]
fn regions_on_device_stay_in_children_with_fork_safety() {
    let test = "processes::regions_on_device_stay_in_children_with_fork_safety";
    in_new_process(test, &[("RDMAV_FORK_SAFE", "1".as_ref())], || {
        a_child_sees_regions_and_leaves_the_parent_unharmed(ProviderKind::Ibverbs);
    });
}

pub fn a_child_releases_every_descriptor(kind: ProviderKind) {
    let device = shared_device(kind);
    let mut objects = Some((connect(&device, &device), device));
    in_child(|| {
        assert_eq!(descriptors().len(), 4);
        drop(objects.take());
        assert_eq!(descriptors(), []);
    });
}

pub fn descriptors_are_kept_and_released_once(kind: ProviderKind) {
    const FLOOR: RawFd = 500;
    static RELEASED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
    static PLACEMENT: FdPlacement = FdPlacement {
        relocate: |fd| {
            assert!(fcntl_getfd(fd)?.contains(FdFlags::CLOEXEC));
            Ok(fcntl_dupfd_cloexec(fd, FLOOR)?)
        },
        pin: |fd| panic!("{fd} had room"),
        close: |file| {
            let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
            assert!(descriptors().contains(&fd), "{fd} has been closed already");
            RELEASED.lock().unwrap().push(fd);
        },
    };
    in_child(|| {
        assert!(set_placement(&PLACEMENT));
        let device = shared_device(kind);
        let (mut a, mut b) = connect(&device, &device);
        let kept = descriptors();
        assert_eq!(kept, [FLOOR, FLOOR + 1, FLOOR + 2, FLOOR + 3]);
        b.queue.arm().unwrap();
        transfer(&mut a, &mut b, b"moved");
        wait_for("the event", || b.channel.next_event().unwrap());
        assert_eq!(device.next_event().unwrap(), None);

        let sleeper = Arc::clone(b.channel.descriptor().unwrap());
        drop((a, b, device));
        assert_eq!(descriptors(), [sleeper.as_raw_fd()]);
        assert!(fcntl_getfl(&sleeper).unwrap().contains(OFlags::NONBLOCK));
        drop(sleeper);
        let mut released = RELEASED.lock().unwrap();
        released.sort_unstable();
        assert_eq!((&*released, descriptors()), (&kept, Vec::new()));
    });
}

pub fn a_pending_cancellation_waits(kind: ProviderKind) {
    let name = crate::support::setting("TEST_DEVICE");
    in_child(|| {
        cancel_this_thread();
        let device = kind.open(&name).unwrap();
        let (mut a, mut b) = connect(&device, &device);
        b.queue.arm().unwrap();
        transfer(&mut a, &mut b, b"not yet");
        b.channel.next_event().unwrap();
        device.next_event().unwrap();
    });
}

pub fn exhausted_locked_memory_is_named(kind: ProviderKind) {
    in_child(|| {
        let mut rights = capabilities(None).unwrap();
        rights.effective -= CapabilitySet::IPC_LOCK;
        set_capabilities(None, rights).unwrap();
        let domain = ProtectionDomain::new(&shared_device(kind), DomainOptions::default()).unwrap();
        let allocate = |limit, bytes| {
            let mut limits = getrlimit(Resource::Memlock);
            limits.current = Some(limit);
            setrlimit(Resource::Memlock, limits).unwrap();
            MemoryRegion::allocate(&domain, bytes, Access::all())
        };

        const BYTES: usize = 600 << 10;
        let first = allocate(1 << 20, BYTES).unwrap();
        for limit in [1 << 20, 0] {
            let error = allocate(limit, BYTES).err().unwrap();
            assert!(
                matches!(error, Error::LockedMemory { bytes: BYTES }),
                "{error}"
            );
            assert!(error.to_string().contains("RLIMIT_MEMLOCK"));
            assert_eq!(error.errno(), libc::ENOMEM);
        }
        drop(first);
        allocate(1 << 20, BYTES).unwrap();
    });
}
