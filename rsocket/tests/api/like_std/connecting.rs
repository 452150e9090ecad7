//! Addresses, binding, connecting and accepting.

use std::io::ErrorKind::*;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::support::{join, listen, pair};
use super::{TcpListener, TcpStream, cases};
use crate::harness::*;

fn every_form_of_address_connects() {
    let (listener, address) = listen();
    let (ip, port) = (address.ip(), address.port());
    join(&listener, address);
    join(&listener, (ip, port));
    join(&listener, (ip.to_string(), port));
    join(&listener, (ip.to_string().as_str(), port));
    join(&listener, address.to_string());
    join(&listener, address.to_string().as_str());
    join(&listener, &[address][..]);
    // No device has the loopback address.
    if !is_on_device() {
        join(&listener, ("localhost", port));
    }
}

fn a_list_is_tried_in_order_and_gives_its_last_error() {
    let (listener, address) = listen();
    let (second, second_address) = listen();
    let (client, _server) = join(&listener, address);
    let deaf = client.local_addr().unwrap();
    let (client, _) = join(&second, &[deaf, second_address, address][..]);
    assert_eq!(client.local_addr().unwrap().ip(), host());

    let foreign: SocketAddr = FOREIGN.parse().unwrap();
    let third = TcpListener::bind(&[address, foreign, any_port()][..]).unwrap();
    join(&third, third.local_addr().unwrap());
    assert_eq!(kind(TcpListener::bind(&[foreign, address][..])), AddrInUse);
    let last = kind(TcpListener::bind(&[address, foreign][..]));
    assert_eq!(last, AddrNotAvailable);

    let none: &[SocketAddr] = &[];
    assert_eq!(kind(TcpListener::bind(none)), InvalidInput);
    assert_eq!(kind(TcpStream::connect(none)), InvalidInput);
}

fn both_ends_agree_on_their_addresses_in_each_family() {
    for ip in [host(), host6()] {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        assert!(address.ip() == ip && address.port() != 0);
        let (mut client, mut server) = join(&listener, address);
        assert_eq!(client.peer_addr().unwrap(), address);
        assert_eq!(server.local_addr().unwrap(), address);
        assert_eq!(server.peer_addr().unwrap(), client.local_addr().unwrap());
        assert!(format!("{listener:?}").contains(&address.to_string()));
        assert!(format!("{client:?}").contains(&format!("peer: {address}")));
        client.write_all(b"!").unwrap();
        assert_eq!(server.read(&mut [0; 2]).unwrap(), 1);
    }
}

fn a_wildcard_listener_takes_calls_to_any_address() {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
    let bound = listener.local_addr().unwrap();
    assert!(bound.ip().is_unspecified());
    let (_client, server) = join(&listener, (host(), bound.port()));
    assert_eq!(server.local_addr().unwrap().ip(), host());

    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    for ip in [host6(), host()] {
        let (_client, server) = join(&listener, (ip, port));
        let peer = server.peer_addr().unwrap();
        assert!(peer.is_ipv6() && peer.ip().to_canonical() == ip, "{peer}");
    }
}

fn an_ipv4_address_in_ipv6_form_keeps_that_form() {
    let (listener, address) = listen();
    let mapped: SocketAddr = format!("[::ffff:{}]:{}", host(), address.port())
        .parse()
        .unwrap();
    let (client, server) = join(&listener, mapped);
    assert_eq!(client.peer_addr().unwrap(), mapped);
    assert_eq!(client.local_addr().unwrap().ip(), mapped.ip());
    assert_eq!(server.peer_addr().unwrap().ip(), host());

    let listener = TcpListener::bind((mapped.ip(), 0)).unwrap();
    let bound = listener.local_addr().unwrap();
    assert_eq!(bound.ip(), mapped.ip());
    let (_client, server) = join(&listener, (host(), bound.port()));
    assert_eq!(server.local_addr().unwrap(), bound);
}

fn nobody_listening_refuses() {
    // A caller's port is held, so no other process can start to listen there.
    let (client, _server) = pair();
    let deaf = client.local_addr().unwrap();
    let error = TcpStream::connect(deaf).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ECONNREFUSED), "{error}");
    let patient = TcpStream::connect_timeout(&deaf, Duration::from_secs(100));
    assert_eq!(kind(patient), ConnectionRefused);
}

fn a_bad_name_gives_the_resolvers_error() {
    let expected = unresolvable().to_socket_addrs().unwrap_err();
    let errors = [
        TcpStream::connect(unresolvable()).unwrap_err(),
        TcpListener::bind(unresolvable()).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), expected.kind());
        assert_eq!(error.to_string(), expected.to_string());
    }
    for malformed in ["no port", "127.0.0.1:65536", "nul\0:80"] {
        assert_eq!(kind(TcpStream::connect(malformed)), InvalidInput);
        assert_eq!(kind(TcpListener::bind(malformed)), InvalidInput);
    }
}

fn a_port_in_use_or_a_foreign_address_cannot_be_bound() {
    let (_listener, address) = listen();
    let number = |result: std::io::Result<TcpListener>| result.unwrap_err().raw_os_error();
    assert_eq!(number(TcpListener::bind(address)), Some(libc::EADDRINUSE));
    let wildcard = TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()));
    assert_eq!(number(wildcard), Some(libc::EADDRINUSE));
    let foreign = TcpListener::bind(FOREIGN);
    assert_eq!(number(foreign), Some(libc::EADDRNOTAVAIL));
}

