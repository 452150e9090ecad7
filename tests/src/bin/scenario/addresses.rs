//! Address families and ways to connect; sockets that are not TCP pass through.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::*;
use rsocket_tests::sys::{Fd, WaitCall};

use crate::connection::{ANY_PORT, Listener, SOON, Steps, connect, through_nic};
use crate::lane::{
    Lane, PING, WARM_UP_ROUND_TRIPS, before_and_after_upgrade, round_trip, upgraded_pair,
};
use crate::transcript::{fails, text};

fn upgrades(listen_on: impl Into<IpAddr>, connect_to: impl Into<IpAddr>) {
    let address = SocketAddr::new(listen_on.into(), 0);
    let socket = Fd::socket_for(address, SOCK_STREAM);
    if address.is_ipv6() {
        socket
            .setsockopt(IPPROTO_IPV6, IPV6_V6ONLY, 0)
            .expect("IPV6_V6ONLY");
    }
    if address.ip().is_unspecified() && !through_nic() {
        // Keeps the wildcard from listening beyond loopback.
        socket
            .setsockopt(SOL_SOCKET, SO_BINDTODEVICE, *b"lo\0")
            .expect("SO_BINDTODEVICE");
    }
    let listener = Listener::bind(socket, address);
    let client = connect(SocketAddr::new(connect_to.into(), listener.address.port()));
    let server = listener.socket.accept().expect("accept");
    let names = || [&client, &server].map(|end| (end.getsockname(), end.getpeername()));
    let before = names();
    Lane::Ring.prove(&client, &server);
    assert_eq!(names(), before);
    observe!(server.getpeername().expect("getpeername").ip());
}

#[scenario(native, c_api)]
fn ipv4_upgrades() {
    upgrades(Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST);
}

#[scenario(native, c_api, not_on_nic = "the scenario is about loopback itself")]
fn ipv4_upgrades_between_two_loopback_addresses() {
    upgrades([127, 0, 0, 2], [127, 0, 0, 2]);
}

#[scenario(native, c_api, nic_sample)]
fn ipv6_upgrades() {
    upgrades(Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
}

#[scenario(native, c_api)]
fn an_ipv4_client_of_a_dual_stack_listener_upgrades() {
    upgrades(Ipv4Addr::LOCALHOST.to_ipv6_mapped(), Ipv4Addr::LOCALHOST);
}

#[scenario(native)]
fn an_ipv4_client_of_a_wildcard_listener_upgrades() {
    upgrades(Ipv6Addr::UNSPECIFIED, Ipv4Addr::LOCALHOST);
}

#[scenario(native, c_api)]
fn a_dual_stack_client_of_an_ipv4_listener_upgrades() {
    upgrades(Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST.to_ipv6_mapped());
}

#[scenario(native, c_api)]
fn bytes_sent_before_accept_come_first() {
    let listener = Listener::open();
    let client = connect(listener.address);
    (0..WARM_UP_ROUND_TRIPS).for_each(|_| client.put(PING));
    let server = listener.accept();
    server.take(PING.repeat(WARM_UP_ROUND_TRIPS));
    // Looking for a peer that had not accepted yet may have backed off.
    (0..10 * WARM_UP_ROUND_TRIPS).for_each(|_| round_trip(&client, &server));
    Lane::Ring.prove(&client, &server);
}

#[scenario(native, c_api)]
fn a_refused_connect_reports_its_error_once() {
    let _bystanders = upgraded_pair();
    let not_listening = Fd::socket_for(ANY_PORT, SOCK_STREAM);
    not_listening.bind(ANY_PORT).expect("bind");
    let address = not_listening.getsockname().expect("getsockname");
    let client = Fd::socket_for(address, SOCK_STREAM | SOCK_NONBLOCK);
    expect!(client.connect(address), fails(EINPROGRESS));
    expect!(
        WaitCall::Poll.wait_for(&client, EPOLLOUT, SOON),
        Ok(EPOLLOUT | EPOLLERR | EPOLLHUP)
    );
    expect!(client.getsockopt(SOL_SOCKET, SO_ERROR), Ok(ECONNREFUSED));
    expect!(client.getsockopt(SOL_SOCKET, SO_ERROR), Ok(0));
}

#[scenario(native)]
fn a_connected_socket_ignores_and_reports_no_address() {
    before_and_after_upgrade(|client, server| {
        let address = client.getpeername().expect("getpeername");
        expect!(client.sendto(b"hello", address), Ok(5));
        expect!(server.recvfrom(&mut [0; 16]), Ok((5, None)));
    });
}

#[scenario(native)]
fn udp_passes_through() {
    let _bystanders = upgraded_pair();
    let [sender, receiver] = [(); 2].map(|()| Fd::socket_for(ANY_PORT, SOCK_DGRAM));
    receiver.bind(ANY_PORT).expect("bind");
    sender
        .connect(receiver.getsockname().expect("getsockname"))
        .expect("connect");
    receiver
        .connect(sender.getsockname().expect("getsockname"))
        .expect("connect");
    (0..WARM_UP_ROUND_TRIPS).for_each(|_| round_trip(&sender, &receiver));
    // A stream would join these, and keep what a short read leaves.
    ["one", "", "truncated", "four"]
        .iter()
        .for_each(|datagram| sender.put(datagram));
    expect!(receiver.recv_text(16, 0), text("one"));
    expect!(receiver.recv_text(16, 0), text(""));
    expect!(receiver.recv_text(5, 0), text("trunc"));
    assert_eq!(
        receiver.recvfrom(&mut [0; 16]),
        Ok((4, sender.getsockname().ok()))
    );
}

#[scenario(native)]
fn unix_sockets_pass_through() {
    let _bystanders = upgraded_pair();
    let (left, right) = Fd::unix_pair();
    (0..WARM_UP_ROUND_TRIPS).for_each(|_| round_trip(&left, &right));
    let (reader, writer) = Fd::unix_pair();
    left.pass_descriptor(&writer, &right)
        .expect("SCM_RIGHTS")
        .put("passed");
    expect!(reader.recv_text(16, 0), text("passed"));
    // TCP would take one more write.
    drop(right);
    expect!(left.send(b"x", MSG_NOSIGNAL), fails(EPIPE));
}
