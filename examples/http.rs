//! An HTTP server on hyper, and a client for it.
//!
//! ```sh
//! cargo run --example http -- serve 127.0.0.1:8000
//! cargo run --example http -- get 127.0.0.1:8000 /world
//! RSOCKET_MODE=native rsocket run -- curl http://127.0.0.1:8000/world
//! ```
#![forbid(unsafe_code)]

use std::env;
use std::io::{self, Write};

use anyhow::{Result, bail};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::TokioIo;
use rsocket::tokio::{Listener, Stream};

#[tokio::main]
async fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(address).await,
        [role, address, path] if role == "get" => get(address, path).await,
        _ => bail!("usage: http serve ADDRESS | http get ADDRESS PATH"),
    }
}

async fn serve(address: &str) -> Result<()> {
    let listener = Listener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let (stream, peer) = listener.accept().await?;
        tokio::spawn(async move {
            let http = server::conn::http1::Builder::new();
            let served = http.serve_connection(TokioIo::new(stream), service_fn(greet));
            if let Err(error) = served.await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

async fn greet(request: Request<Incoming>) -> Result<Response<String>> {
    let name = request.uri().path().trim_start_matches('/');
    Ok(Response::new(format!("hello, {name}\n")))
}

async fn get(address: &str, path: &str) -> Result<()> {
    let stream = TokioIo::new(Stream::connect(address).await?);
    let (mut sender, connection) = client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let request = Request::get(path)
        .header("host", address)
        .body(String::new())?;
    let body = sender.send_request(request).await?.collect().await?;
    Ok(io::stdout().write_all(&body.to_bytes())?)
}
