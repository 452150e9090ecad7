//! The port space.

mod support;

use std::net::SocketAddr;

use rsocket_cm::{Error, Event, Id, Rejection, Setting};
use support::{call, event, listener, request, with};

const REUSE: &[Setting] = &[Setting::ReuseAddress(true)];
const ONLY: &[Setting] = &[Setting::Ipv6Only(true)];

fn at(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

#[test]
fn overlapping_addresses_conflict_and_others_do_not() {
    for (first, settings, second, conflicts) in [
        ("127.0.0.1:0", &[][..], "127.0.0.1", true),
        ("127.0.0.1:0", &[], "::ffff:127.0.0.1", true),
        ("127.0.0.1:0", &[], "0.0.0.0", true),
        ("127.0.0.1:0", &[], "::", true),
        ("127.0.0.1:0", &[], "127.0.0.2", false),
        ("127.0.0.1:0", &[], "::1", false),
        ("0.0.0.0:0", &[], "127.0.0.2", true),
        ("0.0.0.0:0", &[], "::1", false),
        ("[::]:0", &[], "127.0.0.1", true),
        ("[::]:0", ONLY, "127.0.0.1", false),
        ("[::]:0", ONLY, "::1", true),
    ] {
        let (holder, address) = listener(first, settings);
        let wanted = at(second, address.port());
        let bound = Id::new().bind(wanted);
        assert_eq!(
            matches!(bound, Err(Error::AddressInUse(_))),
            conflicts,
            "{first}, {second}"
        );
        assert_eq!(bound.is_ok(), !conflicts);
        drop(holder);
        Id::new().bind(wanted).unwrap();
    }
}

#[test]
fn a_wildcard_takes_the_families_that_it_should() {
    for (wildcard, settings, to, reached) in [
        ("0.0.0.0:0", &[][..], "127.0.0.2", true),
        ("0.0.0.0:0", &[], "::1", false),
        ("[::]:0", &[], "127.0.0.1", true),
        ("[::]:0", &[], "::1", true),
        ("[::]:0", ONLY, "127.0.0.1", false),
        ("[::]:0", ONLY, "::1", true),
    ] {
        let (mut listener, address) = listener(wildcard, settings);
        let to = at(to, address.port());
        let (mut client, _side) = call(Id::new(), to, &[]);
        if reached {
            assert_eq!(request(&mut listener).0.local_address(), Some(to));
        } else {
            let reason = Rejection::NobodyListens;
            assert!(
                matches!(event(&mut client), Event::Rejected { reason: got, .. } if got == reason)
            );
        }
    }
}

#[test]
fn a_source_port_is_shared_only_when_both_ask() {
    let mut first = with(REUSE);
    first.bind(at("127.0.0.1", 0)).unwrap();
    let source = first.local_address().unwrap();
    assert!(matches!(
        Id::new().bind(source),
        Err(Error::AddressInUse(_))
    ));
    let mut second = with(REUSE);
    second.bind(source).unwrap();
    assert!(matches!(second.listen(1), Err(Error::AddressInUse(_))));

    for sharer in [first, second] {
        let (mut listener, address) = listener("127.0.0.1:0", REUSE);
        assert!(matches!(
            with(REUSE).bind(address),
            Err(Error::AddressInUse(_))
        ));
        let _call = call(sharer, address, &[]);
        assert_eq!(request(&mut listener).0.peer_address(), Some(source));
    }
}

#[test]
fn another_hosts_address_is_refused_by_name() {
    // Reserved for documentation. It is only compared with this host's addresses.
    let elsewhere = at("203.0.113.9", 7);
    let error = Id::new().bind(elsewhere).unwrap_err();
    assert_eq!(
        error.to_string(),
        "203.0.113.9 is not an address of this host"
    );
    let mut id = Id::new();
    id.resolve_address(elsewhere).unwrap();
    assert!(matches!(event(&mut id), Event::Failed(Error::NoDevice(_))));
}
