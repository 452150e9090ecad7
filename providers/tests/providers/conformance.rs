//! The verbs conformance suite, on each provider.

mod shm {
    rsocket_verbs::conformance_suite!(rsocket_providers::Shm::device().unwrap());
}

mod shm_through_the_table {
    use rsocket_providers::ProviderKind;

    rsocket_verbs::conformance_suite!(ProviderKind::Shm.devices().unwrap().remove(0));
}

fn open(kind: rsocket_providers::ProviderKind) -> rsocket_verbs::Device<rsocket_providers::Any> {
    let name = std::env::var("TEST_DEVICE").expect("TEST_DEVICE names the device");
    kind.open(&name).unwrap()
}

mod ibverbs_on_device {
    rsocket_verbs::conformance_suite!(
        #[ignore = "needs an RDMA device"]
        super::open(rsocket_providers::ProviderKind::Ibverbs)
    );
}

mod rxe_on_device {
    rsocket_verbs::conformance_suite!(
        #[ignore = "needs an RDMA device"]
        super::open(rsocket_providers::ProviderKind::Rxe)
    );
}
