//! The engine, on shared memory and on each provider of devices.

mod keys;
mod support;

use std::io::IoSlice;

use keys::*;
use rsocket_core::engine::{Cursor, Stream};
use rsocket_core::protocol::{Dialect, Gather};
use rsocket_providers::ProviderKind;
use support::{connected, eventually, marked, pattern, read, send, shake, stop, until};

/// A count for shared memory, or a smaller one for an emulated device.
fn scaled(kind: ProviderKind, on_shm: usize, on_device: usize) -> usize {
    if kind == ProviderKind::Shm {
        on_shm
    } else {
        on_device
    }
}

fn two_threads_stream_both_ways_and_half_close(kind: ProviderKind) {
    let data = pattern(scaled(kind, 20 << 20, 1 << 20));
    let exchange = |stream: &mut Stream| {
        let (mut rest, mut got, mut turn) = (&data[..], Vec::new(), 0usize);
        until(|| {
            turn += 1;
            let size = turn.wrapping_mul(2_654_435_761) % 50_000 + 1;
            let parts: Vec<_> = rest[..size.min(rest.len())]
                .chunks(size / 40 + 1)
                .map(IoSlice::new)
                .collect();
            rest = &rest[stream.send(&mut Gather::vectored(&parts))..];
            if rest.is_empty() {
                stream.shutdown();
            }
            got.extend(read(stream, size));
            assert_eq!(stream.fault(), None);
            rest.is_empty() && stream.inbound().is_shut() && stream.inbound().unread() == 0
        });
        assert!(got == data);
    };
    let (mut a, mut b) = connected(kind, Dialect::Native);
    std::thread::scope(|scope| {
        scope.spawn(|| exchange(&mut a));
        exchange(&mut b);
    });
}

fn small_rings_and_buffers_grow_in_mid_stream(kind: ProviderKind) {
    let (data, (mut a, mut b)) = (pattern(700_000), marked(kind));
    let (mut rest, mut got) = (Gather::new(&data), Vec::new());
    until(|| {
        a.poll();
        a.send(&mut rest);
        got.extend(read(&mut b, 30_000));
        if got.len() > 50_000 && b.inbound().wants_large_ring() {
            b.grow_ring().unwrap();
        }
        got.len() == data.len()
    });
    assert!(got == data);
    until(|| {
        a.poll();
        a.room() == rsocket_core::protocol::MAX_MESSAGE
    });
}

fn a_reader_that_stops_has_exactly_what_the_sender_was_told(kind: ProviderKind) {
    let data = pattern(400 * 5);
    for round in (0..300).step_by(scaled(kind, 1, 37)) {
        let (mut a, mut b) = marked(kind);
        let sent = std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                let sent = data
                    .chunks(5)
                    .map(|part| send(&mut a, Gather::new(part)))
                    .sum();
                until(|| {
                    a.poll();
                    a.is_over()
                });
                assert!(stop(&mut a));
                sent
            });
            until(|| {
                b.poll();
                b.inbound().unread() >= round
            });
            assert!(stop(&mut b));
            b.disconnect();
            sender.join().unwrap()
        });
        assert_eq!(read(&mut b, 4096), data[..sent]);
        assert_eq!([a.fault(), b.fault()], [None, None]);
    }
}

fn stopping_needs_no_call_by_the_peer_whose_next_send_is_refused(kind: ProviderKind) {
    let (mut a, mut b) = marked(kind);
    assert_eq!(a.send(&mut Gather::new(b"in flight")), 9);
    assert!(stop(&mut b));
    assert_eq!(read(&mut b, 100), b"in flight");
    assert_eq!(a.send(&mut Gather::new(b"late")), 0);
    assert!(a.is_over() && a.inbound().is_ended() && stop(&mut a));
}

fn the_sender_can_see_how_far_the_reader_has_come(kind: ProviderKind) {
    let (mut a, mut b) = marked(kind);
    assert_eq!(a.send(&mut Gather::new(b"0123456789")), 10);
    until(|| read(&mut b, 4) == b"0123");
    let cursor = eventually(|| {
        a.poll();
        a.fetch_peer_cursor()
    });
    assert_eq!(cursor, Cursor { ring: 4, tcp: 0 });
}

fn a_stream_dropped_before_its_greeting_costs_the_peer_nothing(kind: ProviderKind) {
    let (mut a, b) = connected(kind, Dialect::BesideTcp);
    a.send_first_message(false);
    a.offer(0);
    drop(b);
    until(|| {
        a.process_events();
        a.is_over()
    });
    assert!(stop(&mut a));
}

fn both_ends_name_a_difference_in_version(kind: ProviderKind) {
    let outcomes = shake(kind, Dialect::Native, Dialect::BesideTcp);
    let [call, answer] = outcomes.map(|outcome| outcome.err().unwrap().to_string());
    assert!(answer.contains("version 1.0 of the protocol, and we speak 1.2"));
    assert!(call.contains("version 1.2 of the protocol, and we speak 1.0"));
}

/// Its last writes may have gone with it.
fn a_sender_that_vanishes_leaves_a_stream_that_is_not_whole(kind: ProviderKind) {
    let (mut a, mut b) = marked(kind);
    assert_eq!(a.send(&mut Gather::new(b"some")), 4);
    until(|| read(&mut b, 100) == b"some");
    drop(a);
    until(|| {
        b.process_events();
        b.is_over()
    });
    assert!(!stop(&mut b));
}

#[test]
fn the_doorbell_on_shared_memory_tells_of_a_peer_that_has_gone() {
    let (mut a, b) = marked(ProviderKind::Shm);
    assert!(a.drain_doorbell());
    drop(b);
    assert!(!a.drain_doorbell());
    assert_eq!(a.send(&mut Gather::new(b"late")), 0);
    assert_eq!(a.fault(), None);
}

macro_rules! tests {
    ($module:ident: $kind:ident $(#[$note:meta])? [$($more:ident)*]) => {
        mod $module {
            tests!(@each $kind [$(#[$note])?] [
                two_threads_stream_both_ways_and_half_close
                small_rings_and_buffers_grow_in_mid_stream
                a_reader_that_stops_has_exactly_what_the_sender_was_told
                stopping_needs_no_call_by_the_peer_whose_next_send_is_refused
                the_sender_can_see_how_far_the_reader_has_come
                a_stream_dropped_before_its_greeting_costs_the_peer_nothing
                both_ends_name_a_difference_in_version
                ends_with_one_key_get_a_stream
                both_ends_name_a_difference_in_keys
                a_caller_that_replays_a_request_gets_no_stream
                a_listener_that_cannot_sign_gets_no_stream
                $($more)*
            ]);
        }
    };
    (@each $kind:ident $notes:tt [$($name:ident)*]) => {
        $(tests!(@one $kind $notes $name);)*
    };
    (@one $kind:ident [$(#[$note:meta])?] $name:ident) => {
        #[test]
        $(#[$note])?
        fn $name() {
            super::$name(rsocket_providers::ProviderKind::$kind);
        }
    };
}

tests!(shm: Shm []);
tests!(on_device_ibverbs: Ibverbs #[ignore = "needs an RDMA device"]
    [a_sender_that_vanishes_leaves_a_stream_that_is_not_whole]);
tests!(on_device_rxe_full_run: Rxe #[ignore = "needs an RDMA device"]
    [a_sender_that_vanishes_leaves_a_stream_that_is_not_whole]);
