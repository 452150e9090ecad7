//! Each reason for staying on TCP is brought about, and seen in `rsocket ss`.

use std::collections::BTreeSet;

use rsocket_tests::harness::{Launcher, library_with_fault_points};
use rsocket_tests::sys::family::has_root_for;
use rsocket_tests::sys::process::enter_private_network;

use crate::status::situation::{PYTHON, SCRIPT, Situation};

/// Each line has a test's name, its situation, and the reason's code and some of its words.
macro_rules! reasons {
    ($codes:ident, if $can_run:expr; $($test:ident: $line:literal => $code:literal $words:literal;)*) => {
        const $codes: &[&str] = &[$($code),*];
        $(
            #[test]
            fn $test() {
                if $can_run {
                    Situation::new($line).assert_reason($code, $words);
                }
            }
        )*
    };
}

reasons! {
    FOR_ANYONE, if true;
    it_has_not_been_busy: "quiet" => "not-busy" "not been busy";
    the_peer_lacks_the_library: "plain_peer" => "no-answer" "may not have the library";
    no_provider_reaches_the_peer: "RSOCKET_PROVIDERS=rxe busy" => "no-provider" "RSOCKET_PROVIDERS";
    the_peer_went_back: "peer_left" => "peer-left" "went back to TCP";
    the_peer_died: "dead_peer" => "peer-died" "the peer died";
    the_rings_were_spoilt: "scribbled" => "fault" "";
    the_process_entered_a_sandbox: "harmless_sandbox" => "interrupted" "entered a sandbox";
    a_sandbox_denies_a_call: "denying_sandbox" => "sandbox" "denies the system call shutdown";
    a_sandbox_can_kill: "deadly_sandbox" => "sandbox" "can kill it";
    a_sandbox_denies_netlink: "netlink_denied" => "no-netlink" "RestrictAddressFamilies=";
    a_sandbox_denies_shared_memory: "memory_denied" => "unrecorded" "shared memory";
    a_sandbox_denies_locks: "locks_denied" => "no-locks" "cannot be counted";
    no_connection_is_allowed: "RSOCKET_MAX_CONNECTIONS=0 busy" => "budget" "RSOCKET_MAX_CONNECTIONS";
    no_memory_is_allowed: "RSOCKET_MAX_MEMORY=1k busy" => "budget" "RSOCKET_MAX_MEMORY";
    the_descriptors_have_run_out: "out_of_descriptors" => "budget" "descriptors";
    the_library_is_off: "RSOCKET_MODE=off busy" => "off" "RSOCKET_MODE";
    a_setting_is_wrong: "RSOCKET_MODE=fast busy" => "bad-setting" "wrong value";
    the_port_is_left_out: "RSOCKET_PORTS=1 busy" => "port" "RSOCKET_PORTS leaves out port";
    the_program_is_left_out: "RSOCKET_PROGRAMS=-python* busy" => "program" "RSOCKET_PROGRAMS";
    the_library_is_missing: "LD_PRELOAD=/absent/librsocket_preload.so busy" => "not-loaded" "cannot reach /absent";
    a_child_holds_it: "forked" => "forked" "since a fork";
    a_new_program_holds_it: "inherited" => "inherited" "may have inherited it";
    it_came_by_exec: "received" => "received" "came from another program";
    another_holder_barred_it: "barred" => "barred" "another holder";
    it_has_a_proxy_socket: "proxy_socket" => "stand-in" "passes through a relay";
    it_has_a_low_water_mark: "low_water_mark" => "low-water-mark" "low-water mark";
    it_is_shut_for_reading: "shut_for_reading" => "shut-for-reading" "for reading";
    it_was_sent_away: "passed" => "passed" "Unix socket";
    it_is_standard_input: "standard_stream" => "standard-stream" "standard input";
    one_call_missed_the_hooks: "partly_unseen" => "unseen-calls" "through libc";
    every_call_missed_the_hooks: "wholly_unseen" => "unseen-calls" "through libc";
    it_carried_urgent_data: "urgent_data" => "feature" "urgent data";
    it_has_an_unknown_option: "option" => "option" "uses SO_TIMESTAMP on it";
    it_had_an_unknown_ioctl: "ioctl" => "ioctl" "ioctl 0x7a7a";
    an_object_makes_inline_calls: "inline_calls" => "inline-calls" "liburing.so.2 makes system calls inline";
    the_scan_is_under_way: "RSOCKET_UPGRADE=eager one_call" => "scanning" "still being searched";
    a_kernel_thread_polls_its_io_uring: "polling_thread" => "unseen-calls" "SQPOLL";
    a_thread_has_its_own_descriptors: "unshared" => "unseen-calls" "no hook sees";
    a_thread_waits_for_it_in_the_kernel: "waited_for_in_the_kernel" => "input-on-tcp" "waiting for it in the kernel";
}

reasons! {
    FOR_ROOT, if has_root_for("a private network") && enter_private_network().map(|()| true).unwrap();
    it_is_of_another_network: "left_behind" => "namespace" "another network namespace";
    the_peer_is_elsewhere: "on_two_hosts" => "peer-elsewhere" "RSOCKET_NETWORKS";
    the_address_is_translated: "translated" => "translated" "translated";
    the_peers_user_is_not_mapped: "unshare --user busy" => "unmapped-user" "PrivateUsers=";
    the_key_file_is_missing: "RSOCKET_PROVIDERS=ibverbs RSOCKET_KEY_FILE=/absent on_a_network" => "key-file" "/absent";
    no_device_is_on_the_route: "RSOCKET_PROVIDERS=ibverbs RSOCKET_NETWORKS=192.0.2.1 on_a_network" => "failed" "the upgrade failed";
}

#[test]
fn the_peer_has_another_release() {
    let mut command = Launcher::LdPreload.command(PYTHON);
    command
        .args([SCRIPT, "peer_of_other_release"])
        .arg(library_with_fault_points());
    Situation::start(&mut command).assert_reason("other-release", "another release");
}

/// `distrust` needs two hosts, and `two_hosts/cases/keys.rs` sees it.
#[test]
fn the_source_the_manual_and_these_tests_have_the_same_reasons() {
    let tested = [FOR_ANYONE, FOR_ROOT, &["other-release", "distrust"]].concat();
    let tested = BTreeSet::from_iter(tested);
    let is_code = |text: &&str| {
        text.len() > 2
            && text
                .bytes()
                .all(|letter| letter.is_ascii_lowercase() || letter == b'-')
    };

    let manual = include_str!("../../../../docs/troubleshooting.md").lines();
    let listed = manual.filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(BTreeSet::from_iter(listed.filter(is_code)), tested);

    let sources = [
        include_str!("../../../../preload/src/stats/reason.rs"),
        include_str!("../../../../rsocket/core/src/config/stats/flag.rs"),
        include_str!("../../../../rsocket/core/src/config/stats/mod.rs"),
    ];
    let texts = sources
        .iter()
        .flat_map(|source| source.split('"').skip(1).step_by(2));
    // Some other words look like codes, and one code is the command's own.
    let mut coded = BTreeSet::from_iter(texts.filter(is_code));
    coded
        .retain(|text| !["descriptors", "memory", "stdio", "-w-s", "rsocket-relay"].contains(text));
    coded.insert("not-loaded");
    assert_eq!(coded, tested);
}
