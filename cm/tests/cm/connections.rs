//! Connecting, rejecting, disconnecting and timing out, on every back end.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rsocket_cm::{Error, Event, EventChannel, Id, PathRecord, Rejection, Setting};
use rsocket_verbs::{CompletionKind, Failure, Gid, Operation, Sharing, State};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::support::{
    End, Fixture, QUIET, Side, TIMEOUT, call, connect, expect_nothing, failure, join, listen,
    rejection, request, resolve, route,
};

const BRIEF: Duration = Duration::from_millis(200);

on_every_provider!(
    a_connection_carries_private_data_then_messages_then_ends,
    either_end_can_read_the_other,
    a_rejection_says_why,
    a_reply_can_be_rejected,
    a_request_outlives_its_listener,
    dropping_an_id_disconnects,
    disconnecting_before_the_handshake_ends_tells_the_peer,
    a_wrong_call_names_its_cause_and_spoils_nothing,
    an_unanswered_request_times_out,
    an_unanswered_reply_times_out,
    a_channel_merges_the_events_of_its_ids,
    a_channel_wakes_for_each_time_out,
);

fn a_connection_carries_private_data_then_messages_then_ends(fixture: Fixture) {
    for ip in [fixture.ipv4(), fixture.ipv6()] {
        let (mut listener, address) = listen(fixture.id(&[Setting::TypeOfService(32)]), ip);
        let mut client = fixture.call(address, &[7; 56]);
        let (server, private_data) = request(&mut listener);
        assert_eq!(private_data, [7; 56]);
        assert_eq!(server.peer_address(), client.id.local_address());
        assert_eq!(
            [server.local_address(), client.id.peer_address()],
            [Some(address); 2]
        );
        let mut server = End::accept(server, &[9; 196]);
        assert_eq!(client.establish(), [9; 196]);
        expect!(server.id, Event::Established);
        assert_eq!(
            [client.provider(), server.provider()],
            [fixture.0.name(); 2]
        );

        server.side.queue.arm().unwrap();
        client.reaches(&mut server);
        server.reaches(&mut client);
        // A doorbell is no event.
        expect_nothing(&mut server.id);

        client.disconnect();
        assert_eq!(client.side.pair.state(), State::Error);
        expect!(client.id, Event::Disconnected);
        expect!(server.id, Event::Disconnected);
        if !fixture.is_local() {
            assert_eq!(server.side.pair.state(), State::ReadyToSend);
        }
        server.disconnect();
        assert_eq!(server.side.completion().outcome, Err(Failure::Flushed));
        client.disconnect();
        expect_nothing(&mut server.id);
        expect_nothing(&mut client.id);
    }
}

fn either_end_can_read_the_other(fixture: Fixture) {
    let read = |reader: &mut Side<_>, owner: &Side<_>, bytes: &[u8; 4]| {
        owner.fill(9000, bytes);
        let from = owner.region.remote_address().offset(9000);
        reader.post(3, Operation::Read { from }, 9100, 4);
        assert_eq!(reader.completion().outcome, Ok(CompletionKind::Read));
        assert_eq!(reader.bytes(9100, 4), bytes);
    };
    let (mut client, mut server) = fixture.connected();
    read(&mut client.side, &server.side, b"ping");
    read(&mut server.side, &client.side, b"pong");
}

fn a_rejection_says_why(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    for data in [&b"full"[..], &[5; 148]] {
        let mut client = fixture.call(address, &[]);
        request(&mut listener).0.reject(data).unwrap();
        let expected = (Rejection::ByPeer, fixture.padded(data, 148));
        assert_eq!(rejection(&mut client.id), expected);
        assert!(client.id.interests().is_empty());
    }

    let mut client = fixture.call(address, &[]);
    drop(request(&mut listener));
    assert_eq!(rejection(&mut client.id), (Rejection::ByPeer, Vec::new()));

    let (_holder, silent) = fixture.reserved();
    let expected = (Rejection::NobodyListens, Vec::new());
    assert_eq!(rejection(&mut fixture.call(silent, &[]).id), expected);
}

