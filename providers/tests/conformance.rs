//! The verbs conformance suite, on each provider.

mod shm {
    rsocket_verbs::conformance_suite!(rsocket_providers::Shm::device().unwrap());
}

mod shm_through_the_table {
    use rsocket_providers::ProviderKind;

    rsocket_verbs::conformance_suite!(ProviderKind::Shm.devices().unwrap().remove(0));
}
