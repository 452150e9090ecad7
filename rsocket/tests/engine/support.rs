//! Two streams joined on one host, through any provider.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rsocket::engine::{Error, Handshake, Step, Stream};
use rsocket::protocol::{Dialect, Gather, Geometry, Piece};
use rsocket_cm::{Event, Id};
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

fn advance(step: Result<Step, Error>) -> Result<Step, Error> {
    match step? {
        Step::Waiting(handshake) => handshake.advance(),
        done => Ok(done),
    }
}

pub fn shake(kind: ProviderKind, calling: Dialect, answering: Dialect) -> [Outcome; 2] {
    let host: IpAddr = match kind {
        ProviderKind::Shm => [127, 0, 0, 1].into(),
        _ => std::env::var("TEST_ADDRESS")
            .expect("TEST_ADDRESS")
            .parse()
            .unwrap(),
    };
    let id = || Id::with_providers(Selection::named([kind]));
    let geometry = |dialect| match dialect {
        Dialect::Native => Geometry::NATIVE,
        Dialect::BesideTcp => Geometry::DEFAULT,
    };
    let mut listener = id();
    listener.bind(SocketAddr::new(host, 0)).unwrap();
    listener.listen(1).unwrap();
    let to = listener.local_address().unwrap().into();
    let mut steps = vec![Handshake::call(id(), to, calling, geometry(calling)).map(Step::Waiting)];
    until(|| {
        steps = steps.drain(..).map(advance).collect();
        if let Some(Event::ConnectRequest { id, private_data }) = listener.next_event() {
            let answer = Handshake::accept(*id, &private_data, answering, geometry(answering));
            steps.push(answer.map(Step::Waiting));
        }
        !steps
            .iter()
            .any(|step| matches!(step, Ok(Step::Waiting(_))))
    });
    [(); 2].map(|()| match steps.remove(0)? {
        Step::Done(stream) => Ok(stream),
        Step::Waiting(_) => unreachable!("both have finished"),
    })
}

pub fn connected(kind: ProviderKind, dialect: Dialect) -> Pair {
    shake(kind, dialect, dialect).map(Result::unwrap).into()
}

/// `a` may send to `b` on the ring.
pub fn marked(kind: ProviderKind) -> Pair {
    let (mut a, mut b) = connected(kind, Dialect::BesideTcp);
    a.greet(false);
    b.greet(false);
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
    stream.is_whole()
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}
