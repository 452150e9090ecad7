//! The calls that make, name, connect and close rsockets. Each rsocket's fd is a *placeholder*: a TCP
//! socket that never connects, and reserves the number.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use libc::{c_int, sockaddr, socklen_t};
use rsocket_core::config::settings::Level;
use rsocket_core::engine::api::{SocketHandle, SocketState, WaitLimit};
use rsocket_core::engine::native::{Attempt, Error, Result, UnreadBytes, parse_shutdown};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::address::{read_address, write_address};
use crate::arguments::OutParameter;
use crate::boundary::{call, waiting_call};
use crate::options;
use crate::settings::{default_options, log};
use crate::table::{self, Object, Rsocket, with_socket};

fn new_placeholder(family: AddressFamily, flags: SocketFlags) -> Result<OwnedFd> {
    let placeholder = rustix::net::socket_with(family, SocketType::STREAM, flags, None);
    Ok(placeholder?)
}

fn check_kind(kind: c_int, protocol: c_int) -> Result<()> {
    match (kind, protocol) {
        (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Ok(()),
        (libc::SOCK_STREAM, _) => Err(Errno::PROTONOSUPPORT.into()),
        (libc::SOCK_DGRAM | libc::SOCK_RAW | libc::SOCK_RDM | libc::SOCK_SEQPACKET, _) => {
            let cause = "only SOCK_STREAM is offered";
            Err(Error::caused(Errno::SOCKTNOSUPPORT, cause))
        }
        _ => Err(Errno::INVAL.into()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    call("rsocket", || {
        let flags = kind & (libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let family = match domain {
            libc::AF_INET | libc::AF_INET6 => AddressFamily::from_raw(domain as _),
            _ => return Err(Errno::AFNOSUPPORT.into()),
        };
        check_kind(kind & !flags, protocol)?;
        let mut options = default_options()?;
        let placeholder = new_placeholder(family, SocketFlags::from_bits_retain(flags as u32))?;
        options.is_ipv6 = domain == libc::AF_INET6;
        options.is_nonblocking = flags & libc::SOCK_NONBLOCK != 0;
        options.id.is_ipv6_only = options.is_ipv6 && sockopt::ipv6_v6only(&placeholder)?;
        table::add_socket(placeholder, SocketHandle::new(options)?, family)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rbind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    let bind = |socket: &Rsocket| {
        // SAFETY: the caller's promise.
        let address = unsafe { read_address(socket.family, address, length) }?;
        socket.handle.lock()?.bind(address)
    };
    call("rbind", || with_socket(fd, bind).map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn rlisten(fd: c_int, backlog: c_int) -> c_int {
    let listen = |socket: &Rsocket| socket.handle.lock()?.listen(backlog);
    call("rlisten", || with_socket(fd, listen).map(|()| 0))
}

/// The placeholder comes first, so that a lack of descriptors leaves the client in the backlog.
fn try_accept(state: &mut SocketState, family: AddressFamily) -> Attempt<(OwnedFd, SocketHandle)> {
    if state.is_listening() && state.readiness(PollFlags::IN).is_empty() {
        return Attempt::Blocked;
    }
    Attempt::Done(new_placeholder(family, SocketFlags::empty()))
        .and_then(|placeholder| state.try_accept().map(|handle| (placeholder, handle)))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn raccept(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
    let accept = |listener: &Rsocket| {
        // SAFETY: the caller's promise.
        let answer = unsafe { OutParameter::if_wanted(peer.cast(), len) }?;
        let family = listener.family;
        let attempt = |state: &mut SocketState| try_accept(state, family);
        let (placeholder, handle) =
            (listener.handle).retry(PollFlags::IN, &mut WaitLimit::SocketDefault, attempt)?;
        options::inherit_options(listener, &handle, placeholder.as_fd())?;
        if let Some(answer) = answer {
            let state = handle.lock()?;
            let peer = state.first_peer_address().unwrap_or(state.wildcard());
            write_address(peer, answer);
        }
        table::add_socket(placeholder, handle, family)
    };
    waiting_call("raccept", || with_socket(fd, accept))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rconnect(fd: c_int, to: *const sockaddr, len: socklen_t) -> c_int {
    let connect = |socket: &Rsocket| {
        // SAFETY: the caller's promise.
        let address = unsafe { read_address(socket.family, to, len) }?;
        socket.handle.connect(address, WaitLimit::SocketDefault)
    };
    waiting_call("rconnect", || with_socket(fd, connect).map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn rshutdown(fd: c_int, how: c_int) -> c_int {
    let shut_down = |socket: &Rsocket| socket.handle.lock()?.shutdown(parse_shutdown(how)?);
    call("rshutdown", || with_socket(fd, shut_down).map(|()| 0))
}

fn log_traffic(socket: &SocketHandle) -> Option<()> {
    let state = socket.lock().ok()?;
    let (peer, provider) = (state.first_peer_address()?, state.provider());
    let counters = state.counters;
    drop(state);
    let message = format_args!(
        "closing the connection with {peer} over {provider}: {} bytes sent, {} received, {} written to mappings",
        counters.bytes_written, counters.bytes_read, counters.mapped_bytes_written
    );
    log(Level::Info, message);
    Some(())
}

#[unsafe(no_mangle)]
extern "C" fn rclose(fd: c_int) -> c_int {
    call("rclose", || {
        let found = table::remove(fd).ok_or(Errno::BADF)?;
        // SAFETY: the table owned the fd, and has given it to this thread alone.
        let placeholder = unsafe { OwnedFd::from_raw_fd(fd) };
        // Closed by the system call itself, since libc's `close` may be hooked.
        drop(rsocket_sys::Descriptor::transient(placeholder));
        if let Some(Object::Socket(socket)) = found.object() {
            log_traffic(&socket.handle);
            let waits_for_nic = true;
            socket.handle.close(UnreadBytes::Ignore, waits_for_nic);
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int {
    let tell = |Rsocket { handle, .. }: &Rsocket| {
        let address = handle.lock()?.local_address();
        // SAFETY: the caller's promise.
        write_address(address, unsafe { OutParameter::new(name.cast(), length) }?);
        Ok(0)
    };
    call("rgetsockname", || with_socket(fd, tell))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int {
    let tell = |Rsocket { handle, .. }: &Rsocket| {
        let address = handle.lock()?.peer_address()?;
        // SAFETY: the caller's promise.
        write_address(address, unsafe { OutParameter::new(name.cast(), length) }?);
        Ok(0)
    };
    call("rgetpeername", || with_socket(fd, tell))
}
