//! The conformance suite: the behaviour that every provider must have.
//!
//! `conformance_suite!` takes an expression that opens a device, and defines a test for each case.
//! Each case joins two queue pairs on that device, and panics on a failure.

mod events;
mod failures;
pub mod fixture;
mod objects;
mod transfers;

/// Defines one `#[test]` for each case. An attribute before the expression goes on each.
macro_rules! conformance_suite {
    (#[$attribute:meta] $device:expr) => {
        conformance_suite!(#[$attribute] $device; objects:
            the_device_and_its_port_describe_themselves
            limits_are_enforced_and_named
            regions_start_zeroed_and_bound_their_windows
            the_state_machine_refuses_shortcuts
            bad_requests_are_refused_at_the_post
            handles_can_be_dropped_in_any_order
            a_reset_pair_can_be_connected_again
        );
        conformance_suite!(#[$attribute] $device; transfers:
            sends_fill_receives_in_order
            scatter_lists_gather_and_scatter
            a_write_lands_without_a_remote_completion
            a_write_with_immediate_data_follows_earlier_writes
            a_synchronous_device_lends_what_a_write_could_reach
            a_nic_writes_the_callers_own_memory
            a_read_fetches_remote_bytes
            inline_bytes_are_taken_at_the_post
            unsignalled_requests_make_no_completion
            queues_wrap_many_times
            one_completion_queue_serves_several_pairs
            empty_writes_need_no_inline_room_key_or_buffer
            empty_segments_carry_nothing
            a_full_send_queue_refuses_and_loses_nothing
        );
        conformance_suite!(#[$attribute] $device; failures:
            remote_keys_ranges_and_rights_are_checked
            the_pair_limits_remote_access
            a_dropped_region_is_out_of_reach
            local_keys_ranges_and_rights_are_checked
            a_short_receive_fails_both_ends
            a_send_with_no_receive_fails
            a_peer_that_has_gone_fails_the_request
            an_error_flushes_receives_and_later_posts
            arrivals_outlive_the_pair
            freezing_splits_requests_into_delivered_and_refused
        );
        conformance_suite!(#[$attribute] $device; events:
            only_an_armed_queue_raises_an_event
            a_shared_channel_names_the_queue
            a_send_completion_raises_an_event
            a_flush_raises_an_event
            a_queue_can_be_dropped_with_its_event_taken_or_not
            a_sleeper_misses_no_message
        );
    };
    (#[$attribute:meta] $device:expr; $module:ident: $($case:ident)*) => {
        $(
            #[test]
            #[$attribute]
            fn $case() {
                super::$module::$case(&$device);
            }
        )*
    };
    ($device:expr) => {
        conformance_suite!(#[cfg(test)] $device);
    };
}

mod shm {
    conformance_suite!(rsocket_providers::Shm::device().unwrap());
}

mod shm_through_the_table {
    use rsocket_providers::ProviderKind;

    conformance_suite!(ProviderKind::Shm.devices().unwrap().remove(0));
}

fn open(kind: rsocket_providers::ProviderKind) -> rsocket_verbs::Device<rsocket_providers::Any> {
    let name = std::env::var("TEST_DEVICE").expect("TEST_DEVICE names the device");
    kind.open(&name).unwrap()
}

mod ibverbs_on_device {
    conformance_suite!(
        #[ignore = "needs an RDMA device"]
        super::open(rsocket_providers::ProviderKind::Ibverbs)
    );
}

mod rxe_on_device {
    conformance_suite!(
        #[ignore = "needs an RDMA device"]
        super::open(rsocket_providers::ProviderKind::Rxe)
    );
}
