//! The scenarios give the same transcript through an RDMA device, on `ibverbs`, as on kernel TCP.
//!
//! Both ends are on one host, and use its address on the device.

use rsocket_tests::LANE_PROOF;
use rsocket_tests::harness::{Setting, compare_with};
use std::path::Path;

/// Makes the test of a scenario, unless it is one of those that cannot run through a card.
macro_rules! unless_left_out {
    // It is about loopback itself.
    (addresses ipv4_upgrades_between_two_loopback_addresses $test:item) => {};

    // Their network namespaces have no card.
    (namespaces a_socket_of_another_network_stays_on_tcp $test:item) => {};
    (namespaces one_threads_move_keeps_the_other_threads_streams $test:item) => {};
    (proxies a_proxy_needs_no_loopback $test:item) => {};
    (proxies new_programs_see_addresses_of_each_family $test:item) => {};
    (proxies a_remote_peer_never_looks_local $test:item) => {};
    (proxies a_remote_peer_never_looks_local_where_namespaces_are_denied $test:item) => {};

    // On a card a killed peer gives a reset, not end of file. `two_hosts` tests that.
    (counts a_socket_in_a_large_set_notices_a_killed_peer_between_waits $test:item) => {};
    (killed_peer wakes_a_survivor_in_recv $test:item) => {};
    (killed_peer wakes_a_survivor_in_poll $test:item) => {};
    (killed_peer wakes_a_survivor_in_select $test:item) => {};
    (killed_peer wakes_a_survivor_in_epoll $test:item) => {};
    (killed_peer leaves_its_last_words_to_a_reader_that_never_waits $test:item) => {};

    // On a card the upgrade is made in the background, so no number of bytes is promised. `two_hosts`
    // tests the share of a stream after it.
    (streams under_a_tenth_of_a_gibibyte_crosses_tcp $test:item) => {};
    (streams a_transfer_on_one_core_stays_on_the_ring $test:item) => {};
    (streams a_transfer_outlasts_32_bit_counters $test:item) => {};
    (bulk a_stream_upgrades_within_4_mib $test:item) => {};

    // They count the user's processes, and with a NIC the service thread is one more.
    (lowered_limits a_lower_limit_on_processes_costs_no_reset $test:item) => {};
    (lowered_limits the_last_process_is_the_programs $test:item) => {};
    (lowered_limits an_idle_relay_gives_its_process_to_the_program $test:item) => {};
    (lowered_limits soft_limits_that_are_used_up_cost_no_reset $test:item) => {};

    // They measure memory that two ends share, with as many connections as a NIC in the lab would take minutes over.
    (idle_rings $name:ident $test:item) => {};
    (memory_limits $name:ident $test:item) => {};

    // The lab would take hours over 8 GiB.
    (long_calls each_call_is_cut_at_the_same_length $test:item) => {};

    // With a card the process has a second thread, and such a one-shot or `unshare` then means TCP.
    (epoll_modes an_armed_one_shot_stays_armed_across_the_upgrade $test:item) => {};
    (tasks unsharing_with_one_thread_stays_accelerated $test:item) => {};

    // libibverbs calls libc by name, and so reaches a program's own definitions as any library does.
    (own_names a_programs_own_definitions_get_only_its_own_calls $test:item) => {};
    (lookup an_earlier_preload_sees_each_call_once $test:item) => {};
    (lookup a_later_preload_sees_each_call_once $test:item) => {};

    // A post to a NIC cannot be abandoned, so its buffer is checked only just before it.
    (truncation a_file_may_be_truncated_during_a_write $test:item) => {};

    // Hundreds of threads take too long in the lab.
    (own_stack threads_in_read_cost_little_and_leave_nothing_behind $test:item) => {};
    (own_stack threads_in_read_leave_the_program_its_address_space $test:item) => {};
    (own_stack mlockall_locks_no_stack_of_the_librarys $test:item) => {};

    // A connection on a NIC has two descriptors, which do not fit under these scenarios' limit.
    (room $name:ident $test:item) => {};

    // On a NIC a ring that cannot grow is given up, and a blocking write waits for its spill to land.
    (nonblocking with_the_budget_spent_only_large_writes_use_tcp $test:item) => {};
    (nonblocking a_blocking_write_does_not_wait_for_a_small_ring $test:item) => {};

    // Single steps take too long in the lab.
    (stepping $name:ident $test:item) => {};

    // On Soft-RoCE each post is a system call.
    (costs sending_to_a_spinning_reader_makes_no_system_call_per_message $test:item) => {};

    ($group:ident $name:ident $test:item) => {
        $test
    };
}

