//! The mirror of README.md, on tokio's threaded runtime.
//!
//! Both ends write a file with `tempfile`, and so have rustix's inline system calls for files.

use std::{env, fs, process};
use tempfile::NamedTempFile;
use tokio::io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

type Connection = BufReader<TcpStream>;

/// The file appears whole or not at all.
fn write_atomically(name: &str, contents: &[u8]) -> io::Result<()> {
    let file = NamedTempFile::new_in(".")?;
    fs::write(&file, contents)?;
    file.persist(name)?;
    Ok(())
}

fn buffered(stream: TcpStream) -> io::Result<Connection> {
    stream.set_nodelay(true)?;
    Ok(BufReader::with_capacity(1 << 16, stream))
}

async fn write_http(connection: &mut Connection, first_lines: &str, body: &[u8]) -> io::Result<()> {
    let head = format!("{first_lines}\r\nContent-Length: {}\r\n\r\n", body.len());
    let whole = [head.as_bytes(), body].concat();
    connection.write_all(&whole).await
}

async fn read_bytes(connection: &mut Connection, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    connection.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_body(connection: &mut Connection) -> io::Result<Vec<u8>> {
    let (mut line, mut length) = (String::new(), 0);
    while connection.read_line(&mut line).await? > "\r\n".len() {
        if let Some(digits) = line.to_lowercase().strip_prefix("content-length:") {
            length = digits.trim().parse().map_err(io::Error::other)?;
        }
        line.clear();
    }
    read_bytes(connection, length).await
}

async fn answer(mut connection: Connection, is_echo: bool) -> io::Result<()> {
    while !connection.fill_buf().await?.is_empty() {
        if is_echo {
            let length = connection.buffer().len();
            let piece = read_bytes(&mut connection, length).await?;
            connection.write_all(&piece).await?;
        } else {
            let body = read_body(&mut connection).await?;
            write_http(&mut connection, "HTTP/1.1 200 OK", &body).await?;
        }
    }
    Ok(())
}

async fn serve(port: u16, is_echo: bool) -> io::Result<()> {
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    write_atomically("server.pid", process::id().to_string().as_bytes())?;
    loop {
        let connection = buffered(listener.accept().await?.0)?;
        tokio::spawn(async move { answer(connection, is_echo).await.expect("a conversation") });
    }
}

async fn converse(port: u16, is_echo: bool, number: u8) -> io::Result<()> {
    let sent = fs::read("sent")?;
    let mut connection = buffered(TcpStream::connect(("127.0.0.1", port)).await?)?;
    let (mut unsent, mut returned) = (&sent[..], Vec::new());
    for power in (0..17).cycle() {
        if unsent.is_empty() {
            break;
        }
        let message;
        (message, unsent) = unsent.split_at(unsent.len().min(1 << power));
        returned.push(if is_echo {
            connection.write_all(message).await?;
            read_bytes(&mut connection, message.len()).await?
        } else {
            let first_lines = "POST / HTTP/1.1\r\nHost: localhost";
            write_http(&mut connection, first_lines, message).await?;
            read_body(&mut connection).await?
        });
    }
    write_atomically(&format!("returned-{number}"), &returned.concat())
}

async fn call(port: u16, is_echo: bool) -> io::Result<()> {
    for conversation in [0, 1, 2].map(|number| tokio::spawn(converse(port, is_echo, number))) {
        conversation.await??;
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let [_, role, protocol, port] = &env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: tokio_mirror server|client echo|http PORT");
    };
    let (port, is_echo) = (port.parse().expect("a port"), protocol == "echo");
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_io()
        .build()?;
    match role.as_str() {
        "server" => runtime.block_on(serve(port, is_echo)),
        _ => runtime.block_on(call(port, is_echo)),
    }
}
