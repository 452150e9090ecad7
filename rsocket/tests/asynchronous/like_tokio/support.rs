//! Connections whose carrier has been checked.

use std::net::SocketAddr;

use tokio::net::ToSocketAddrs;

use super::{TcpListener, TcpStream};
use crate::harness::{Carried, any_port};

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind(any_port()).await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub async fn join(listener: &TcpListener, to: impl ToSocketAddrs) -> (TcpStream, TcpStream) {
    let ends = tokio::try_join!(listener.accept(), TcpStream::connect(to));
    let ((server, caller), client) = ends.unwrap();
    assert_eq!(caller.port(), client.local_addr().unwrap().port());
    for end in [&client, &server] {
        end.set_nodelay(true).unwrap();
    }
    (client.proven(), server.proven())
}

pub async fn pair() -> (TcpStream, TcpStream) {
    let (listener, address) = listen().await;
    join(&listener, address).await
}
