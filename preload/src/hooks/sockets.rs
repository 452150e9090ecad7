//! `socket`, `accept`, `connect` and `shutdown`. A new TCP socket is tracked from here on, so that it can
//! move to rings later. In native mode it is a *native* socket, which has no TCP connection behind it.

use libc::{c_int, sockaddr, socklen_t};
use rustix::io::Errno;

use super::addresses::{AddressBuffer, port_of, read_address, with_port, write_address};
use crate::budget;
use crate::lifecycle::{fd_room, fds};
use crate::registry::{Socket, table};
use crate::runtime::{config, real, sandbox};
use crate::socket::{control, native, sweep};
use crate::stats::reason::Reason;
use crate::sys::errno::{self, from_c, to_c};
use crate::sys::{label, tcp};

unsafe fn accept_from(
    listener: c_int,
    (address, len): AddressBuffer,
    flags: c_int,
    kernel: impl Fn() -> c_int,
) -> c_int {
    let accept_native = |listener: &_| {
        if flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != 0 {
            return Err(Errno::INVAL);
        } else if !address.is_null() && len.is_null() {
            return Err(Errno::FAULT);
        }
        let new_fd = |is_ipv6| fd_room::with_room(|| tcp::new_socket(is_ipv6, flags));
        let (fd, socket, peer) = native::accept(listener, new_fd)?;
        fds::track_native(fd, socket);
        if !address.is_null() {
            // SAFETY: the program gave this buffer. With a length that cannot be right, it stays empty.
            let _ = unsafe { write_address(peer, (address, len)) };
        }
        Ok(fd as usize)
    };
    to_c(|| {
        if let Some(result) = table::with_native(listener, accept_native) {
            return result;
        }
        // Another thread may close the listener's fd, and reuse it, while the kernel's `accept` waits.
        let known = table::listener(listener);
        if budget::has_large_rings() && known.is_some() {
            sweep::sweep_if_due();
            sweep::await_input(listener, true)?;
        }
        let fd = fd_room::with_room(|| from_c(kernel()))?;
        let listener = known.or_else(|| fds::track_listener(listener, || tcp::is_tcp(fd)));
        match listener.map(|listener| listener.lock().note_accept()) {
            Some(Reason::NotTcp) | None => fds::note_other(fd),
            Some(reason) => {
                fds::track_tcp(fd, reason);
                if let Some(socket) = table::socket(fd)
                    && let Some(socket) = socket.tcp()
                {
                    let mut connection = socket.lock();
                    connection.was_accepted = true;
                    connection.upgrade_if_eager();
                }
            }
        }
        Ok(fd as usize)
    }) as c_int
}

/// Runs `connect`. An `AF_UNSPEC` address resets the connection and drops what is unread.
unsafe fn connect_to(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
    // SAFETY: the program gave this address.
    unsafe {
        let kernel = || from_c(real::connect(fd, address, len));
        let socket = table::socket(fd);
        let lengths = size_of::<libc::sa_family_t>()..=size_of::<libc::sockaddr_storage>();
        let disconnects = lengths.contains(&(len as usize))
            && !address.is_null()
            && c_int::from((&raw const (*address).sa_family).read_unaligned()) == libc::AF_UNSPEC;
        if disconnects && !sandbox::has_kill_filter() {
            // The socket may connect elsewhere next, and its byte counts start again.
            errno::kept(|| label::erase(fd));
        }
        to_c(|| match socket.as_deref() {
            Some(Socket::Native(socket)) => match read_address(address, len)? {
                Some(address) => native::connect(socket, address).map(|()| 0),
                None => native::disconnect(&mut socket.lock()).map(|()| 0),
            },
            Some(Socket::Tcp(socket)) if disconnects => control::disconnect(socket).map(|()| 0),
            Some(Socket::Tcp(socket)) => control::connect(socket, kernel),
            None => {
                let result = kernel();
                // Only a listener that has stopped listening gets this far. It stays on TCP, since we
                // have no record of its epoll registrations.
                if let Ok(_) | Err(Errno::INPROGRESS | Errno::INTR) = result
                    && let Some(listener) = table::listener(fd)
                {
                    let copies = listener.lock().fds.clone();
                    fds::retrack_as_tcp(&copies, Reason::DISCONNECT);
                }
                result
            }
        }) as c_int
    }
}

system_calls!(
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
        let is_tcp = matches!(family, libc::AF_INET | libc::AF_INET6)
            && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
            && matches!(protocol, 0 | libc::IPPROTO_TCP);
        to_c(|| {
            let fd = fd_room::with_room(|| from_c(forward!()))?;
            if is_tcp && config::is_native() {
                fds::track_native(fd, native::open(fd, family == libc::AF_INET6));
            } else if is_tcp {
                fds::track_tcp(fd, Reason::NotBusy);
            } else {
                fds::note_other(fd);
            }
            Ok(fd as usize)
        }) as c_int
    }

    #[hook(cancels(true))]
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
        accept_from(fd, (address, len), 0, || forward!())
    }

    #[hook(cancels(true))]
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int {
        accept_from(fd, (address, len), flags, || forward!())
    }

    #[hook(cancels(true))]
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        let port = || port_of(address, len).map(Some);
        with_port(fd, port, || connect_to(fd, address, len))
    }

    fn shutdown(fd: c_int, how: c_int) -> c_int {
        let Some(socket) = table::socket(fd) else {
            return forward!();
        };
        to_c(|| control::shutdown(&socket, how, || from_c(forward!()))) as c_int
    }
);
