//! Connecting, rejecting and disconnecting.

mod support;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use rsocket_cm::{Address, Error, Event, EventChannel, Id, Rejection, Setting};
use rsocket_providers::Any;
use rsocket_verbs::conformance::Side;
use rsocket_verbs::{CompletionKind, Failure, Operation, State};
use support::{PATIENCE, call, event, listener, prepared, request, with};

const SEND: Operation = Operation::Send { immediate: None };

fn finish_call(id: &mut Id, side: &mut Side<Any>) -> Vec<u8> {
    let Event::ConnectResponse { private_data } = event(id) else {
        panic!("the call was not accepted");
    };
    id.establish(&mut side.pair).unwrap();
    private_data
}

fn accept(id: &mut Id, private_data: &[u8]) -> Side<Any> {
    let mut side = prepared(id);
    side.receive(1, 0, 64);
    side.receive(2, 64, 64);
    id.accept(&mut side.pair, private_data).unwrap();
    side
}

fn rejection(id: &mut Id) -> (Rejection, Vec<u8>) {
    match event(id) {
        Event::Rejected {
            reason,
            private_data,
        } => (reason, private_data),
        other => panic!("expected a rejection, got {other:?}"),
    }
}

fn listener_name(address: SocketAddr) -> net::SocketAddr {
    net::SocketAddr::from_abstract_name(format!("rsocket/listen/{address}")).unwrap()
}

/// An address that is ours for as long as the id lives, and that nobody listens on.
fn reserved() -> (Id, SocketAddr) {
    let mut id = Id::new();
    id.bind(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = id.local_address().unwrap();
    (id, address)
}

#[test]
fn a_connection_carries_private_data_then_messages_then_ends() {
    for wildcard in ["127.0.0.1:0", "[::1]:0"] {
        let (mut listener, address) = listener(wildcard, &[Setting::TypeOfService(32)]);
        let (mut client, mut near) = call(Id::new(), address, &[7; 56]);
        let (mut server, private_data) = request(&mut listener);
        assert_eq!(private_data, [7; 56]);
        assert_eq!(server.peer_address(), client.local_address());
        assert_eq!(
            [server.local_address(), client.peer_address()],
            [Some(address); 2]
        );
        let mut far = accept(&mut server, &[9; 196]);
        assert_eq!(finish_call(&mut client, &mut near), [9; 196]);
        assert!(matches!(event(&mut server), Event::Established));

        far.queue.arm().unwrap();
        near.fill(0, b"hello");
        near.post(5, SEND, 0, 5);
        assert_eq!(
            (far.completion().id, far.bytes(0, 5)),
            (1, b"hello".to_vec())
        );
        assert!(
            server
                .wait(Some(Duration::from_millis(20)))
                .unwrap()
                .is_none(),
            "a doorbell is no event"
        );

        client.disconnect(&mut near.pair).unwrap();
        assert_eq!(near.pair.state(), State::Error);
        assert!(matches!(event(&mut client), Event::Disconnected));
        assert!(matches!(event(&mut server), Event::Disconnected));
        server.disconnect(&mut far.pair).unwrap();
        assert_eq!(far.completion().outcome, Err(Failure::Flushed));
        assert!(server.next_event().is_none());
    }
}

#[test]
fn a_rejection_says_why() {
    let (mut listener, address) = listener("127.0.0.1:0", &[]);
    let (mut client, _side) = call(Id::new(), address, &[]);
    request(&mut listener).0.reject(b"full").unwrap();
    assert_eq!(
        rejection(&mut client),
        (Rejection::ByPeer, b"full".to_vec())
    );

    let (mut client, _side) = call(Id::new(), address, &[]);
    drop(request(&mut listener));
    assert_eq!(rejection(&mut client).0, Rejection::ByPeer);

    let mut callers: Vec<_> = (0..12).map(|_| call(Id::new(), address, &[])).collect();
    assert_eq!(rejection(&mut callers[11].0).0, Rejection::Overloaded);

    let (_holder, silent) = reserved();
    assert_eq!(
        rejection(&mut call(Id::new(), silent, &[]).0).0,
        Rejection::NobodyListens
    );
}

#[test]
fn a_wrong_call_names_its_cause_and_spoils_nothing() {
    let (mut listener, address) = listener("127.0.0.1:0", &[]);
    let error = Id::new().listen(1).unwrap_err();
    assert_eq!(error.to_string(), "cannot listen on an id that is new");
    assert!(listener.resolve_route().is_err() && listener.reject(&[]).is_err());
    assert!(listener.set(Setting::ReuseAddress(true)).is_err());

    let (mut client, mut near) = call(Id::new(), address, &[]);
    let (mut server, _) = request(&mut listener);
    let error = server.reject(&[0; 149]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the private data has 149 bytes, and the limit is 148"
    );
    let _far = accept(&mut server, b"ok");
    assert_eq!(finish_call(&mut client, &mut near), b"ok");
}

#[test]
fn the_two_ends_of_a_tcp_connection_meet() {
    let ((_a, one), (_b, other)) = (reserved(), reserved());
    let mut first = Id::new();
    first
        .bind(Address::Connection {
            local: one,
            peer: other,
        })
        .unwrap();
    first.listen(1).unwrap();
    let mirrored = Address::Connection {
        local: other,
        peer: one,
    };
    let mut rival = Id::new();
    rival.bind(mirrored).unwrap();
    assert!(matches!(rival.listen(1), Err(Error::AddressInUse(_))));
    let _second = call(Id::new(), mirrored, b"here");
    assert_eq!(request(&mut first).1, b"here");
}

#[test]
fn another_user_is_sent_nothing() {
    let us = rustix::process::geteuid().as_raw();
    let (_holder, address) = reserved();
    let squatter = UnixListener::bind_addr(&listener_name(address)).unwrap();
    let (mut client, _side) = call(with(&[Setting::PeerUser(us + 1)]), address, b"secret");
    assert!(
        matches!(event(&mut client), Event::Failed(Error::Stranger { found, .. }) if found == us)
    );
    assert_eq!(squatter.accept().unwrap().0.read(&mut [0; 1]).unwrap(), 0);

    let (mut listener, address) = listener("127.0.0.1:0", &[Setting::PeerUser(us + 1)]);
    let _stranger = call(Id::new(), address, &[]);
    assert!(matches!(
        event(&mut listener),
        Event::TurnedAway(Error::Stranger { .. })
    ));
    listener.set(Setting::PeerUser(us)).unwrap();
    let _friend = call(with(&[Setting::PeerUser(us)]), address, b"friend");
    assert_eq!(request(&mut listener).1, b"friend");
}

#[test]
fn a_listener_outlasts_callers_that_break_the_handshake() {
    let (mut listener, address) = listener("127.0.0.1:0", &[]);
    let dial = || UnixStream::connect_addr(&listener_name(address)).unwrap();
    for (bytes, cause, answer) in [
        (&b"GET / HTTP/1.0\r\n"[..], "not an rsocket peer", &b""[..]),
        (b"rscm\x01\x00\x01", "short message", b""),
        (
            b"rscm\x09\x00 of a later release",
            "version 9, and ours has 1",
            b"rscm\x01\x00",
        ),
    ] {
        let mut caller = dial();
        caller.write_all(bytes).unwrap();
        let Event::TurnedAway(error) = event(&mut listener) else {
            panic!("{cause}: the caller was let in");
        };
        assert!(error.to_string().contains(cause), "{error}");
        let mut heard = Vec::new();
        caller.take(6).read_to_end(&mut heard).unwrap();
        assert_eq!(heard, answer);
    }
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(dial());
        assert!(listener.next_event().is_none());
    }
    assert_eq!(
        silent[0].read(&mut [0]).unwrap(),
        0,
        "the oldest was pushed out"
    );
    let _caller = call(Id::new(), address, b"real");
    assert_eq!(request(&mut listener).1, b"real");
}

