//! Making sockets, and changing them.

use libc::{c_int, sockaddr, socklen_t};
use rustix::io::Errno;

use super::addresses::{heeding_ports, port_of, read_address, write_address};
use crate::descriptors;
use crate::runtime::{config, real};
use crate::socket::{Native, reclaim};
use crate::stats::reason::Reason;
use crate::sys::errno::{from_c, to_c};
use crate::sys::{label, sandbox, tcp};

unsafe fn accept_from(
    listener: c_int,
    (address, len): (*mut sockaddr, *mut socklen_t),
    flags: c_int,
    kernel: impl Fn() -> c_int,
) -> c_int {
    to_c(|| {
        if let Some(listener) = descriptors::native_socket(listener) {
            if !address.is_null() && len.is_null() {
                return Err(Errno::FAULT);
            }
            let (fd, peer) = listener.accept(flags)?;
            if !address.is_null() {
                // SAFETY: the program gave this buffer. With a length that cannot be right, it stays empty.
                let _ = unsafe { write_address(peer, address, len) };
            }
            return Ok(fd as usize);
        }
        if reclaim::has_large_rings()
            && let Some(listener) = descriptors::socket(listener)
        {
            reclaim::sweep_if_due();
            listener.await_input(true)?;
        }
        let fd = descriptors::with_room(|| from_c(kernel()))?;
        if !descriptors::is_socket(listener) && config::is_on() && !sandbox::is_deadly() {
            // It was inherited, or is not TCP. Either way it is asked about only once.
            descriptors::track_socket(
                listener,
                if tcp::is_tcp(fd) {
                    Reason::NotBusy
                } else {
                    Reason::NotTcp
                },
            );
        }
        match descriptors::socket(listener).map(|listener| listener.lock().note_accept()) {
            Some(Reason::NotTcp) | None => descriptors::note_other(fd),
            Some(reason) => {
                descriptors::track_socket(fd, reason);
                if let Some(socket) = descriptors::socket(fd) {
                    let mut state = socket.lock();
                    state.was_accepted = true;
                    state.hurry(&socket);
                }
            }
        }
        Ok(fd as usize)
    }) as c_int
}

/// With no address family, it resets the connection and drops what is unread.
unsafe fn connect_to(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
    // SAFETY: the program gave this address.
    unsafe {
        if let Some(socket) = descriptors::native_socket(fd) {
            return to_c(|| match read_address(address, len)? {
                Some(address) => socket.connect(address).map(|()| 0),
                None => socket.lock().disconnect_native().map(|()| 0),
            }) as c_int;
        }
        let (kernel, socket) = (|| real::connect(fd, address, len), descriptors::socket(fd));
        let lengths = size_of::<libc::sa_family_t>()..=size_of::<libc::sockaddr_storage>();
        let disconnects = lengths.contains(&(len as usize))
            && !address.is_null()
            && c_int::from((&raw const (*address).sa_family).read_unaligned()) == libc::AF_UNSPEC;
        if disconnects && !sandbox::is_deadly() {
            // It may go on to other addresses, and counts afresh.
            label::erase(fd);
        }
        to_c(|| match socket {
            Some(socket) if disconnects => socket.disconnect_tcp().map(|()| 0),
            Some(socket) => socket.connect_tcp(|| from_c(kernel())),
            None => from_c(kernel()),
        }) as c_int
    }
}

system_calls! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
        let is_tcp = matches!(family, libc::AF_INET | libc::AF_INET6)
            && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
            && matches!(protocol, 0 | libc::IPPROTO_TCP);
        to_c(|| {
            let fd = descriptors::with_room(|| from_c(real::socket(family, kind, protocol)))?;
            if is_tcp && config::is_native() {
                descriptors::track_native(fd, Native::new(family == libc::AF_INET6));
            } else if is_tcp {
                descriptors::track_socket(fd, Reason::NotBusy);
            } else {
                descriptors::note_other(fd);
            }
            Ok(fd as usize)
        }) as c_int
    }

    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int cancels (true) {
        accept_from(fd, (address, len), 0, || real::accept(fd, address, len))
    }

    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int cancels (true) {
        accept_from(fd, (address, len), flags, || real::accept4(fd, address, len, flags))
    }

    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int cancels (true) {
        heeding_ports(fd, || port_of(address, len).map(Some), || connect_to(fd, address, len))
    }

    fn shutdown(fd: c_int, how: c_int) -> c_int {
        let kernel = || real::shutdown(fd, how);
        let Some(socket) = descriptors::socket(fd) else { return kernel() };
        to_c(|| socket.shutdown(how, || from_c(kernel()))) as c_int
    }
}
