//! Two streams joined on one host, through any provider.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rsocket_cm::{Event, Id};
use rsocket_core::engine::{Error, Handshake, HandshakeProgress, Stream};
use rsocket_core::protocol::{Dialect, Gather, Geometry, Piece};
use rsocket_providers::{ProviderKind, Selection};
use rsocket_verbs::Freeze;

pub type Outcome = Result<Box<Stream>, Error>;
pub type Pair = (Box<Stream>, Box<Stream>);

/// Asks until `attempt` has an answer.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "it never came");
        std::thread::yield_now();
    }
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    eventually(|| condition().then_some(()));
}

fn advance(step: Result<HandshakeProgress, Error>) -> Result<HandshakeProgress, Error> {
    match step? {
        HandshakeProgress::Waiting(handshake) => handshake.advance(),
        done => Ok(done),
    }
}

pub fn listening(kind: ProviderKind) -> Id {
    let host: IpAddr = match kind {
        ProviderKind::Shm => [127, 0, 0, 1].into(),
        _ => std::env::var("TEST_ADDRESS")
            .expect("TEST_ADDRESS")
            .parse()
            .unwrap(),
    };
    let mut listener = Id::with_providers(Selection::named([kind]));
    listener.bind(SocketAddr::new(host, 0)).unwrap();
    listener.listen(1).unwrap();
    listener
}

/// Takes the handshakes to their ends, side by side.
pub fn finish<const N: usize>(handshakes: [Result<Box<Handshake>, Error>; N]) -> [Outcome; N] {
    let mut steps =
        Vec::from(handshakes.map(|handshake| handshake.map(HandshakeProgress::Waiting)));
    until(|| {
        steps = steps.drain(..).map(advance).collect();
        !steps
            .iter()
            .any(|step| matches!(step, Ok(HandshakeProgress::Waiting(_))))
    });
    [(); N].map(|()| match steps.remove(0)? {
        HandshakeProgress::Done(stream) => Ok(stream),
        HandshakeProgress::Waiting(_) => unreachable!("all have finished"),
    })
}

/// Advances a call until the listener has its request.
pub fn hear(calling: Box<Handshake>, listener: &mut Id) -> (Box<Handshake>, Id, Vec<u8>) {
    let mut calling = Some(calling);
    eventually(|| {
        let Ok(HandshakeProgress::Waiting(handshake)) = calling.take()?.advance() else {
            panic!("the call ended before it was answered");
        };
        let Some(Event::ConnectRequest {
            id, private_data, ..
        }) = listener.next_event()
        else {
            calling = Some(handshake);
            return None;
        };
        Some((handshake, *id, private_data))
    })
}

pub fn shake(kind: ProviderKind, calling: Dialect, answering: Dialect) -> [Outcome; 2] {
    let geometry = |dialect| match dialect {
        Dialect::Native => Geometry::NATIVE,
        Dialect::BesideTcp => Geometry::DEFAULT,
    };
    let (mut listener, id) = (
        listening(kind),
        Id::with_providers(Selection::named([kind])),
    );
    let to = listener.local_address().unwrap().into();
    let call = Handshake::connect(id, to, calling, geometry(calling)).unwrap();
    let (call, id, greeting) = hear(call, &mut listener);
    finish([
        Ok(call),
        Handshake::accept(id, &greeting, answering, geometry(answering)),
    ])
}

pub fn connected(kind: ProviderKind, dialect: Dialect) -> Pair {
    shake(kind, dialect, dialect).map(Result::unwrap).into()
}

/// `a` may send to `b` on the ring.
pub fn marked(kind: ProviderKind) -> Pair {
    start_ring(connected(kind, Dialect::BesideTcp))
}

pub fn start_ring((mut a, mut b): Pair) -> Pair {
    a.send_first_message(false);
    b.send_first_message(false);
    b.offer(0);
    until(|| {
        a.poll();
        a.room() > 0
    });
    a.mark(0);
    (a, b)
}

/// Waits for room, and returns zero only once the stream is over.
pub fn send(stream: &mut Stream, mut data: Gather<'_>) -> usize {
    eventually(|| {
        let sent = stream.send(&mut data);
        if sent == 0 {
            stream.poll();
        }
        (sent > 0 || stream.is_over()).then_some(sent)
    })
}

pub fn read(stream: &mut Stream, limit: usize) -> Vec<u8> {
    stream.poll();
    let mut bytes = vec![0; limit];
    let len = stream.peek(0, &mut bytes);
    if len > 0 {
        stream.consume(Piece::Ring(len));
    }
    bytes.truncate(len);
    bytes
}

/// Returns whether the stream was whole.
pub fn stop(stream: &mut Stream) -> bool {
    until(|| stream.stop() == Freeze::Done);
    stream.is_intact()
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}
