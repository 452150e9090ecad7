//! Writes commands to the kernel, which answers through a pointer inside them.
#![allow(unsafe_code)]

use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Result, retry_on_intr, write};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::Header;

/// The header and the longest command.
const LONGEST: usize = 304;

pub fn open() -> Result<Descriptor> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::open(c"/dev/infiniband/rdma_cm", flags, Mode::empty()).map(Descriptor::transient)
}

/// For a command that has no answer.
pub fn tell<C: IntoBytes + Immutable>(file: &Descriptor, code: u32, command: C) -> Result<()> {
    send(file, code, command, 0)
}

/// `command` is given the address for the answer, and must name no other for the kernel to write.
pub fn ask<C: IntoBytes + Immutable, A: FromBytes>(
    file: &Descriptor,
    code: u32,
    command: impl FnOnce(u64) -> C,
) -> Result<A> {
    let mut answer = A::new_zeroed();
    let place = &raw mut answer;
    let command = command(place.expose_provenance() as u64);
    send(file, code, command, size_of::<A>())?;
    // SAFETY: `place` points to `answer`, for which any bytes are valid. The read is volatile
    // because rustix tells the compiler that `write` changes no memory.
    Ok(unsafe { place.read_volatile() })
}

fn send<C: IntoBytes + Immutable>(
    file: &Descriptor,
    code: u32,
    command: C,
    answer_bytes: usize,
) -> Result<()> {
    const { assert!(size_of::<Header>() + size_of::<C>() <= LONGEST) };
    let header = Header {
        cmd: code,
        r#in: size_of::<C>() as u16,
        out: answer_bytes as u16,
    };
    let mut space = [0; LONGEST];
    let message = &mut space[..size_of::<Header>() + size_of::<C>()];
    let (head, body) = message.split_at_mut(size_of::<Header>());
    head.copy_from_slice(header.as_bytes());
    body.copy_from_slice(command.as_bytes());
    retry_on_intr(|| write(file, message)).map(drop)
}