fn a_port_is_free_once_closed_even_with_its_streams_open() {
    let (mut listener, address) = listen();
    let mut streams = Vec::new();
    for round in 0..scaled(20, 4) {
        let ends = join(&listener, address);
        streams.extend((round % 2 == 0).then_some(ends));
        drop(listener);
        listener = TcpListener::bind(address).unwrap();
    }
    for (client, server) in &mut streams {
        client.write_all(b"!").unwrap();
        assert_eq!(server.read(&mut [0; 2]).unwrap(), 1);
    }
}

fn callers_connect_write_and_leave_before_they_are_accepted() {
    let (listener, address) = listen();
    let count = scaled(100, 5);
    for number in 0..count {
        let mut client = TcpStream::connect(address).unwrap().proven();
        write!(client, "{number}").unwrap();
    }
    let read = |stream| std::io::read_to_string::<TcpStream>(stream).unwrap();
    let mut numbers: Vec<usize> = (listener.incoming().take(count))
        .map(|stream| read(stream.unwrap()).parse().unwrap())
        .collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..count));
}

fn connect_timeout_runs_out_on_a_full_backlog() {
    let (listener, address) = listen();
    let zero = TcpStream::connect_timeout(&address, Duration::ZERO);
    assert_eq!(kind(zero), InvalidInput);
    let endless = TcpStream::connect_timeout(&address, Duration::MAX);
    endless.unwrap().proven();
    let error = eventually(|| TcpStream::connect_timeout(&address, 5 * BRIEF).err());
    assert_eq!(error.kind(), TimedOut);

    // A caller beyond the backlog gets in once there is room.
    std::thread::scope(|scope| {
        scope.spawn(|| TcpStream::connect(address)?.write_all(b"late"));
        let said = |stream| std::io::read_to_string::<TcpStream>(stream).unwrap_or_default();
        let mut callers = listener.incoming().map(|stream| said(stream.unwrap()));
        assert_eq!(callers.find(|text| !text.is_empty()).unwrap(), "late");
    });
}

fn a_listener_closes_with_its_last_clone_and_resets_those_who_wait() {
    let (listener, address) = listen();
    let clone = listener.try_clone().unwrap();
    drop(listener);
    assert_eq!(clone.local_addr().unwrap(), address);
    join(&clone, address);
    let mut waiting = TcpStream::connect(address).unwrap();
    drop(clone);
    assert_eq!(kind(waiting.read(&mut [0])), ConnectionReset);
    assert_eq!(kind(TcpStream::connect(address)), ConnectionRefused);
}

fn options_are_kept_and_inherited() {
    let (listener, address) = listen();
    listener.set_ttl(33).unwrap();
    assert_eq!(listener.ttl().unwrap(), 33);
    let (client, server) = join(&listener, address);
    assert_eq!(server.ttl().unwrap(), 33);
    assert_eq!(kind(client.set_ttl(0)), InvalidInput);
    assert_eq!(kind(client.set_ttl(256)), InvalidInput);
    assert!(!client.nodelay().unwrap());
    client.set_nodelay(true).unwrap();
    assert!(client.try_clone().unwrap().nodelay().unwrap());
    assert!(client.take_error().unwrap().is_none());
    assert!(listener.take_error().unwrap().is_none());
}

fn the_wildcard_and_every_loopback_address_mean_this_host() {
    let deaf = TcpStream::connect(any_port());
    assert_eq!(kind(deaf), ConnectionRefused);
    // No device has such an address.
    let cases = [
        ("0.0.0.0:0", "127.0.0.1"),
        ("[::]:0", "::1"),
        ("127.0.0.2:0", "127.0.0.2"),
    ];
    for (bound, reached) in cases.into_iter().filter(|_| !is_on_device()) {
        let listener = TcpListener::bind(bound).unwrap();
        let (client, server) = join(&listener, listener.local_addr().unwrap());
        assert_eq!(client.peer_addr().unwrap().ip().to_string(), reached);
        assert_eq!(client.peer_addr().unwrap(), server.local_addr().unwrap());
    }
}

cases! {
    always: [nobody_listening_refuses],
    others: [
        every_form_of_address_connects,
        a_list_is_tried_in_order_and_gives_its_last_error,
        both_ends_agree_on_their_addresses_in_each_family,
        a_wildcard_listener_takes_calls_to_any_address,
        an_ipv4_address_in_ipv6_form_keeps_that_form,
        a_bad_name_gives_the_resolvers_error,
        a_port_in_use_or_a_foreign_address_cannot_be_bound,
        a_port_is_free_once_closed_even_with_its_streams_open,
        callers_connect_write_and_leave_before_they_are_accepted,
        connect_timeout_runs_out_on_a_full_backlog,
        a_listener_closes_with_its_last_clone_and_resets_those_who_wait,
        options_are_kept_and_inherited,
        the_wildcard_and_every_loopback_address_mean_this_host,
    ],
}
