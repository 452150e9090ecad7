//! Handshakes with a key, against ends that replay what they have heard.

use std::net::SocketAddr;
use std::sync::LazyLock;

use rsocket_cm::Id;
use rsocket_core::config::key_file;
use rsocket_core::engine::{Error, Handshake};
use rsocket_core::protocol::auth::{AuthContext, AuthError};
use rsocket_core::protocol::key::Key;
use rsocket_core::protocol::{Dialect, Gather, Geometry};
use rsocket_providers::{ProviderKind, Selection};

use super::support::{Outcome, finish, hear, listening, read, start_ring, until};

static KEY: LazyLock<Key> = LazyLock::new(|| key_file::parse(&[b'k'; 32]).unwrap());
static OTHER: LazyLock<Key> = LazyLock::new(|| key_file::parse(&[b'o'; 32]).unwrap());

fn connection(listener: &Id, key: Option<&'static Key>) -> AuthContext<'static> {
    let listener = listener.local_address().unwrap();
    AuthContext {
        caller: SocketAddr::new(listener.ip(), 6379),
        listener,
        key,
    }
}

/// Starts a call, and gives it with the request that the listener gets.
fn call(
    kind: ProviderKind,
    listener: &mut Id,
    key: Option<&'static Key>,
) -> (Box<Handshake>, Id, Vec<u8>) {
    let id = Id::with_providers(Selection::named([kind]));
    let calling = Handshake::connect_with_auth(id, connection(listener, key), Geometry::DEFAULT);
    hear(calling.unwrap(), listener)
}

fn welcome(
    listener: &Id,
    id: Id,
    request: &[u8],
    key: Option<&'static Key>,
) -> Result<Box<Handshake>, Error> {
    Handshake::accept_with_auth(id, request, connection(listener, key), Geometry::DEFAULT)
}

fn distrust(outcome: Outcome) -> AuthError {
    match outcome {
        Err(Error::Auth(distrust)) => distrust,
        Err(other) => panic!("{other}"),
        Ok(_) => panic!("the peer was trusted"),
    }
}

pub fn ends_with_one_key_get_a_stream(kind: ProviderKind) {
    let mut listener = listening(kind);
    let (calling, id, request) = call(kind, &mut listener, Some(&KEY));
    let answering = welcome(&listener, id, &request, Some(&KEY));
    let [caller, answerer] = finish([Ok(calling), answering]).map(Result::unwrap);
    let (mut a, mut b) = start_ring((answerer, caller));
    assert_eq!(a.send(&mut Gather::new(b"trusted")), 7);
    until(|| read(&mut b, 100) == b"trusted");
}

pub fn both_ends_name_a_difference_in_keys(kind: ProviderKind) {
    use AuthError::{PeerLacksKey, WeLackKey, WrongKey};
    for (callers, listeners, expected) in [
        (Some(&*OTHER), Some(&*KEY), [WrongKey, WrongKey]),
        (None, Some(&*KEY), [WeLackKey, PeerLacksKey]),
        (Some(&*KEY), None, [PeerLacksKey, WeLackKey]),
    ] {
        let mut listener = listening(kind);
        let (calling, id, request) = call(kind, &mut listener, callers);
        let answering = welcome(&listener, id, &request, listeners);
        assert_eq!(finish([Ok(calling), answering]).map(distrust), expected);
    }
}

/// The impostor has no key. It goes through the rest of the handshake, and sends a first message.
pub fn a_caller_that_replays_a_request_gets_no_stream(kind: ProviderKind) {
    let mut listener = listening(kind);
    let (_, _, recorded) = call(kind, &mut listener, Some(&KEY));
    let (impostor, id, _) = call(kind, &mut listener, None);
    let answering = welcome(&listener, id, &recorded, Some(&KEY)).unwrap();
    std::thread::scope(|scope| {
        let answered = scope.spawn(|| finish([Ok(answering)]));
        let [Ok(mut impostor)] = finish([Ok(impostor)]) else {
            panic!("a reply starts with a greeting");
        };
        impostor.send_first_message(true);
        let [answered] = answered.join().unwrap();
        assert_eq!(distrust(answered), AuthError::BadProof);
        impostor.poll();
        assert!(!impostor.outbound().is_granted());
    });
}

pub fn a_listener_that_cannot_sign_gets_no_stream(kind: ProviderKind) {
    let mut listener = listening(kind);
    let (calling, id, request) = call(kind, &mut listener, Some(&KEY));
    let greeting = [&request[8..32], &[0; 16]].concat();
    let impostor = Handshake::accept(id, &greeting, Dialect::BesideTcp, Geometry::DEFAULT);
    let outcomes = finish([Ok(calling), impostor]).map(distrust);
    assert_eq!(outcomes, [AuthError::BadProof, AuthError::ProofRejected]);
}
