//! The engine on the shared-memory provider.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rsocket::engine::{Cursor, Error, Handshake, Step, Stream};
use rsocket::protocol::{Dialect, Gather, Geometry, Piece};
use rsocket_cm::{Event, Id};
use rsocket_verbs::Freeze;

type Started = Result<Box<Handshake>, Error>;

fn start(calling: Dialect, answering: Dialect) -> (Started, Started) {
    let mut listener = Id::new();
    listener
        .bind(SocketAddr::from(([127, 0, 0, 1], 0)))
        .unwrap();
    listener.listen(1).unwrap();
    let to = listener.local_address().unwrap().into();
    let call = Handshake::call(Id::new(), to, &[], calling, Geometry::DEFAULT).unwrap();
    let Step::Waiting(call) = call.advance().unwrap() else {
        panic!("nobody has accepted yet");
    };
    let Some(Event::ConnectRequest { id, private_data }) = listener.next_event() else {
        panic!("no request came");
    };
    (
        Ok(call),
        Handshake::accept(*id, &private_data, answering, Geometry::DEFAULT),
    )
}

fn finish(started: Started) -> Box<Stream> {
    match started.unwrap().advance().unwrap() {
        Step::Done(stream) => stream,
        Step::Waiting(_) => panic!("the peer has already answered"),
    }
}

fn connected(dialect: Dialect) -> (Box<Stream>, Box<Stream>) {
    let (call, answer) = start(dialect, dialect);
    (finish(call), finish(answer))
}

/// `a` may send to `b` on the ring.
fn marked() -> (Box<Stream>, Box<Stream>) {
    let (mut a, mut b) = connected(Dialect::BesideTcp);
    b.offer(0);
    a.poll();
    a.mark(0);
    (a, b)
}

fn read(stream: &mut Stream, limit: usize) -> Vec<u8> {
    stream.poll();
    let mut bytes = vec![0; limit];
    let len = stream.peek(0, &mut bytes);
    if len > 0 {
        stream.consume(Piece::Ring(len));
    }
    bytes.truncate(len);
    bytes
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn two_threads_stream_both_ways_and_half_close() {
    let data = pattern(20 << 20);
    let exchange = |mut stream: Box<Stream>| {
        let (mut rest, mut got, start) = (&data[..], Vec::new(), Instant::now());
        for turn in 1usize.. {
            let size = turn.wrapping_mul(2_654_435_761) % 50_000 + 1;
            let sent = stream.send(&mut Gather::new(&rest[..size.min(rest.len())]));
            rest = &rest[sent..];
            if rest.is_empty() {
                stream.shutdown();
            }
            got.extend(read(&mut stream, size));
            let inbound = stream.inbound();
            if rest.is_empty() && inbound.is_shut() && inbound.unread() == 0 {
                break;
            }
            if inbound.wants_bulk() {
                stream.go_bulk().unwrap();
            }
            assert_eq!(stream.fault(), None);
            assert!(
                start.elapsed() < Duration::from_secs(120),
                "the stream has jammed"
            );
            std::thread::yield_now();
        }
        assert!(got == data);
    };
    let (a, b) = connected(Dialect::Native);
    std::thread::scope(|scope| {
        scope.spawn(|| exchange(a));
        exchange(b);
    });
}

#[test]
fn a_reader_that_stops_has_exactly_what_the_sender_was_told() {
    let data = pattern(400 * 5);
    for round in 0..300 {
        let (mut a, mut b) = marked();
        let sent = std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                data.chunks(5)
                    .map(|part| a.send(&mut Gather::new(part)))
                    .sum()
            });
            while b.inbound().unread() < round {
                b.poll();
                std::thread::yield_now();
            }
            assert_eq!(b.stop(), Freeze::Done);
            sender.join().unwrap()
        });
        assert_eq!(read(&mut b, 4096), data[..sent]);
        assert_eq!(a.send(&mut Gather::new(b"late")), 0);
        assert!(a.is_over() && a.inbound().is_ended());
        assert_eq!([a.fault(), b.fault()], [None, None]);
    }
}

#[test]
fn the_sender_can_see_how_far_the_reader_has_come() {
    let (mut a, mut b) = marked();
    assert_eq!(a.send(&mut Gather::new(b"0123456789")), 10);
    assert_eq!(read(&mut b, 4), b"0123");
    assert_eq!(a.peer_cursor(), Some(Cursor { ring: 4, tcp: 0 }));
}

#[test]
fn the_doorbell_tells_of_a_peer_that_has_gone() {
    let (mut a, b) = marked();
    assert!(a.answer_doorbell());
    drop(b);
    assert!(!a.answer_doorbell());
    assert_eq!(a.send(&mut Gather::new(b"late")), 0);
    assert_eq!(a.fault(), None);
}

#[test]
fn both_ends_name_a_difference_in_version() {
    let (call, answer) = start(Dialect::Native, Dialect::BesideTcp);
    assert!(
        answer
            .err()
            .unwrap()
            .to_string()
            .contains("version 1.0 of the protocol, and we speak 1.1")
    );
    let error = call.unwrap().advance().err().unwrap();
    assert!(
        error
            .to_string()
            .contains("version 1.1 of the protocol, and we speak 1.0")
    );
}
