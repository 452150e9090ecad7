//! What only the local back end does.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};

use rsocket_cm::{Address, Error, Event, Id, PathRecord, Rejection, Setting};
use rsocket_verbs::Gid;

use crate::support::{
    SHM, call, connect, event, failure, join, listen, rejection, request, resolve,
};

fn listener_name(address: SocketAddr) -> net::SocketAddr {
    net::SocketAddr::from_abstract_name(format!("rsocket/listen/{address}")).unwrap()
}

#[test]
fn the_default_providers_join_two_ids_on_this_host() {
    let (mut listener, address) = listen(Id::new(), Ipv4Addr::UNSPECIFIED.into());
    let (mut client, mut server) = join(call(Id::new(), address, &[]), &mut listener);
    assert_eq!([client.provider(), server.provider()], ["shm"; 2]);
    client.reaches(&mut server);
}

#[test]
fn a_full_backlog_rejects() {
    let (_listener, address) = SHM.listener();
    let mut callers: Vec<_> = (0..12).map(|_| SHM.call(address, &[])).collect();
    assert_eq!(rejection(&mut callers[11].id).0, Rejection::Overloaded);
}

#[test]
fn a_path_stands_for_the_route_and_is_ignored() {
    let (mut listener, address) = SHM.listener();
    let mut id = resolve(SHM.id(&[]), address);
    let path = PathRecord::between(Gid::default(), Gid::default());
    id.set(Setting::Path(path)).unwrap();
    expect!(id, Event::RouteResolved);
    assert_eq!(id.path().unwrap(), None);
    let (mut client, mut server) = join(connect(id, &[]), &mut listener);
    client.reaches(&mut server);
}

#[test]
fn another_hosts_address_is_refused_by_name() {
    // Reserved for documentation. It is only compared with this host's addresses.
    let elsewhere = SocketAddr::from(([203, 0, 113, 9], 7));
    let error = Id::new().bind(elsewhere).unwrap_err();
    assert_eq!(
        error.to_string(),
        "203.0.113.9 is not an address of this host"
    );
    let mut id = SHM.id(&[]);
    id.resolve_address(elsewhere).unwrap();
    expect!(id, Event::Failed(Error::NoDevice(_)));
}

#[test]
fn the_two_ends_of_a_tcp_connection_meet() {
    let ((_a, one), (_b, other)) = (SHM.reserved(), SHM.reserved());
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
    let (_holder, address) = SHM.reserved();
    let squatter = UnixListener::bind_addr(&listener_name(address)).unwrap();
    let mut client = call(SHM.id(&[Setting::PeerUser(us + 1)]), address, b"secret");
    assert!(matches!(failure(&mut client.id), Error::Stranger { found, .. } if found == us));
    assert_eq!(squatter.accept().unwrap().0.read(&mut [0; 1]).unwrap(), 0);

    let (mut listener, address) = listen(SHM.id(&[Setting::PeerUser(us + 1)]), SHM.ipv4());
    let _stranger = SHM.call(address, &[]);
    expect!(listener, Event::TurnedAway(Error::Stranger { .. }));
    listener.set(Setting::PeerUser(us)).unwrap();
    let _friend = call(SHM.id(&[Setting::PeerUser(us)]), address, b"friend");
    assert_eq!(request(&mut listener).1, b"friend");
}

#[test]
fn a_listener_outlasts_callers_that_break_the_handshake() {
    let (mut listener, address) = SHM.listener();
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
    let _caller = SHM.call(address, b"real");
    assert_eq!(request(&mut listener).1, b"real");
}
