//! `rsocket doctor` on a device, and between the two hosts.

use rsocket_tests::harness::rsocket_command;

use crate::host::Family::V4;
use crate::host::Host::{self, Far, Near};
use crate::host::fresh_port;
use crate::library::{Provider, Settings, without};
use crate::program::{Program, TIME_LIMIT};

cases! {
    the_device_and_the_path_pass [ibverbs_full_run, rxe_full_run] sound;
    the_peer_trusts_nobody [ibverbs_full_run] untrusting;
    soft_roce_is_not_asked_for [ibverbs] |_| unchosen();
    no_memory_may_be_locked [ibverbs_full_run] no_locked_memory;
}

fn doctor(host: Host, settings: Settings, before: &str, flags: &str) -> Program {
    let settings = without("LD_PRELOAD", without("RSOCKET_LOG", settings));
    host.start(
        &settings,
        &format!("{before} {} doctor {flags}", rsocket_command().display()),
    )
}

fn meet(provider: Provider, far: Settings) -> [Program; 2] {
    let address = format!("{}:{}", Far.address(V4), fresh_port());
    let mut server = doctor(Far, far, "", &format!("--listen {address}"));
    server.next_line("waiting on", TIME_LIMIT);
    [doctor(Near, provider.auto(V4), "", &address), server]
}

fn sound(provider: Provider) {
    let [mut client, mut server] = meet(provider, provider.auto(V4));
    client.next_line("has an active port", TIME_LIMIT);
    assert!(
        client
            .next_line("transfer", TIME_LIMIT)
            .contains("intact, on ")
    );
    client.next_line("goes through", TIME_LIMIT);
    for end in [&mut client, &mut server] {
        assert!(end.next_line(" peer ", TIME_LIMIT).contains("intact, on "));
        end.succeeds();
    }
}

fn untrusting(provider: Provider) {
    let [mut client, _server] = meet(provider, without("RSOCKET_NETWORKS", provider.auto(V4)));
    client.next_line("at the other end, the peer is on another host", TIME_LIMIT);
    client.next_line("fix: give both hosts one key", TIME_LIMIT);
}

fn unchosen() {
    let mut doctor = doctor(Near, Settings::new(), "", "");
    doctor.next_line("is a software device", TIME_LIMIT);
    doctor.next_line("RSOCKET_PROVIDERS=shm,ibverbs", TIME_LIMIT);
    doctor.succeeds();
}

fn no_locked_memory(provider: Provider) {
    let mut doctor = doctor(
        Near,
        provider.auto(V4),
        "setpriv --bounding-set -ipc_lock prlimit --memlock=0",
        "",
    );
    assert!(
        doctor
            .next_line("locked memory", TIME_LIMIT)
            .starts_with("problem")
    );
    doctor.next_line("ulimit -l", TIME_LIMIT);
}
