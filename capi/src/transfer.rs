//! The calls that send and receive on an rsocket, with the flags and errors of Linux's TCP.

use std::io::IoSliceMut;

use libc::{c_int, iovec, msghdr, sockaddr, socklen_t};
use rsocket_core::engine::api::{ReceiveOptions, WaitLimit};
use rsocket_core::engine::native::{Error, Result};
use rsocket_core::protocol::Gather;
use rustix::io::Errno;

use crate::address::write_address;
use crate::arguments::{OutParameter, items, items_mut, sources, targets};
use crate::boundary::waiting_call;
use crate::table::{Rsocket, with_socket};

#[inline]
pub fn wait_limit(flags: c_int) -> WaitLimit {
    match flags & libc::MSG_DONTWAIT {
        0 => WaitLimit::SocketDefault,
        _ => WaitLimit::NO_WAIT,
    }
}

#[inline]
fn transfer(name: &str, fd: c_int, work: impl FnOnce(&Rsocket) -> Result<usize>) -> isize {
    waiting_call(name, || Ok(with_socket(fd, work)? as isize))
}

#[inline]
fn send(socket: &Rsocket, data: Gather<'_>, flags: c_int) -> Result<usize> {
    if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) != 0 {
        let cause = "MSG_OOB and MSG_FASTOPEN are not offered";
        return Err(Error::caused(Errno::OPNOTSUPP, cause));
    }
    socket.handle.send(data, wait_limit(flags))
}

/// # Safety
/// `bytes` is null, or valid for `len`.
#[inline]
unsafe fn send_one(name: &str, fd: c_int, bytes: *const u8, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    let data = unsafe { items(bytes, len) }.map(Gather::new);
    transfer(name, fd, |socket| send(socket, data?, flags))
}

#[inline]
fn receive_options(flags: c_int) -> Result<ReceiveOptions> {
    // There is never a queued error, or urgent data.
    match flags & (libc::MSG_ERRQUEUE | libc::MSG_OOB) {
        0 => Ok(ReceiveOptions {
            peeks: flags & libc::MSG_PEEK != 0,
            waits_for_all: flags & libc::MSG_WAITALL != 0,
            limit: wait_limit(flags),
        }),
        libc::MSG_OOB => Err(Errno::INVAL.into()),
        _ => Err(Errno::AGAIN.into()),
    }
}

#[inline]
fn receive(socket: &Rsocket, parts: &mut [IoSliceMut<'_>], flags: c_int) -> Result<usize> {
    if flags & libc::MSG_TRUNC != 0 {
        let room = parts.iter().map(|part| part.len()).sum();
        return socket.handle.discard(room, receive_options(flags)?);
    }
    socket.handle.receive(parts, receive_options(flags)?)
}

/// # Safety
/// `bytes` is null, or valid for `len`.
#[inline]
unsafe fn receive_one(socket: &Rsocket, bytes: *mut u8, len: usize, flags: c_int) -> Result<usize> {
    if flags & libc::MSG_TRUNC != 0 {
        return socket.handle.discard(len, receive_options(flags)?);
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { items_mut(bytes, len) }?;
    receive(socket, &mut [IoSliceMut::new(bytes)], flags)
}

fn check_part_count(message: &msghdr) -> Result<()> {
    match message.msg_iovlen > libc::UIO_MAXIOV as _ {
        true => Err(Errno::MSGSIZE.into()),
        false => Ok(()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsend(fd: c_int, bytes: *const u8, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    unsafe { send_one("rsend", fd, bytes, len, flags) }
}

/// As on TCP, the address is ignored.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsendto(
    fd: c_int,
    bytes: *const u8,
    len: usize,
    flags: c_int,
    _address: *const sockaddr,
    _length: socklen_t,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe { send_one("rsendto", fd, bytes, len, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rsendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    transfer("rsendmsg", fd, |socket| {
        // SAFETY: the caller's promise.
        let message = unsafe { message.as_ref() }.ok_or(Errno::FAULT)?;
        check_part_count(message)?;
        if !message.msg_control.is_null() && message.msg_controllen > 0 {
            let cause = "control messages are not offered";
            return Err(Error::caused(Errno::OPNOTSUPP, cause));
        }
        // SAFETY: the caller's promise.
        let parts = unsafe { sources(message.msg_iov, message.msg_iovlen as _) }?;
        send(socket, Gather::vectored(&parts), flags)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rwrite(fd: c_int, bytes: *const u8, len: usize) -> isize {
    // SAFETY: the caller's promise.
    unsafe { send_one("rwrite", fd, bytes, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rwritev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
    transfer("rwritev", fd, |socket| {
        // SAFETY: the caller's promise.
        let parts = unsafe { sources(parts, count as usize) }?;
        send(socket, Gather::vectored(&parts), 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecv(fd: c_int, bytes: *mut u8, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    transfer("rrecv", fd, |socket| unsafe {
        receive_one(socket, bytes, len, flags)
    })
}

/// As in librdmacm, the address is the peer's. TCP gives none.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecvfrom(
    fd: c_int,
    bytes: *mut u8,
    len: usize,
    flags: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> isize {
    transfer("rrecvfrom", fd, |socket| {
        // SAFETY: the caller's promise.
        let answer = unsafe { OutParameter::if_wanted(address.cast(), length) }?;
        // SAFETY: the caller's promise.
        let received = unsafe { receive_one(socket, bytes, len, flags) }?;
        if let Some(answer) = answer {
            match socket.handle.lock()?.first_peer_address() {
                Some(peer) => write_address(peer, answer),
                None => answer.write(&[]),
            }
        }
        Ok(received)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rrecvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    transfer("rrecvmsg", fd, |socket| {
        // SAFETY: the caller's promise.
        let message = unsafe { message.as_mut() }.ok_or(Errno::FAULT)?;
        check_part_count(message)?;
        // SAFETY: the caller's promise.
        let mut parts = unsafe { targets(message.msg_iov, message.msg_iovlen as _) }?;
        let received = receive(socket, &mut parts, flags)?;
        (message.msg_controllen, message.msg_flags) = (0, 0);
        if !message.msg_name.is_null() {
            message.msg_namelen = 0;
        }
        Ok(received)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rread(fd: c_int, bytes: *mut u8, len: usize) -> isize {
    // SAFETY: the caller's promise.
    transfer("rread", fd, |socket| unsafe {
        receive_one(socket, bytes, len, 0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rreadv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
    transfer("rreadv", fd, |socket| {
        // SAFETY: the caller's promise.
        receive(socket, &mut unsafe { targets(parts, count as usize) }?, 0)
    })
}
