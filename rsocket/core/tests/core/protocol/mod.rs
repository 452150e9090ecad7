//! The protocol core, as a pair of endpoints.

mod auth;
mod mappings;
mod pair;
mod wire;

use pair::Pair;
use proptest::prelude::*;
use rsocket_core::protocol::{Dialect, Geometry, Message, Violation};

#[derive(Clone, Copy, Debug)]
enum Action {
    Write { len: usize, split: usize },
    Read(usize),
    Deliver(usize),
    DeliverTcp(usize),
    Poll,
    Offer,
    GoBulk,
    Shutdown,
    End,
}

fn actions() -> impl Strategy<Value = Vec<(usize, Action)>> {
    let size = || prop_oneof![3 => 1..8usize, 2 => 1..100usize, 1 => 1..2000usize];
    let action = prop_oneof![
        400 => (size(), size()).prop_map(|(len, split)| Action::Write { len, split }),
        200 => size().prop_map(Action::Read),
        200 => size().prop_map(Action::Deliver),
        100 => size().prop_map(Action::DeliverTcp),
        100 => Just(Action::Poll),
        30 => Just(Action::Offer),
        5 => Just(Action::GoBulk),
        1 => Just(Action::Shutdown),
        1 => Just(Action::End),
    ];
    prop::collection::vec((0..2usize, action), 0..800)
}

prop_compose! {
    fn geometries()(
        small_block in 1..64usize, small_blocks in 1..6usize,
        large_block in 16..400usize, large_blocks in 1..24usize, credits in 8..40u16,
    ) -> Geometry {
        Geometry { small_block, small_blocks, large_block, large_blocks, credits }
    }
}

fn dialects() -> impl Strategy<Value = Dialect> {
    prop_oneof![1 => Just(Dialect::Native), 3 => Just(Dialect::BesideTcp)]
}

fn apply(pair: &mut Pair, index: usize, action: Action) {
    let side = &mut pair.sides[index];
    match action {
        Action::Write { len, split } => pair.write(index, len, split),
        Action::Read(limit) => side.read(limit),
        Action::Deliver(count) => pair.deliver(index, count),
        Action::DeliverTcp(count) => pair.deliver_tcp(index, count),
        Action::Poll => side.poll(),
        Action::Offer => side.offer(),
        Action::GoBulk => side.grow_ring(),
        Action::Shutdown => {
            side.endpoint.outbound.shutdown(&mut side.wire).unwrap();
            side.shut = true;
        }
        Action::End => side.endpoint.outbound.end(&mut side.wire).unwrap(),
    }
}

fn offered(geometry: Geometry) -> Pair {
    let mut pair = Pair::new(Dialect::BesideTcp, geometry, 0);
    pair.sides.iter_mut().for_each(|side| side.offer());
    pair.settle();
    pair
}

proptest! {
    #[test]
    fn every_byte_arrives_in_order_and_the_ring_never_jams(
        dialect in dialects(), geometry in geometries(), actions in actions(),
        tcp_start in prop_oneof![Just(0), Just((1 << 29) - 50), 0..1u64 << 57],
    ) {
        let mut pair = Pair::new(dialect, geometry, tcp_start);
        for (index, action) in actions {
            apply(&mut pair, index, action);
        }
        pair.sides.iter_mut().for_each(|side| side.offer());
        pair.settle();
        for from in 0..2 {
            let (writer, reader) = (&pair.sides[from], &pair.sides[1 - from]);
            prop_assert_eq!(&reader.read, &writer.written);
            prop_assert_eq!(reader.endpoint.inbound.received(), writer.endpoint.outbound.sent());
            prop_assert_eq!(writer.endpoint.outbound.room() > 0, writer.endpoint.outbound.is_open());
            prop_assert!(!writer.shut || reader.endpoint.inbound.is_shut() || reader.endpoint.inbound.is_ended());
        }
    }

    #[test]
    fn no_message_makes_a_reader_leave_its_ring(
        geometry in geometries(),
        messages in prop::collection::vec((0..8u32, prop_oneof![0..20u32, 0..1u32 << 29], 0..2u32), 0..200),
    ) {
        let mut pair = offered(geometry);
        let side = &mut pair.sides[0];
        for (operation, value, bytes) in messages {
            let _ = side.handle(operation << 29 | value, bytes);
            let inbound = &side.endpoint.inbound;
            let mut skip = 0;
            while skip < inbound.unread() {
                let range = inbound.readable(skip);
                prop_assert!(!range.is_empty() && range.end <= geometry.bytes());
                skip += range.len();
            }
            prop_assert!(skip == inbound.unread() && skip <= geometry.small_bytes());
        }
    }
}

