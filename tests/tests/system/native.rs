//! A program sees in native mode what it sees on kernel TCP, on shared memory and on a device.

use rsocket_tests::LANE_PROOF;
use rsocket_tests::harness::{Finished, Job, Launcher, Turn, compare_transcripts};
use rsocket_tests::sys::family::has_root_for;
use rsocket_tests::sys::process::enter_private_network;

fn run(launcher: Launcher, scenario: &str, address: &str, settings: &[(&str, &str)]) -> Finished {
    let _turn = Turn::shared();
    let mut command = launcher.command(env!("NATIVE_SCENARIOS"));
    Job::run(
        command
            .args([scenario, address])
            .envs(settings.iter().copied()),
    )
}

fn compare(scenario: &str, address: &str, provider: &str) {
    let oracle = run(Launcher::KernelTcp, scenario, address, &[]).output();
    assert!(oracle.contains(LANE_PROOF));
    let settings = [
        ("RSOCKET_MODE", "native"),
        ("RSOCKET_PROVIDERS", provider),
        ("RSOCKET_LOG", "info"),
    ];
    let native = run(Launcher::LdPreload, scenario, address, &settings);
    let connected = format!("connected, on {provider}");
    assert!(native.stderr.contains(&connected), "{}", native.stderr);
    compare_transcripts(&oracle, &native.output());
}

fn own_address() -> String {
    std::env::var("TEST_ADDRESS").expect("TEST_ADDRESS names this host on its device")
}

macro_rules! scenarios {
    ($($name:ident: $scenario:ident,)*) => {
        mod shm {$(
            #[test]
            fn $name() {
                super::compare(stringify!($scenario), "127.0.0.1", "shm");
            }
        )*}
        scenarios!(rxe_on_device_of_either_host_full_run, "rxe", $($name: $scenario,)*);
        scenarios!(ibverbs_on_device_of_either_host_full_run, "ibverbs", $($name: $scenario,)*);
    };
    ($module:ident, $provider:literal, $($name:ident: $scenario:ident,)*) => {
        mod $module {$(
            #[test]
            #[ignore = "needs an RDMA device"]
            fn $name() {
                super::compare(stringify!($scenario), &super::own_address(), $provider);
            }
        )*}
    };
}

scenarios! {
    addresses_descriptors_and_mistakes: addresses,
    a_dual_stack_listener_takes_an_ipv4_caller: dual_stack,
    a_connect_that_does_not_block_is_accepted_or_refused: connect_without_blocking,
    a_stream_wraps_the_ring_and_half_closes: stream_and_half_close,
    a_full_socket_gives_an_edge_when_it_drains: fill_and_drain,
    unread_bytes_reset_and_an_exit_ends_cleanly: endings,
    signals_shutdowns_and_time_outs_end_waits: interruptions,
    a_child_disturbs_no_connection_and_can_take_a_listener: forks,
    a_killed_peer_gives_end_of_file_only_on_one_host: killed_peer,
    a_connection_left_to_a_child_never_ends_cleanly: child_serves,
    a_registration_that_outlives_its_fd_reports_no_hang_up: close_while_registered,
    callers_beyond_the_backlog_wait: callers_beyond_the_backlog,
    an_exit_does_not_fail_other_threads: exit_beside_busy_threads,
    dup2_onto_a_free_fd_is_safe_from_the_service_thread: take_free_fds_while_callers_come,
    the_programs_fork_handlers_neither_hang_nor_end_its_connections: fork_handlers,
}

scenarios! {
    rxe_on_device_of_either_host, "rxe",
    a_connect_that_does_not_block_is_accepted_or_refused: connect_without_blocking,
    a_stream_wraps_the_ring_and_half_closes: stream_and_half_close,
    unread_bytes_reset_and_an_exit_ends_cleanly: endings,
    a_child_disturbs_no_connection_and_can_take_a_listener: forks,
}

#[test]
fn an_address_that_no_chosen_provider_reaches_is_a_clear_error() {
    let settings = [
        ("RSOCKET_MODE", "native"),
        ("RSOCKET_PROVIDERS", "ibverbs"),
        ("RSOCKET_LOG", "warn"),
    ];
    let failed = run(Launcher::LdPreload, "addresses", "127.0.0.1", &settings);
    assert_eq!(failed.status.code(), Some(1));
    for words in ["bind failed: no device reaches 127.0.0.1", "No such device"] {
        assert!(failed.stderr.contains(words), "{}", failed.stderr);
    }
}

macro_rules! privileged_ports {
    ($($scenario:ident)*) => {
        mod privileged_ports {$(
            #[test]
            fn $scenario() {
                super::compare_privileges(stringify!($scenario));
            }
        )*}
    };
}

fn compare_privileges(scenario: &str) {
    if !has_root_for("privileged ports") {
        return;
    }
    let [oracle, native] = [Launcher::KernelTcp, Launcher::LdPreload].map(|launcher| {
        enter_private_network().unwrap();
        let mut command = launcher.command(env!("PRIVILEGED_PORTS"));
        command.envs([("RSOCKET_MODE", "native"), ("RSOCKET_LOG", "info")]);
        Job::run(command.arg(scenario))
    });
    let (oracle, log) = (oracle.output(), native.stderr.clone());
    assert_eq!(
        oracle.contains("a call"),
        log.contains("connected, on shm"),
        "{log}"
    );
    compare_transcripts(&oracle, &native.output());
}

privileged_ports! {
    without_the_right
    in_a_user_namespace
    with_only_the_capability
    after_dropping_privileges
    in_a_worker
    beside_a_udp_server
    with_a_higher_threshold
    with_a_lower_threshold
    in_a_chroot
    in_a_chroot_with_a_lower_threshold
    after_the_threshold_rises
}
