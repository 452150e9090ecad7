//! The providers' tests: the conformance suite, what is particular to shared memory, and what the
//! providers of the kernel's devices must do besides. Tests named `on_device` need an RDMA device.

mod conformance;
mod events;
mod processes;
mod selection;
mod shm;
mod support;

use rsocket_providers::{ProviderKind, Selection, Unusable};

/// Runs each case on both providers.
macro_rules! on_both {
    ($($module:ident::$case:ident)*) => {
        on_both!(ibverbs_on_device Ibverbs $($module::$case)*);
        on_both!(rxe_on_device Rxe $($module::$case)*);
    };
    ($name:ident $kind:ident $($module:ident::$case:ident)*) => {
        mod $name {
            $(
                #[test]
                #[ignore = "needs an RDMA device"]
                fn $case() {
                    let _serial = crate::support::serialize();
                    crate::$module::$case(crate::ProviderKind::$kind);
                }
            )*
        }
    };
}

on_both! {
    processes::a_child_sees_regions_and_leaves_the_parent_unharmed
    processes::a_child_releases_every_descriptor
    processes::descriptors_are_kept_and_released_once
    processes::a_pending_cancellation_waits
    processes::exhausted_locked_memory_is_named
    selection::callers_share_a_device_until_the_last_drops_it
    selection::a_lost_device_is_opened_again
    selection::a_child_opens_its_own_device
    selection::new_credentials_get_a_new_device
    events::an_overflowing_queue_gives_an_event
    events::disruptive_a_new_address_on_soft_roce_gives_an_event
    events::disruptive_removing_soft_roce_gives_an_event_and_waits_for_us
}

#[test]
fn an_unknown_device_is_refused_without_loading_the_library() {
    support::in_new_process(
        "an_unknown_device_is_refused_without_loading_the_library",
        &[],
        || {
            let refusal = Selection::default().device(1);
            assert!(matches!(refusal, Err(Unusable::NoProvider(1))));
            let error = ProviderKind::Ibverbs.open("absent0").unwrap_err();
            assert_eq!(error.to_string(), "ibverbs has no device named absent0");
            assert!(!support::has_loaded_libibverbs());
        },
    );
}
