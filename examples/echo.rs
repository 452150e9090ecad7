//! An echo server and its client. Only the `use` line differs from the same program on TCP.
//!
//! ```sh
//! cargo run --example echo -- serve 127.0.0.1:7000
//! echo hello | cargo run --example echo -- call 127.0.0.1:7000
//! ```
#![forbid(unsafe_code)]

use std::net::Shutdown;
use std::{env, io, thread};

use anyhow::{Result, bail};
use rsocket::{Listener as TcpListener, Stream as TcpStream};

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(address),
        [role, address] if role == "call" => call(address),
        _ => bail!("usage: echo serve ADDRESS | echo call ADDRESS"),
    }
}

fn serve(address: &str) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("listening on {}", listener.local_addr()?);
    for stream in listener.incoming() {
        let stream = stream?;
        thread::spawn(move || {
            if let Err(error) = io::copy(&mut &stream, &mut &stream) {
                eprintln!("a connection failed: {error}");
            }
        });
    }
    Ok(())
}

fn call(address: &str) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    let mut writer = stream.try_clone()?;
    let sending = thread::spawn(move || {
        let sent = io::copy(&mut io::stdin(), &mut writer);
        writer.shutdown(Shutdown::Write).and(sent)
    });
    io::copy(&mut stream, &mut io::stdout())?;
    sending.join().expect("the sender does not panic")?;
    Ok(())
}
