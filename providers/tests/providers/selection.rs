//! Choosing a device, and sharing it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use rsocket_providers::ProviderKind::{self, Ibverbs, Rxe};
use rsocket_providers::{Selection, Unusable};

use crate::support::{
    connect, descriptors, guid, has_loaded_libibverbs, in_child, in_new_process, shared_device,
    transfer,
};

/// An open device has one descriptor for commands and one for events.
fn open_devices() -> usize {
    descriptors().len() / 2
}

pub fn callers_share_a_device_until_the_last_drops_it(kind: ProviderKind) {
    let first = shared_device(kind);
    let second = thread::spawn(move || shared_device(kind)).join().unwrap();
    assert_eq!(
        (second.attributes().provider, open_devices()),
        (kind.name(), 1)
    );
    drop(first);
    assert_eq!(open_devices(), 1);
    drop(second);
    assert_eq!(descriptors(), []);
}

pub fn a_lost_device_is_opened_again(kind: ProviderKind) {
    let lost = shared_device(kind);
    lost.set_lost();
    let devices = [shared_device(kind), shared_device(kind)];
    assert!(!devices[0].is_lost());
    assert_eq!(open_devices(), 2);
}

pub fn a_child_opens_its_own_device(kind: ProviderKind) {
    let (_inherited, guid) = (shared_device(kind), guid());
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        // Keeps the cache busy, so that forks find it locked.
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                Selection::named([kind]).device(guid).unwrap();
            }
        });
        let forks = scope.spawn(|| {
            for _ in 0..4 {
                in_child(|| {
                    let device = shared_device(kind);
                    let (mut a, mut b) = connect(&device, &device);
                    transfer(&mut a, &mut b, b"my own");
                });
            }
        });
        let forked = forks.join();
        is_done.store(true, Relaxed);
        forked.unwrap();
    });
}

pub fn new_credentials_get_a_new_device(kind: ProviderKind) {
    in_child(|| {
        let before = shared_device(kind);
        let mut old = connect(&before, &before);
        // Any user may do this, and the kernel counts it as a change.
        rustix::thread::set_keep_capabilities(true).unwrap();
        let after = shared_device(kind);
        assert_eq!(descriptors().len(), 6);
        let (mut a, mut b) = connect(&after, &after);
        transfer(&mut a, &mut b, b"new");
        if kind == Rxe {
            transfer(&mut old.0, &mut old.1, b"old");
        }
    });
}

mod soft_roce_on_device {
    use super::*;
    use crate::support::serialize;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn the_two_providers_agree_and_reach_each_other() {
        let _serial = serialize();
        let (library, native) = (shared_device(Ibverbs), shared_device(Rxe));
        let mut attributes = library.attributes().clone();
        attributes.provider = "rxe";
        assert_eq!(&attributes, native.attributes());
        assert!(attributes.is_software && attributes.max_inline >= 256);
        assert_eq!(
            library.query_port(1).unwrap(),
            native.query_port(1).unwrap()
        );

        let (mut a, mut b) = connect(&library, &native);
        let bytes: Vec<_> = (0..60_000).map(|at| (at % 251) as u8).collect();
        transfer(&mut a, &mut b, &bytes);
        transfer(&mut b, &mut a, &bytes[7..]);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn only_a_device_that_will_be_used_loads_the_library() {
        let test =
            "selection::soft_roce_on_device::only_a_device_that_will_be_used_loads_the_library";
        in_new_process(test, &[], || {
            let refusal = Selection::default().device(guid());
            assert!(matches!(refusal, Err(Unusable::Software(_))));
            let _native = Selection::named([Rxe, Ibverbs]).device(guid()).unwrap();
            assert!(!has_loaded_libibverbs());
            shared_device(Ibverbs);
            assert!(has_loaded_libibverbs());
        });
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_broken_library_hides_no_later_provider() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
        let test = "selection::soft_roce_on_device::a_broken_library_hides_no_later_provider";
        in_new_process(
            test,
            &[("LD_LIBRARY_PATH", folder.path().as_os_str())],
            || {
                let device = Selection::named([Ibverbs, Rxe]).device(guid()).unwrap();
                assert_eq!(device.attributes().provider, "rxe");
                let error = Selection::named([Ibverbs]).device(guid()).unwrap_err();
                assert!(
                    error
                        .to_string()
                        .starts_with("libibverbs cannot be loaded: ")
                );
            },
        );
    }
}