fn a_reply_can_be_rejected(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let mut client = fixture.call(address, &[]);
    let mut server = End::accept(request(&mut listener).0, &[]);
    expect!(client.id, Event::ConnectResponse { .. });
    client.id.reject(b"no").unwrap();
    let expected = (Rejection::ByPeer, fixture.padded(b"no", 148));
    assert_eq!(rejection(&mut server.id), expected);
}

fn a_request_outlives_its_listener(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let mut client = fixture.call(address, b"hello");
    let (server, private_data) = request(&mut listener);
    assert_eq!(private_data, fixture.padded(b"hello", 56));
    drop(listener);
    let mut server = End::accept(server, &[]);
    client.establish();
    expect!(server.id, Event::Established);
    client.reaches(&mut server);
}

fn dropping_an_id_disconnects(fixture: Fixture) {
    let (client, mut server) = fixture.connected();
    drop(client.id);
    expect!(server.id, Event::Disconnected);
}

fn disconnecting_before_the_handshake_ends_tells_the_peer(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let mut client = fixture.call(address, &[]);
    let mut server = End::accept(request(&mut listener).0, &[]);
    expect!(client.id, Event::ConnectResponse { .. });
    let start = Instant::now();
    server.disconnect();
    expect!(server.id, Event::Disconnected);
    // Which of the two it is depends on whether the message has come by now.
    match client.id.establish(&mut client.side.pair) {
        Ok(()) => expect!(client.id, Event::Disconnected),
        Err(error) => assert!(matches!(error, Error::Withdrawn), "{error}"),
    }
    drop((client, server));
    assert!(Some(start.elapsed()) < TIMEOUT, "a call has blocked");
}

fn a_wrong_call_names_its_cause_and_spoils_nothing(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let error = fixture.id(&[]).listen(1).unwrap_err();
    assert_eq!(error.to_string(), "cannot listen on an id that is new");
    assert!(listener.resolve_route().is_err() && listener.reject(&[]).is_err());
    assert!(listener.set(Setting::ReuseAddress(true)).is_err());

    let mut id = resolve(fixture.id(&[]), address);
    let mut path = PathRecord::between(Gid::default(), Gid::default());
    let error = listener.set(Setting::Path(path)).unwrap_err();
    assert!(error.to_string().contains("that is listening"), "{error}");
    path.mtu = 1500;
    let error = id.set(Setting::Path(path)).unwrap_err();
    assert!(error.to_string().contains("a power of two"), "{error}");

    let mut id = route(id);
    let mut unprepared = Side::new(id.device().unwrap(), Sharing::Dedicated);
    let error = id.connect(&unprepared.pair, &[]).unwrap_err();
    assert!(error.to_string().contains("not been prepared"), "{error}");
    assert!(id.probe().unwrap());

    let mut client = connect(id, &[]);
    let (mut server, _) = request(&mut listener);
    let error = server.reject(&[0; 149]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the private data has 149 bytes, and the limit is 148"
    );
    assert!(server.accept(&mut unprepared.pair, &[]).is_err());
    let _server = End::accept(server, b"ok");
    assert_eq!(client.establish(), fixture.padded(b"ok", 196));
}

/// A client whose request will time out `after` it is sent. Resolving is given all the time it needs.
fn client_with_timeout(fixture: Fixture, to: SocketAddr, after: Duration) -> End {
    let mut id = route(resolve(fixture.id(&[]), to));
    id.set(Setting::Timeout(after)).unwrap();
    assert_eq!(id.deadline(), None);
    connect(id, &[])
}

fn an_unanswered_request_times_out(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let before = Instant::now();
    let mut client = client_with_timeout(fixture, address, BRIEF);
    let deadline = client.id.deadline().unwrap();
    assert!((before + BRIEF..=Instant::now() + BRIEF).contains(&deadline));
    let (server, _) = request(&mut listener);

    assert_eq!(failure(&mut client.id).to_string(), "connecting timed out");
    assert!((deadline..deadline + Duration::from_secs(3)).contains(&Instant::now()));
    assert!(client.id.deadline().is_none() && client.id.interests().is_empty());

    let mut server = End::accept(server, &[]);
    let (reason, _) = rejection(&mut server.id);
    assert!(matches!(reason, Rejection::ByPeer | Rejection::TimedOut));
}