#[test]
fn a_channel_merges_the_events_of_its_ids() {
    let mut channel = EventChannel::new().unwrap();
    let (listener, address) = listener("127.0.0.1:0", &[]);
    let listener = channel.insert(listener);
    assert!(
        channel
            .wait(Some(Duration::from_millis(10)))
            .unwrap()
            .is_none()
    );
    let clients = std::thread::spawn(move || {
        let mut calls: Vec<_> = (0..3).map(|_| call(Id::new(), address, &[])).collect();
        calls
            .iter_mut()
            .for_each(|(id, side)| drop(finish_call(id, side)));
    });

    let (mut sides, mut established, mut gone) = (Vec::new(), Vec::new(), Vec::new());
    while gone.len() < 3 {
        match channel.wait(PATIENCE).unwrap().expect("no event came") {
            (key, Event::ConnectRequest { id, .. }) if key == listener => {
                let key = channel.insert(*id);
                sides.push(accept(channel.get_mut(key).unwrap(), &[]));
            }
            (key, Event::Established) => established.push(key),
            (key, Event::Disconnected) if established.contains(&key) => gone.push(key),
            other => panic!("unexpected {other:?}"),
        }
    }
    clients.join().unwrap();
    assert!(
        channel
            .wait(Some(Duration::from_millis(10)))
            .unwrap()
            .is_none()
    );
    assert!(channel.remove(gone[0]).is_some());
    channel.insert(Id::new());
    assert!(channel.get_mut(gone[0]).is_none(), "a key is not reused");
}

#[test]
fn a_message_from_another_process_arrives_and_its_death_disconnects() {
    const CALL: &str = "CM_TEST_CALL";
    if let Ok(address) = std::env::var(CALL) {
        let (mut id, mut side) = call(Id::new(), address.parse::<SocketAddr>().unwrap(), &[]);
        finish_call(&mut id, &mut side);
        side.fill(0, &std::process::id().to_le_bytes());
        side.post(1, SEND, 0, 4);
        return drop(id.wait(PATIENCE));
    }
    let (mut listener, address) = listener("0.0.0.0:0", &[]);
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(CALL, address.to_string())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let (mut server, _) = request(&mut listener);
    let mut side = accept(&mut server, &[]);
    assert!(matches!(event(&mut server), Event::Established));
    assert!(matches!(
        side.completion().outcome,
        Ok(CompletionKind::Received { bytes: 4, .. })
    ));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(matches!(event(&mut server), Event::Disconnected));
    assert_eq!(side.bytes(0, 4), child.id().to_le_bytes());
}
