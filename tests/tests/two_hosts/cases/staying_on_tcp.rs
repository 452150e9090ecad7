//! A connection that cannot be upgraded stays on TCP, whole and without a stall, and says why.

use crate::host::Family::V4;
use crate::host::Host::{self, Far, Near};
use crate::host::eventually;
use crate::library::{Provider, Settings, without};
use crate::link::{Device, Filter};
use crate::peer::{MIB, Pair, Peer};
use std::time::{Duration, Instant};

/// Waiting for the connection manager to give up even once would take longer.
const STALL: Duration = Duration::from_secs(2);

/// Longer than an upgrade takes.
const WATCH: Duration = Duration::from_secs(4);

/// The log gives this reason only as the connection closes.
const UNANSWERED: &str = "the peer has not answered";

cases! {
    only_the_client_is_preloaded [ibverbs, rxe_full_run] |provider| plain_peer(provider, Near);
    only_the_server_is_preloaded [ibverbs_full_run, rxe_full_run] |provider| plain_peer(provider, Far);
    the_client_trusts_another_network [ibverbs_full_run, rxe_full_run] |provider| other_network(provider, Near);
    the_server_trusts_another_network [ibverbs_full_run, rxe_full_run] |provider| other_network(provider, Far);
    the_client_trusts_no_network [ibverbs_full_run, rxe_full_run] |provider| no_network(provider, Near);
    the_server_trusts_no_network [ibverbs_full_run, rxe_full_run] |provider| no_network(provider, Far);
    soft_roce_is_not_asked_for [ibverbs_full_run] default_providers;
    the_client_may_lock_no_memory [ibverbs_full_run, rxe_full_run] |provider| memlock(provider, Near, 0);
    the_client_may_lock_too_little [ibverbs_full_run, rxe_full_run] |provider| memlock(provider, Near, 4096);
    the_server_may_lock_too_little [ibverbs_full_run, rxe_full_run] |provider| memlock(provider, Far, 4096);
}

mod disruptive_on_soft_roce {
    use super::*;

    cases! {
        the_client_has_no_device [ibverbs_full_run, rxe_full_run] |provider| no_device(provider, Near);
        the_server_has_no_device [ibverbs_full_run, rxe_full_run] |provider| no_device(provider, Far);
        the_path_to_the_client_is_blocked [ibverbs, rxe_full_run] |provider| blocked(provider, Near);
        the_path_to_the_server_is_blocked [ibverbs_full_run, rxe_full_run] |provider| blocked(provider, Far);
    }
}

pub fn end_on(pair: &mut Pair, host: Host) -> &mut Peer {
    match host {
        Near => &mut pair.client,
        Far => &mut pair.server,
    }
}

/// Connects the end on `host`, with `own` settings, to one with `other` settings.
pub fn connect(host: Host, own: &Settings, other: &Settings) -> Pair {
    match host {
        Near => Pair::start(own, other).connect(V4),
        Far => Pair::start(other, own).connect(V4),
    }
}

#[track_caller]
pub fn chat_without_a_stall(pair: &mut Pair) {
    let slowest = pair.chat();
    assert!(slowest < STALL, "a round trip took {slowest:?}");
}

/// Keeps the pair busy and closes it. The end on `host` must give `reason`.
#[track_caller]
pub fn assert_stays(pair: &mut Pair, host: Host, reason: &str) {
    let (start, mut sent) = (Instant::now(), pair.written_to_tcp() + 2 * MIB);
    let awaited =
        |pair: &mut Pair| reason != UNANSWERED && end_on(pair, host).program.count(reason) == 0;
    while start.elapsed() < WATCH || (start.elapsed() < 5 * WATCH && awaited(pair)) {
        chat_without_a_stall(pair);
        sent += Pair::CHAT_BYTES;
    }
    pair.exchange(MIB);
    assert_eq!(
        pair.written_to_tcp(),
        sent,
        "TCP must carry the program's bytes, and no others"
    );

    let closing = Instant::now();
    pair.close();
    assert!(
        closing.elapsed() < 2 * STALL,
        "closing took {:?}",
        closing.elapsed()
    );
    let log = end_on(pair, host).program.output();
    let gives_reason = |line: &String| line.contains("on TCP, because") && line.contains(reason);
    assert!(
        log.iter().any(gives_reason),
        "the log does not say {reason:?}"
    );
    for end in [&mut pair.client, &mut pair.server] {
        assert_eq!(
            end.program.count("upgraded, on"),
            0,
            "the log tells of an upgrade"
        );
    }
}

fn plain_peer(provider: Provider, host: Host) {
    let mut pair = connect(host, &provider.auto(V4), &Settings::new());
    assert_stays(&mut pair, host, UNANSWERED);
}

/// The host trusts its own address, which must not count.
fn other_network(provider: Provider, host: Host) {
    let mut own = provider.auto(V4);
    own.push(format!("RSOCKET_NETWORKS={}/32", host.address(V4)));
    assert_stays(
        &mut connect(host, &own, &provider.auto(V4)),
        host,
        "RSOCKET_NETWORKS",
    );
}

fn no_network(provider: Provider, host: Host) {
    let own = without("RSOCKET_NETWORKS", provider.auto(V4));
    assert_stays(
        &mut connect(host, &own, &provider.auto(V4)),
        host,
        "RSOCKET_NETWORKS",
    );
}

fn default_providers(provider: Provider) {
    let settings = without("RSOCKET_PROVIDERS", provider.auto(V4));
    assert_stays(
        &mut connect(Near, &settings, &settings),
        Near,
        "software device",
    );
}

fn memlock(provider: Provider, host: Host, bytes: u32) {
    let mut pair = Pair::start(&provider.auto(V4), &provider.auto(V4));
    end_on(&mut pair, host).run(&format!("memlock {bytes}"));
    assert_stays(&mut pair.connect(V4), host, "RLIMIT_MEMLOCK");
}

fn no_device(provider: Provider, host: Host) {
    let mut device = Device::on(host);
    device.start_deleting();
    device.finish_deleting();
    assert_stays(&mut Pair::auto(provider, V4), host, "no device reaches");
}

fn blocked(provider: Provider, host: Host) {
    let filter = Filter::dropping_all(host);
    let mut pair = Pair::auto(provider, V4);
    // The path must have been tried, or this would be a test of something else.
    eventually("a RoCE packet is dropped", || {
        chat_without_a_stall(&mut pair);
        filter.packets() > 0
    });
    assert_stays(&mut pair, Far, UNANSWERED);
}
