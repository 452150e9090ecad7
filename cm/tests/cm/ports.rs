//! The port space, on every back end.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rsocket_cm::{Error, Rejection, Setting};

use crate::support::{Fixture, call, expect_nothing, join, listen, rejection, request};

const REUSE: &[Setting] = &[Setting::ReuseAddress(true)];
const ONLY: &[Setting] = &[Setting::Ipv6Only(true)];
const ANY4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
/// A second address that every host has, though no device does.
const LOOPBACK_2: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

on_every_provider!(
    overlapping_addresses_conflict_and_others_do_not,
    a_wildcard_takes_the_families_that_it_should,
    a_bound_id_calls_from_its_port,
    a_source_port_is_shared_only_when_both_ask,
);

fn overlapping_addresses_conflict_and_others_do_not(fixture: Fixture) {
    let (v4, v6) = (fixture.ipv4(), fixture.ipv6());
    let mut cases = vec![
        (v4, &[][..], v4, true),
        (v4, &[], fixture.mapped(), true),
        (v4, &[], ANY4, true),
        (v4, &[], ANY6, true),
        (v4, &[], v6, false),
        (ANY4, &[], v4, true),
        (ANY4, &[], v6, false),
        (ANY6, &[], v4, true),
        (ANY6, ONLY, v4, false),
        (ANY6, ONLY, v6, true),
    ];
    if fixture.is_local() {
        cases.extend([
            (v4, &[][..], LOOPBACK_2, false),
            (ANY4, &[], LOOPBACK_2, true),
        ]);
    }
    for (first, settings, second, conflicts) in cases {
        let (holder, address) = listen(fixture.id(settings), first);
        let wanted = SocketAddr::new(second, address.port());
        let bound = fixture.id(&[]).bind(wanted);
        assert_eq!(
            matches!(bound, Err(Error::AddressInUse(_))),
            conflicts,
            "{first}, {second}: {bound:?}"
        );
        assert_eq!(bound.is_ok(), !conflicts);
        drop(holder);
        fixture.id(&[]).bind(wanted).unwrap();
    }
}

fn a_wildcard_takes_the_families_that_it_should(fixture: Fixture) {
    let (v4, v6) = (fixture.ipv4(), fixture.ipv6());
    for (wildcard, settings, to, reached) in [
        (
            ANY4,
            &[][..],
            if fixture.is_local() { LOOPBACK_2 } else { v4 },
            true,
        ),
        (ANY4, &[], fixture.mapped(), true),
        (ANY4, &[], v6, false),
        (ANY6, &[], v4, true),
        (ANY6, &[], v6, true),
        (ANY6, ONLY, v4, false),
        (ANY6, ONLY, v6, true),
    ] {
        let (mut listener, address) = listen(fixture.id(settings), wildcard);
        let mut client = fixture.call(SocketAddr::new(to, address.port()), &[]);
        if reached {
            let called = SocketAddr::new(to.to_canonical(), address.port());
            assert_eq!(request(&mut listener).0.local_address(), Some(called));
        } else {
            let expected = match fixture.is_local() {
                true => Rejection::NobodyListens,
                false => Rejection::ByPeer,
            };
            assert_eq!(rejection(&mut client.id).0, expected, "{wildcard}, {to}");
            expect_nothing(&mut listener);
        }
    }
}

fn a_bound_id_calls_from_its_port(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    for source in [ANY4, ANY6, fixture.mapped()] {
        let mut id = fixture.id(&[]);
        id.bind(SocketAddr::new(source, 0)).unwrap();
        let expected = SocketAddr::new(fixture.ipv4(), id.local_address().unwrap().port());
        let _client = call(id, address, &[]);
        assert_eq!(request(&mut listener).0.peer_address(), Some(expected));
    }
}

fn a_source_port_is_shared_only_when_both_ask(fixture: Fixture) {
    let is_in_use = |result| matches!(result, Err(Error::AddressInUse(_)));
    let (_holder, unshared) = fixture.reserved();
    assert!(is_in_use(fixture.id(&[]).bind(unshared)));
    assert!(is_in_use(fixture.id(REUSE).bind(unshared)));

    let mut first = fixture.id(REUSE);
    first.bind(SocketAddr::new(fixture.ipv4(), 0)).unwrap();
    let source = first.local_address().unwrap();
    assert!(is_in_use(fixture.id(&[]).bind(source)));
    let mut second = fixture.id(REUSE);
    second.bind(source).unwrap();
    assert!(is_in_use(second.listen(1)));

    let connections = [first, second].map(|sharer| {
        let (mut listener, address) = listen(fixture.id(REUSE), fixture.ipv4());
        assert!(is_in_use(fixture.id(REUSE).bind(address)));
        join(call(sharer, address, &[]), &mut listener)
    });
    for (mut client, mut server) in connections {
        assert_eq!(server.id.peer_address(), Some(source));
        client.reaches(&mut server);
    }
}