#[test]
fn a_reader_that_keeps_up_keeps_the_sender_off_tcp_while_the_counters_wrap() {
    let mut pair = offered(Geometry::DEFAULT);
    for _ in 0..70_000 {
        pair.write(0, 3, 1);
        pair.deliver(0, usize::MAX);
        pair.sides[1].read(usize::MAX);
        pair.deliver(1, usize::MAX);
        pair.sides[0].poll();
    }
    assert_eq!(pair.sides[0].endpoint.outbound.sent(), 210_000);
    assert_eq!(pair.sides[1].read, pair.sides[0].written);
    assert!(!pair.sides[1].endpoint.inbound.lanes().expects_tcp());
    assert!(!pair.sides[1].endpoint.inbound.wants_large_ring());
}

const SMALL_RING: usize = Geometry::DEFAULT.small_bytes();

#[test]
fn messages_of_a_page_stay_on_the_small_ring_while_each_is_answered() {
    let mut pair = offered(Geometry::DEFAULT);
    for _ in 0..50 {
        pair.write(0, 4096, 0);
        pair.settle();
        pair.write(1, 10, 0);
        pair.settle();
    }
    assert_eq!(pair.sides[0].endpoint.outbound.sent(), 50 * 4096);
    assert!(!pair.sides[1].endpoint.inbound.wants_large_ring());

    for _ in 0..2 {
        pair.write(0, 4096, 0);
        pair.settle();
    }
    assert_eq!(pair.sides[0].endpoint.outbound.sent(), 52 * 4096);
    assert!(pair.sides[1].endpoint.inbound.wants_large_ring());
}

#[test]
fn a_spill_asks_for_large_windows_and_they_take_the_next_burst() {
    let mut pair = offered(Geometry::DEFAULT);
    pair.write(0, 100_000, 0);
    pair.settle();
    assert_eq!(pair.sides[0].endpoint.outbound.sent(), SMALL_RING as u64);
    assert!(pair.sides[1].endpoint.inbound.wants_large_ring());
    pair.sides[1].grow_ring();
    pair.settle();
    pair.write(0, 100_000, 0);
    assert_eq!(
        pair.sides[0].endpoint.outbound.sent(),
        SMALL_RING as u64 + 100_000
    );
}

#[test]
fn each_lie_is_named() {
    let mark = |at| [Message::MarkHigh(0), Message::MarkLow(at)];
    let data = |bytes| Message::Data { bytes };
    let cases = [
        (vec![data(1)], Violation::OutOfTurn(data(1))),
        (vec![Message::Spill], Violation::OutOfTurn(Message::Spill)),
        (
            vec![Message::AllReceived],
            Violation::OutOfTurn(Message::AllReceived),
        ),
        (
            [&mark(0)[..], &[data(8193)]].concat(),
            Violation::Overflow {
                bytes: 8193,
                window: SMALL_RING,
            },
        ),
        (
            [&mark(0)[..], &[data(1); 479]].concat(),
            Violation::NoCredit,
        ),
        (
            [&mark(0)[..], &[Message::Shutdown, data(1)]].concat(),
            Violation::OutOfTurn(data(1)),
        ),
        (
            [&mark(9)[..], &[Message::Spill], &mark(8)].concat(),
            Violation::MarkWentBack {
                previous: 9,
                mark: 8,
            },
        ),
        (
            vec![Message::Credits { limit: 481 }],
            Violation::TooManyCredits {
                credits: 481,
                limit: 480,
            },
        ),
    ];
    for (messages, violation) in cases {
        let side = &mut offered(Geometry::DEFAULT).sides[0];
        let (last, honest) = messages.split_last().unwrap();
        honest
            .iter()
            .for_each(|message| side.handle(message.encode(), 0).unwrap());
        assert_eq!(side.handle(last.encode(), 0), Err(violation));
    }
    let empty_window =
        offered(Geometry::DEFAULT).sides[0].handle(Message::Credits { limit: 0 }.encode(), 16);
    assert_eq!(
        empty_window,
        Err(Violation::BadWindow { bytes: 0, held: 4 })
    );
}
