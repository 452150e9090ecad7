//! The `in-place` transport: the Rust API's calls that save a copy. The sender copies each block
//! into the peer's ring, and the receiver reads from the ring only the stamps (see `pattern`).

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use rsocket::{Stream, View};

use super::connection::{Connection, StreamUsage, read_message};
use super::pattern::{STAMP_BYTES, STAMP_SPACING};

pub struct InPlace(Stream);

impl Read for InPlace {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}

impl Write for InPlace {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = self.0.reserve(bytes.len())?;
        let len = room.view().len();
        room.view().write_at(0, &bytes[..len]);
        room.commit(len).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Connection for InPlace {
    fn listen(address: SocketAddr) -> io::Result<(impl Fn() -> io::Result<Self>, u16)> {
        let (accept, port) = Stream::listen(address)?;
        Ok((move || accept().map(Self), port))
    }

    fn connect(server: SocketAddr) -> io::Result<Self> {
        Stream::connect(server).map(Self)
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.0.finish_sending()
    }

    fn usage(&self) -> Option<StreamUsage> {
        self.0.usage()
    }

    fn receive_block(&mut self, block: &mut [u8], stamps_suffice: bool) -> Result<bool> {
        if !stamps_suffice {
            return read_message(self, block);
        }
        let mut done = 0;
        while done < block.len() {
            let Some(received) = self.0.borrow_received().context("cannot receive")? else {
                ensure!(done == 0, "the stream ended inside a block");
                return Ok(false);
            };
            let len = received.view().len().min(block.len() - done);
            copy_stamps(received.view().slice(..len), block, done);
            received.consume(len);
            done += len;
        }
        Ok(true)
    }
}

/// Copies the stamps in `part`, which holds the bytes of `block` from `start` on, into `block`.
fn copy_stamps(part: View<'_>, block: &mut [u8], start: usize) {
    let end = start + part.len();
    for page in (start - start % STAMP_SPACING..end).step_by(STAMP_SPACING) {
        let stamp = page.max(start)..end.min(page + STAMP_BYTES);
        if !stamp.is_empty() {
            part.read_at(stamp.start - start, &mut block[stamp]);
        }
    }
}
