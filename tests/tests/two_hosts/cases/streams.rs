//! An upgraded connection carries what TCP would, and ends as TCP would.

use crate::host::Family::{self, V4, V6};
use crate::library::Provider;
use crate::peer::{MIB, Pair};

cases! {
    blocking_calls_leave_tcp [ibverbs, rxe_full_run] |provider| leaves_tcp(provider, V4, "");
    poll_leaves_tcp [ibverbs_full_run, rxe_full_run] |provider| leaves_tcp(provider, V4, "use-poll");
    epoll_leaves_tcp [ibverbs_full_run, rxe_full_run] |provider| leaves_tcp(provider, V4, "use-epoll");
    ipv6_leaves_tcp [ibverbs_full_run, rxe_full_run] |provider| leaves_tcp(provider, V6, "use-poll");
    an_eager_connection_leaves_tcp [ibverbs_full_run, rxe_full_run] eager;

    close_after_a_large_write [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] |provider| ends_cleanly(provider, "close exit");
    exit_after_a_large_write [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] |provider| ends_cleanly(provider, "exit");
    exit_at_once_after_a_large_write [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] |provider| ends_cleanly(provider, "_exit");
    a_closed_peers_bytes_can_be_read_later [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] read_later;
    half_close [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] half_closed;

    a_stalled_reader_spills_to_tcp_and_back [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] stalled_reader;
    both_ends_write_much_before_reading [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] write_much_first;
    both_ends_write_often_before_reading [kernel_tcp_full_run, ibverbs_full_run, rxe_full_run] write_often_first;

    descriptor_numbers_are_unchanged [ibverbs_full_run, rxe_full_run] same_descriptors;
}

fn leaves_tcp(provider: Provider, family: Family, waiting: &str) {
    const BYTES: u64 = 8 * MIB;
    let mut pair = Pair::auto(provider, family);
    pair.run(waiting, waiting);
    pair.upgrade(provider);
    let on_tcp = pair.on_tcp_during(|pair| pair.exchange(BYTES));
    println!("{on_tcp} of {} bytes crossed TCP", 2 * BYTES);
    assert!(on_tcp < 2 * BYTES / 20, "5% or more crossed TCP");
    pair.close();
}

/// These few round trips would not make the connection busy.
fn eager(provider: Provider) {
    let mut settings = provider.auto(V4);
    settings.push("RSOCKET_UPGRADE=eager".into());
    let mut pair = Pair::start(&settings, &settings).connect(V4);
    let left_tcp = (0..10).any(|_| {
        std::thread::sleep(std::time::Duration::from_secs(1));
        // After a second of silence the first of them is a keep-alive, whatever the lane.
        pair.on_tcp_during(|pair| _ = pair.run("ping 4 1", "pong 4 1")) == 0
    });
    assert!(left_tcp, "the bytes still cross TCP");
    pair.close();
}

fn ends_cleanly(provider: Provider, ending: &str) {
    let mut pair = Pair::upgraded(provider);
    pair.client
        .begin(&format!("piece 131072 send {} {ending}", 4 * MIB));
    pair.server
        .run(&format!("receive {} eof eof close", 4 * MIB));
    pair.client.program.succeeds();
}

fn read_later(provider: Provider) {
    let mut pair = Pair::upgraded(provider);
    pair.server.run("send 30000 close");
    pair.server.exit();
    // Long enough for an idle end to probe its peer, and to find it gone.
    std::thread::sleep(std::time::Duration::from_secs(8));
    pair.client.run("receive 30000 eof close");
}

fn half_closed(provider: Provider) {
    let mut pair = Pair::upgraded(provider);
    pair.run(
        &format!("send {MIB} shutdown"),
        &format!("receive {MIB} eof"),
    );
    pair.client.assert_fails("send 1", "EPIPE");
    let bytes = 3 * MIB;
    pair.run(
        &format!("receive {bytes} eof close"),
        &format!("send {bytes} eof close"),
    );
}

fn stalled_reader(provider: Provider) {
    let mut pair = Pair::upgraded(provider);
    for _ in 0..2 {
        let mut held = 0;
        let spilled = pair.on_tcp_during(|pair| held = pair.client.run("fill")[0]);
        assert!(spilled > 0, "none of {held} unread bytes went to TCP");
        pair.run(&format!("send {MIB}"), &format!("receive {}", held + MIB));
        pair.upgrade(provider);
    }
    pair.close();
}

/// Blocking writes take most of what kernel TCP takes, and then the ends fill what is left.
fn write_much_first(provider: Provider) {
    let held = Pair::upgraded(Provider::KernelTcp).run("fill", "fill");
    let bytes = held[0][0].min(held[1][0]) / 2;
    let mut pair = Pair::upgraded(provider);
    let write = format!("send {bytes} fill");
    let [client, server] = pair.run(&write, &write).map(|filled| bytes + filled[0]);
    println!("kernel TCP held {held:?} bytes, and this held {client} and {server}");
    pair.run(&format!("receive {server}"), &format!("receive {client}"));
    pair.close();
}

/// Far more messages than a receive queue has entries.
fn write_often_first(provider: Provider) {
    let mut pair = Pair::upgraded(provider);
    let (write, read) = ("piece 1 send 10000", "piece 0 receive 10000");
    pair.run(write, write);
    pair.run(read, read);
    pair.close();
}

fn same_descriptors(provider: Provider) {
    let numbers = |provider| Pair::upgraded(provider).run("descriptors", "descriptors");
    assert_eq!(numbers(provider), numbers(Provider::KernelTcp));
}
