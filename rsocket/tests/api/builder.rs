//! The builder's options, and the errors that TCP does not have.

use std::io::ErrorKind::*;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rsocket::{Builder, Listener, Stream};

use crate::harness::process::{Peer, called_to};
use crate::harness::*;
use crate::support::{assert_names, fill, listen, pair_from};

fn a_named_provider_carries_the_stream() {
    pair_from(&Builder::new().providers(&carrier()));
    let (listener, address) = listen();
    // A listener takes callers by whichever provider they prefer.
    let both = Builder::new().providers(&format!("shm, {}", carrier()));
    let any = both.bind(any_port()).unwrap();
    let near = both.connect(any.local_addr().unwrap()).unwrap();
    assert_eq!(
        [near.provider(), any.accept().unwrap().0.provider()],
        ["shm"; 2]
    );
    Stream::connect(any.local_addr().unwrap()).unwrap().proven();
    any.accept().unwrap().0.proven();
    // A caller goes on to its next provider.
    both.connect(address).unwrap().proven();
    listener.accept().unwrap().0.proven();
}

fn a_provider_that_does_not_exist_is_named() {
    let (_listener, address) = listen();
    for empty in ["", " , "] {
        let bound = Builder::new().providers(empty).bind(any_port());
        assert_names(bound, InvalidInput, "names no provider");
    }
    let builder = Builder::new().providers("shm,pigeon");
    assert_names(builder.bind(any_port()), InvalidInput, "pigeon");
    assert_names(builder.connect(address), InvalidInput, "ibverbs");
    assert_names(
        builder.connect_timeout(&address, BRIEF),
        InvalidInput,
        "no such provider",
    );
}

fn a_bad_provider_in_the_environment_is_named_unless_overridden() {
    if let Some(address) = called_to() {
        assert_names(Stream::connect(address), InvalidInput, "RSOCKET_PROVIDERS");
        assert_names(Listener::bind(any_port()), InvalidInput, "pigeon");
        Builder::new()
            .providers(&carrier())
            .connect(address)
            .unwrap()
            .proven();
        return;
    }
    let (listener, address) = listen();
    let status = Peer::command(address)
        .env("RSOCKET_PROVIDERS", "pigeon")
        .status();
    assert!(status.unwrap().success());
    listener.accept().unwrap();
}

fn an_address_that_no_device_has_is_named() {
    let error = Builder::new()
        .providers("ibverbs")
        .bind("127.0.0.1:0")
        .unwrap_err();
    let text = error.to_string();
    assert!(text.contains("no device reaches 127.0.0.1"), "{text}");
}

fn sizes_out_of_range_are_named() {
    let (_listener, address) = listen();
    let (new, beyond) = (Builder::new, (256 << 20) + 1);
    for (builder, cause) in [
        (new().receive_ring(0), "receive_ring is 0"),
        (new().receive_ring(4095), "receive_ring is 4095"),
        (new().receive_ring(beyond), "receive_ring"),
        (new().send_buffer(0), "send_buffer"),
        (new().send_buffer(usize::MAX), "send_buffer"),
        (new().mappable_bytes(beyond), "mappable_bytes"),
    ] {
        assert_names(builder.bind(any_port()), InvalidInput, cause);
        assert_names(builder.connect(address), InvalidInput, cause);
    }
}

fn each_end_takes_as_much_as_its_own_ring_holds() {
    for (calling, answering) in [(4096, 1 << 20), (100_000, 5001)] {
        let listener = Builder::new()
            .receive_ring(answering)
            .bind(any_port())
            .unwrap();
        let client = Builder::new()
            .receive_ring(calling)
            .connect(listener.local_addr().unwrap());
        let (client, server) = (client.unwrap().proven(), listener.accept().unwrap().0);
        for (mut stream, ring) in [(&client, answering), (&server, calling)] {
            stream.write_all(&vec![0; ring]).unwrap();
            stream.set_write_timeout(Some(BRIEF)).unwrap();
            assert!(fill(stream) < 256, "the ring is only rounded up");
        }
    }
}

fn the_smallest_and_largest_sizes_carry_a_stream() {
    let most = scaled(256 << 20, 4 << 20);
    for (ring, buffer) in [(4096, 1), (4096, most), (most, 1), (77_777, 77_777)] {
        let builder = Builder::new().receive_ring(ring).send_buffer(buffer);
        let (client, server) = pair_from(&builder.mappable_bytes(ring - 4096));
        let total = scaled(1 << 20, 300_000);
        thread::scope(|scope| {
            scope.spawn(|| pattern::send(client, total));
            assert_eq!(pattern::receive(server), total);
        });
    }
}

fn the_spin_time_decides_whether_a_wait_sleeps() {
    for (spin, sleeps) in [(Duration::ZERO, true), (Duration::MAX, false)] {
        let (client, server) = pair_from(&Builder::new().spin(spin));
        for mut stream in [&client, &server] {
            stream.set_read_timeout(Some(BRIEF)).unwrap();
            let before = stream.counters().sleeps;
            assert_eq!(kind(stream.read(&mut [0])), WouldBlock);
            assert_eq!(stream.counters().sleeps > before, sleeps);
        }
    }
}

fn a_stream_with_a_type_of_service_carries_bytes() {
    for class in [0, 32, 255] {
        let (client, server) = pair_from(&Builder::new().type_of_service(class));
        pattern::send(client, 5000);
        assert_eq!(pattern::receive(server), 5000);
    }
}

fn a_local_address_is_shared_only_by_those_who_reuse_it() {
    let ((first, to_first), (second, to_second)) = (listen(), listen());
    let (from, _held) = eventually(|| {
        // Another process may take the port between the two steps.
        let from: SocketAddr = listen().1;
        let builder = Builder::new().local_addr(from).reuse_address(true);
        Some((from, builder.connect(to_first).ok()?.proven()))
    });
    let builder = Builder::new().local_addr(from);
    assert_eq!(kind(builder.connect(to_second)), AddrInUse);
    let sharer = builder.reuse_address(true).connect(to_second).unwrap();
    assert_eq!(sharer.local_addr().unwrap(), from);
    assert_eq!(
        [first, second].map(|listener| listener.accept().unwrap().1),
        [from; 2]
    );

    let foreign = Builder::new().local_addr(FOREIGN.parse().unwrap());
    assert_eq!(kind(foreign.connect(to_first)), AddrNotAvailable);
    let other_family = Builder::new().local_addr((host6(), 0).into());
    other_family.connect(to_first).unwrap_err();
    foreign.bind(any_port()).unwrap();
}

fn reusing_an_address_lets_no_two_listen_on_it() {
    let builder = Builder::new().reuse_address(true);
    let listener = builder.bind(any_port()).unwrap();
    let address = listener.local_addr().unwrap();
    assert_eq!(kind(builder.bind(address)), AddrInUse);
    let (_client, _server) = crate::support::join(&listener, address);
    drop(listener);
    crate::support::join(&builder.bind(address).unwrap(), address);
}

on_providers! {
    always: [],
    others: [
        a_named_provider_carries_the_stream,
        a_provider_that_does_not_exist_is_named,
        a_bad_provider_in_the_environment_is_named_unless_overridden,
        an_address_that_no_device_has_is_named,
        sizes_out_of_range_are_named,
        each_end_takes_as_much_as_its_own_ring_holds,
        the_smallest_and_largest_sizes_carry_a_stream,
        the_spin_time_decides_whether_a_wait_sleeps,
        a_stream_with_a_type_of_service_carries_bytes,
        a_local_address_is_shared_only_by_those_who_reuse_it,
        reusing_an_address_lets_no_two_listen_on_it,
    ],
}