fn an_unanswered_reply_times_out(fixture: Fixture) {
    let (mut listener, address) = listen(fixture.id(&[Setting::Timeout(BRIEF)]), fixture.ipv4());
    let _client = fixture.call(address, &[]);
    let mut server = End::accept(request(&mut listener).0, &[]);
    assert_eq!(failure(&mut server.id).to_string(), "accepting timed out");

    // Neither a listener nor a connection is waiting for anything.
    listener.set(Setting::Timeout(TIMEOUT.unwrap())).unwrap();
    let (mut client, _server) = join(fixture.call(address, &[]), &mut listener);
    for id in [&mut listener, &mut client.id] {
        id.set(Setting::Timeout(Duration::ZERO)).unwrap();
        expect_nothing(id);
    }
}

fn a_channel_merges_the_events_of_its_ids(fixture: Fixture) {
    let mut channel = EventChannel::new().unwrap();
    let (listener, address) = fixture.listener();
    let listener = channel.insert(listener);
    assert!(channel.wait(QUIET).unwrap().is_none());
    let (done, is_done) = std::sync::mpsc::channel();
    let clients = std::thread::spawn(move || {
        let mut calls: Vec<_> = (0..3)
            .map(|_| call(fixture.id(&[]), address, &[]))
            .collect();
        calls.iter_mut().for_each(|end| drop(end.establish()));
        is_done.recv_timeout(TIMEOUT.unwrap()).unwrap();
    });

    let (mut sides, mut established, mut gone) = (Vec::new(), Vec::new(), Vec::new());
    while gone.len() < 3 {
        match channel.wait(TIMEOUT).unwrap().expect("no event came") {
            (key, Event::ConnectRequest { id, .. }) if key == listener => {
                let End { id, mut side } = End::new(*id);
                let key = channel.insert(id);
                let id = channel.get_mut(key).unwrap();
                id.accept(&mut side.pair, &[]).unwrap();
                sides.push(side);
            }
            (key, Event::Established) => {
                established.push(key);
                if established.len() == 3 {
                    done.send(()).unwrap();
                }
            }
            (key, Event::Disconnected) if established.contains(&key) => gone.push(key),
            other => panic!("unexpected {other:?}"),
        }
    }
    clients.join().unwrap();
    assert!(channel.wait(QUIET).unwrap().is_none());
    assert!(channel.remove(gone[0]).is_some());
    channel.insert(Id::new());
    assert!(channel.get_mut(gone[0]).is_none(), "a key is not reused");
}

fn a_channel_wakes_for_each_time_out(fixture: Fixture) {
    let is_readable = |channel: &EventChannel, within: Option<Duration>| {
        let within = Timespec::try_from(within.unwrap()).unwrap();
        poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&within)) == Ok(1)
    };
    let (_listener, address) = fixture.listener();
    let mut channel = EventChannel::new().unwrap();
    let [first, second] =
        [(); 2].map(|()| client_with_timeout(fixture, address, Duration::from_secs(600)));
    let started = second.id.deadline().unwrap() - Duration::from_secs(600);
    let keys = [channel.insert(first.id), channel.insert(second.id)];
    assert!(channel.wait(QUIET).unwrap().is_none());

    // A caller that sleeps on the descriptor is woken.
    let soon = Setting::Timeout(started.elapsed() + 3 * BRIEF);
    channel.get_mut(keys[1]).unwrap().set(soon).unwrap();
    let event = loop {
        match channel.next_event().unwrap() {
            Some(event) => break event,
            None => assert!(is_readable(&channel, TIMEOUT)),
        }
    };
    assert!(matches!(event, (key, Event::Failed(Error::TimedOut(_))) if key == keys[1]));
    assert!(channel.next_event().unwrap().is_none());
    assert!(!is_readable(&channel, QUIET));

    let soon = Setting::Timeout(started.elapsed() + 3 * BRIEF);
    channel.get_mut(keys[0]).unwrap().set(soon).unwrap();
    let event = channel.wait(TIMEOUT).unwrap().expect("no event came");
    assert!(matches!(event, (key, Event::Failed(Error::TimedOut(_))) if key == keys[0]));
    assert!(channel.next_event().unwrap().is_none());
    assert!(!is_readable(&channel, QUIET));
}