/// A proof of the ring takes 50 round trips.
const PACKETS_OF_A_PROOF: u64 = 100;

/// By the device's own count, which Soft-RoCE keeps under another name than a card.
fn packets_sent() -> u64 {
    let device = std::env::var("TEST_DEVICE").expect("TEST_DEVICE names the device");
    let port = Path::new("/sys/class/infiniband")
        .join(device)
        .join("ports/1");
    let names = ["hw_counters/sent_pkts", "counters/port_xmit_packets"];
    let mut counters = names
        .iter()
        .map(|name| std::fs::read_to_string(port.join(name)));
    let packets = counters.find_map(Result::ok).expect("a packet counter");
    packets.trim().parse().expect("a number")
}

fn compare(program: &Path, scenario: &str) {
    let before = packets_sent();
    let transcript = compare_with(&[Setting::Card], program, scenario);
    if transcript.contains(&format!("{LANE_PROOF} Ring")) {
        rsocket_tests::wait_until("the device has counted the packets", || {
            packets_sent() - before >= PACKETS_OF_A_PROOF
        });
    }
}

macro_rules! test {
    ($group:ident $name:ident $program:expr, $scenario:expr) => {
        unless_left_out! {
            $group $name
            #[test]
            #[ignore = "needs an RDMA device"]
            fn $name() {
                crate::compare($program.as_ref(), $scenario);
            }
        }
    };
}

macro_rules! tests {
    ($($group:ident { $($(#[$attribute:meta])* $turn:ident $name:ident,)* })*) => {$(
        mod $group {$(
            test!($group $name env!("CARGO_BIN_EXE_scenario"), concat!(stringify!($group), "::", stringify!($name)));
        )*}
    )*};
}

macro_rules! c_tests {
    ($($source:ident { $($name:ident: $scenario:ident,)* })*) => {
        mod in_c {$(
            mod $source {$(
                test!($source $name concat!(env!("C_PROGRAMS"), "/", stringify!($source)), stringify!($scenario));
            )*}
        )*}
    };
}

mod on_device_of_either_host_full_run {
    rsocket_tests::catalog!(tests);
    rsocket_tests::waiting_catalog!(tests);
    rsocket_tests::c_catalog!(c_tests);
}

/// What the default run takes: a short scenario from each of the main groups.
mod on_device_of_either_host {
    tests! {
        addresses { shared ipv6_upgrades, }
        calls { shared every_send_call_reaches_every_recv_call, }
        closing { shared a_blocked_recv_sees_the_peer_close, }
        costs { alone an_idle_connection_sleeps_in_poll, }
        descriptors { shared dup2_over_a_socket_closes_it, }
        endings { shared a_reset_fails_the_next_send_once, }
        epoll { shared edge_triggering_fires_once_for_each_arrival_or_modification, }
        hand_back { shared an_unknown_option, }
        holders { shared the_holder_becomes_a_daemon, }
        killed_peer { shared fails_a_sender_that_never_waits, }
        listeners { shared a_child_closes_its_copy_and_exits, }
        modes { shared fionread_counts_unread_bytes, }
        nesting { shared an_outer_edge_fires_once_for_each_arrival, }
        next_reader { shared a_failed_exec_spares_the_holder, }
        options { shared so_error_takes_a_reset_once_and_leaves_the_bytes, }
        processes { shared a_connection_crosses_exec, }
        readiness { shared pipes_and_sockets_are_reported_together, }
        sendfile { shared moves_the_offset_or_the_file_position, }
        signals { shared a_handler_interrupts_recv, }
        splicing { shared end_of_file_comes_after_the_bytes, }
        stand_ins { shared a_holder_from_an_earlier_fork_goes_on_in_order, }
        threads { shared each_sleeping_reader_wakes_for_its_own_byte, }
        urgent { shared the_mark_follows_the_unread_bytes, }
    }

    c_tests! {
        kernel_tls { records_that_are_unread_on_the_ring_are_decrypted: start_with_unread_records, }
        processes { bytes_read_during_exit_cause_no_reset: read_and_answer_during_exit, }
        unwinding { cancelling_a_waiting_thread_leaves_its_socket_usable: cancel_waits, }
        vfork { unread_bytes_reach_a_vfork_childs_program: inherit_in_place, }
    }
}
