//! Copies a file, with a progress bar. The kernel reads it straight into the stream's memory at one
//! end, and writes it straight out at the other.
//!
//! ```sh
//! cargo run --example copy -- receive 127.0.0.1:7000 copy.iso
//! cargo run --example copy -- send 127.0.0.1:7000 original.iso
//! ```
#![forbid(unsafe_code)]

use std::env;
use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rsocket::{Listener, Stream};

fn main() -> Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address, path] if role == "send" => send(address, path),
        [role, address, path] if role == "receive" => receive(address, path),
        _ => bail!("usage: copy send ADDRESS FILE | copy receive ADDRESS NEW_FILE"),
    }
}

fn send(address: &str, path: &str) -> Result<()> {
    let file = File::open(path).with_context(|| format!("cannot open {path}"))?;
    let size = file.metadata()?.len();
    let mut stream = Stream::connect(address)?;
    stream.write_all(&size.to_be_bytes())?;

    let bar = progress_bar(size)?;
    loop {
        let room = stream.reserve(usize::MAX)?;
        let len = room.view().read_from(&file)?;
        if len == 0 {
            break;
        }
        room.commit(len)?;
        bar.inc(len as u64);
    }
    stream.shutdown(Shutdown::Write)?;
    stream
        .read_exact(&mut [0])
        .context("the receiver did not confirm")?;
    bar.finish();
    println!("sent {size} bytes over {}", stream.provider());
    Ok(())
}

fn receive(address: &str, path: &str) -> Result<()> {
    let listener = Listener::bind(address)?;
    let file = File::create_new(path).with_context(|| format!("cannot create {path}"))?;
    println!("listening on {}", listener.local_addr()?);
    let (mut stream, _) = listener.accept()?;
    let mut size = [0; 8];
    stream.read_exact(&mut size)?;
    let size = u64::from_be_bytes(size);

    let bar = progress_bar(size)?;
    while let Some(received) = stream.borrow_received()? {
        let len = received.view().write_to(&file)?;
        received.consume(len);
        bar.inc(len as u64);
    }
    ensure!(
        bar.position() == size,
        "{} of {size} bytes came",
        bar.position()
    );
    bar.finish();
    Ok(stream.write_all(&[1])?)
}

fn progress_bar(size: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    Ok(ProgressBar::new(size).with_style(style))
}
