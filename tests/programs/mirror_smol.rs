//! The echo server of README.md, on smol, which reaches epoll through rustix's inline system calls.

use smol::io;
use smol::net::{TcpListener, TcpStream};
use std::env;

async fn answer(connection: TcpStream) -> io::Result<u64> {
    connection.set_nodelay(true)?;
    io::copy(connection.clone(), connection).await
}

async fn serve(port: u16) -> io::Result<()> {
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    loop {
        let (connection, _) = listener.accept().await?;
        smol::spawn(async { answer(connection).await.expect("a conversation") }).detach();
    }
}

fn main() -> io::Result<()> {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, role, protocol, port] if role == "server" && protocol == "echo" => {
            smol::block_on(serve(port.parse().expect("a port")))
        }
        _ => panic!("usage: smol_mirror server echo PORT"),
    }
}
