//! Binding, connecting and accepting.

use std::future::poll_fn;
use std::io::ErrorKind::*;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use super::support::{join, listen, pair};
use super::{TcpListener, TcpStream, cases};
use crate::harness::*;
use crate::tasks::{assert_waits, receive, send};

async fn each_family_and_form_of_address_connects() {
    for ip in [host(), host6()] {
        let listener = TcpListener::bind((ip, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let (client, server) = join(&listener, address.to_string()).await;
        assert_eq!(client.peer_addr().unwrap(), address);
        assert_eq!(server.local_addr().unwrap(), address);
        assert_eq!(server.peer_addr().unwrap(), client.local_addr().unwrap());
        join(&listener, &[client.local_addr().unwrap(), address][..]).await;
        if ip.is_ipv4() && !is_on_device() {
            join(&listener, ("localhost", address.port())).await;
        }
    }
}

async fn failures_have_the_usual_kinds() {
    let (listener, address) = listen().await;
    let (client, _server) = join(&listener, address).await;
    let deaf = client.local_addr().unwrap();
    assert_eq!(kind(TcpStream::connect(deaf).await), ConnectionRefused);
    assert_eq!(kind(TcpListener::bind(address).await), AddrInUse);
    assert_eq!(kind(TcpListener::bind(FOREIGN).await), AddrNotAvailable);
    assert_eq!(kind(TcpStream::connect("no port").await), InvalidInput);
    let none: &[SocketAddr] = &[];
    assert_eq!(kind(TcpStream::connect(none).await), InvalidInput);
    assert_eq!(kind(TcpListener::bind(none).await), InvalidInput);

    let expected = tokio::net::lookup_host(unresolvable()).await.err().unwrap();
    let error = TcpStream::connect(unresolvable()).await.unwrap_err();
    assert_eq!(error.to_string(), expected.to_string());
}

async fn a_dropped_listener_frees_its_port_and_resets_those_who_wait() {
    let (listener, address) = listen().await;
    let mut waiting = TcpStream::connect(address).await.unwrap();
    drop(listener);
    let listener = TcpListener::bind(address).await.unwrap();
    assert_eq!(kind(waiting.read_u8().await), ConnectionReset);
    join(&listener, address).await;
}

async fn poll_accept_wakes_the_task_that_called_it_last() {
    let (listener, address) = listen().await;
    assert_waits(poll_fn(|cx| listener.poll_accept(cx))).await;
    let mut acceptor = tokio::spawn(poll_fn(move |cx| listener.poll_accept(cx)));
    assert_waits(&mut acceptor).await;
    let client = TcpStream::connect(address).await.unwrap();
    let (server, caller) = acceptor.await.unwrap().unwrap();
    assert_eq!(caller, client.local_addr().unwrap());
    server.proven();
}

async fn each_of_several_acceptors_gets_a_caller() {
    let (listener, address) = listen().await;
    let (listener, mut acceptors) = (Arc::new(listener), JoinSet::new());
    for listener in vec![listener; 3] {
        acceptors.spawn(async move { listener.accept().await.unwrap().0.read_u8().await.unwrap() });
    }
    assert_waits(acceptors.join_next()).await;
    for number in 0..3 {
        let mut client = TcpStream::connect(address).await.unwrap().proven();
        client.write_u8(number).await.unwrap();
        assert_eq!(acceptors.join_next().await.unwrap().unwrap(), number);
    }
}

async fn many_connections_are_echoed_at_once() {
    let (listener, address) = listen().await;
    let (count, mut tasks) = (scaled(100, 6), JoinSet::new());
    let all_connected = Arc::new(tokio::sync::Barrier::new(count));
    for (number, all_connected) in vec![all_connected; count].into_iter().enumerate() {
        tasks.spawn(async move {
            let mut client = TcpStream::connect(address).await.unwrap().proven();
            all_connected.wait().await;
            let ((reader, writer), total) = (client.split(), 30_000 + number);
            assert_eq!(tokio::join!(receive(reader), send(writer, total)).0, total);
        });
    }
    for _ in 0..count {
        let (mut reader, mut writer) = listener.accept().await.unwrap().0.into_split();
        tasks.spawn(async move { _ = tokio::io::copy(&mut reader, &mut writer).await.unwrap() });
    }
    tasks.join_all().await;
}

async fn options_are_kept() {
    let ((listener, _), (stream, _peer)) = (listen().await, pair().await);
    listener.set_ttl(33).unwrap();
    stream.set_ttl(44).unwrap();
    assert_eq!((listener.ttl().unwrap(), stream.ttl().unwrap()), (33, 44));
    for nodelay in [false, true] {
        stream.set_nodelay(nodelay).unwrap();
        assert_eq!(stream.nodelay().unwrap(), nodelay);
    }
    assert!(stream.take_error().unwrap().is_none());
}

cases! {
    always: [],
    others: [
        each_family_and_form_of_address_connects,
        failures_have_the_usual_kinds,
        a_dropped_listener_frees_its_port_and_resets_those_who_wait,
        poll_accept_wakes_the_task_that_called_it_last,
        each_of_several_acceptors_gets_a_caller,
        many_connections_are_echoed_at_once,
        options_are_kept,
    ],
}
