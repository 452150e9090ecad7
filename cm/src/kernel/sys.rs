//! The unsafe part of the kernel back end: writing commands to `/dev/infiniband/rdma_cm`, which
//! responds through a pointer inside them, and converting `sockaddr`s.
#![allow(unsafe_code)]

use std::net::SocketAddr;

use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Result, retry_on_intr, write};
use rustix::net::SocketAddrAny;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{Header, Storage};

/// The header and the longest command.
const LONGEST: usize = 304;

/// Plain bytes that the kernel reads.
pub trait Command: IntoBytes + Immutable {}
impl<T: IntoBytes + Immutable> Command for T {}

pub fn open() -> Result<Descriptor> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::open(c"/dev/infiniband/rdma_cm", flags, Mode::empty()).map(Descriptor::transient)
}

/// Sends a command and returns its response. `command` is given the address for the response, and
/// must name no other for the kernel to write.
pub fn send_query<C: Command, A: FromBytes>(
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

/// Sends a command, whose response has `answer_bytes`.
pub fn send<C: Command>(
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

/// Returns `address` as a `sockaddr_storage`, with the size of its family's `sockaddr`.
pub fn pack_address(address: SocketAddr) -> (Storage, u16) {
    let (any, mut storage) = (SocketAddrAny::from(address), [0; size_of::<Storage>()]);
    let len = any.addr_len() as usize;
    // SAFETY: the first `addr_len` bytes of a `SocketAddrAny` are initialised.
    let bytes = unsafe { std::slice::from_raw_parts(any.as_ptr().cast(), len) };
    storage[..len].copy_from_slice(bytes);
    (storage, len as u16)
}

/// `None` for a family other than IPv4 and IPv6.
pub fn unpack_address(storage: Storage) -> Option<SocketAddr> {
    // SAFETY: all the bytes are initialised, and they are copied with no need for alignment.
    let any = unsafe { SocketAddrAny::read(storage.as_ptr().cast(), storage.len() as u32) };
    any.try_into().ok()
}

#[test]
fn addresses_have_the_kernels_layout() {
    let [v4, v6] = ["192.0.2.1:258", "[fe80::1%7]:258"].map(|text| text.parse().unwrap());
    let ((four, four_len), (six, six_len)) = (pack_address(v4), pack_address(v6));
    assert_eq!((&four[2..8], four_len), (&[1, 2, 192, 0, 2, 1][..], 16));
    assert_eq!((&six[24..28], six_len), (&7u32.to_ne_bytes()[..], 28));
    let unpacked = [four, six, [0; 128]].map(unpack_address);
    assert_eq!(unpacked, [Some(v4), Some(v6), None]);
}
