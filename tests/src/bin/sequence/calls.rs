//! The libc calls that only sequences make.
#![allow(unsafe_code)]

use libc::{c_int, iovec, msghdr};
use rsocket_tests::sys::{Errno, Fd, Result};
use std::time::Duration;

fn count(returned: isize) -> Result<usize> {
    returned.try_into().map_err(|_| Errno::current())
}

/// Memory that forked children share. Only one process may run at a time.
pub fn share<T: Copy>(value: T) -> &'static mut T {
    let (access, kind) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_ANONYMOUS,
    );
    // SAFETY: the mapping is new, page-aligned, large enough and never unmapped.
    unsafe {
        let place = libc::mmap(std::ptr::null_mut(), size_of::<T>(), access, kind, -1, 0);
        assert_ne!(place, libc::MAP_FAILED);
        place.cast::<T>().write(value);
        &mut *place.cast()
    }
}

/// Ends the process with `SIGALRM` after `limit`, unless called again. Zero means never.
pub fn watchdog(limit: Duration) {
    // SAFETY: takes no pointers.
    unsafe { libc::alarm(limit.as_secs() as _) };
}

pub fn kill_this_process() {
    // SAFETY: takes no pointers.
    unsafe { libc::raise(libc::SIGKILL) };
}

/// `read` on a descriptor that was inherited.
pub fn read(descriptor: c_int, buffer: &mut [u8]) -> Result<usize> {
    // SAFETY: the pointer and length come from one slice.
    count(unsafe { libc::read(descriptor, buffer.as_mut_ptr().cast(), buffer.len()) })
}

fn with_message(start: *mut u8, length: usize, call: impl FnOnce(&mut msghdr) -> isize) -> isize {
    let mut parts = [(0, length / 2), (length / 2, length)].map(|(from, to)| iovec {
        iov_base: start.wrapping_add(from).cast(),
        iov_len: to - from,
    });
    // SAFETY: integers and null pointers are all valid as zero.
    let mut message: msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len());
    call(&mut message)
}

pub fn sendmsg(socket: &Fd, data: &[u8], flags: c_int) -> Result<usize> {
    // SAFETY: the message describes `data`, which is only read.
    let call = |message: &mut _| unsafe { libc::sendmsg(socket.number(), message, flags) };
    count(with_message(data.as_ptr().cast_mut(), data.len(), call))
}

pub fn recvmsg(socket: &Fd, buffer: &mut [u8], flags: c_int) -> Result<usize> {
    // SAFETY: the message describes `buffer`.
    let call = |message: &mut _| unsafe { libc::recvmsg(socket.number(), message, flags) };
    count(with_message(buffer.as_mut_ptr(), buffer.len(), call))
}

pub fn set_option(socket: &Fd, (level, number): (c_int, c_int), value: &[u8]) -> Result<()> {
    let (start, length) = (value.as_ptr().cast(), value.len() as _);
    // SAFETY: the pointer and length come from one slice.
    let returned = unsafe { libc::setsockopt(socket.number(), level, number, start, length) };
    count(returned as isize).map(drop)
}

pub fn get_option(socket: &Fd, (level, number): (c_int, c_int), room: usize) -> Result<Vec<u8>> {
    // `SO_GET_FILTER` takes the length for a count of eight-byte instructions.
    let (mut value, mut length) = (vec![0; 8 * room + 8], room as _);
    let start = value.as_mut_ptr().cast();
    // SAFETY: the buffer is longer than `length`, and any pointer in it is null.
    let returned = unsafe { libc::getsockopt(socket.number(), level, number, start, &mut length) };
    value.truncate(length as usize);
    count(returned as isize).map(|_| value)
}

/// The kernel's state of the connection: the first byte of `TCP_INFO`.
pub fn tcp_state(socket: &Fd) -> u8 {
    let first_word = socket.getsockopt(libc::IPPROTO_TCP, libc::TCP_INFO);
    first_word.expect("TCP_INFO").to_ne_bytes()[0]
}

pub fn unacknowledged(socket: &Fd) -> c_int {
    let mut bytes: c_int = 0;
    // SAFETY: the request writes one `int`.
    let returned = unsafe { libc::ioctl(socket.number(), libc::TIOCOUTQ, &mut bytes) };
    assert_eq!(returned, 0, "SIOCOUTQ");
    bytes
}

/// A stdio stream with no buffer, so that it takes no more bytes than it is asked for.
pub struct Unbuffered(*mut libc::FILE);

impl Unbuffered {
    pub fn open(socket: Fd) -> Self {
        // SAFETY: the mode is a C string, and the stream takes over the descriptor.
        let stream = unsafe { libc::fdopen(socket.leak(), c"r".as_ptr()) };
        assert!(!stream.is_null(), "fdopen");
        // SAFETY: the stream is open and unused.
        unsafe { libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0) };
        Self(stream)
    }

    pub fn fread(&self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: the stream is open, and the pointer and length come from one slice.
        unsafe {
            libc::clearerr(self.0);
            match libc::fread(buffer.as_mut_ptr().cast(), 1, buffer.len(), self.0) {
                0 if libc::ferror(self.0) != 0 => Err(Errno::current()),
                length => Ok(length),
            }
        }
    }
}

impl Drop for Unbuffered {
    fn drop(&mut self) {
        // SAFETY: the stream is open, and never used again.
        unsafe { libc::fclose(self.0) };
    }
}
