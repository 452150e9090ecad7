//! The program's calls on a socket in native mode: its buffers, flags, time-outs and signals, around
//! the state machine of [`rsocket_core::engine::native`].

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::c_int;
use rsocket_core::engine::native::{Attempt, NativeSocket, Options, SEND_ROOM, parse_shutdown};
use rsocket_core::engine::wait::event_fd::EventFd;
use rsocket_core::protocol::Geometry;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::Timeout;

use super::blocking::{Spin, broken_pipe, time_left};
use super::sleeper::sleep_on;
use crate::connection::{
    HARMLESS_SEND_FLAGS, LONGEST_CALL, OptionCache, PIECE, ReceiveRequest, SendRequest,
    is_next_message_readable, partial,
};
use crate::fd::private;
use crate::registry::native::NativeState;
use crate::registry::{LockedSocket, NativeModeSocket, SocketRef, nic_service};
use crate::runtime::clock::{Deadline, Nanos};
use crate::runtime::config;
use crate::runtime::signals::SignalGuard;
use crate::stats::reason::Reason;
use crate::sys;

/// A new socket, for which `fd` stands.
pub fn open(fd: RawFd, is_ipv6: bool) -> NativeModeSocket {
    let options = Options {
        is_ipv6,
        params: Geometry::NATIVE.into(),
        ..Options::new(config::settings().providers)
    };
    NativeModeSocket::new(fd, NativeSocket::new(options), nic_service::start_task)
}

fn check_family(socket: &NativeSocket, address: SocketAddr) -> Result<()> {
    match (socket.options.is_ipv6, address) {
        (true, SocketAddr::V4(_)) => Err(Errno::INVAL),
        (false, SocketAddr::V6(_)) => Err(Errno::AFNOSUPPORT),
        _ => Ok(()),
    }
}

fn timeout(native: &mut NativeState, direction: Timeout) -> Deadline {
    native.with_options(|options, fd| options.timeout(fd, direction))
}

/// Readies an idle socket to become an ordinary TCP one, if `RSOCKET_PORTS` leaves out the server's
/// port that it is about to have: `port`, or else its own. Returns its fds and the reason, if so.
pub fn leave_for_tcp(
    socket: &NativeModeSocket,
    port: Option<u16>,
) -> Result<Option<(Vec<RawFd>, Reason)>> {
    let mut native = socket.lock();
    let local = native.socket.local_address();
    let checked = Reason::check_port(port.unwrap_or(local.port()));
    let (true, Err(reason)) = (native.socket.is_idle(), checked) else {
        return Ok(None);
    };
    if local.port() != 0 {
        rustix::net::bind(sys::borrow(native.file.fd()), &local)?;
    }
    for mut entry in native.file.registrations.drain(..) {
        entry.restore();
        entry.unpark();
    }
    Ok(Some((native.file.fds.clone(), reason)))
}

pub fn bind(native: &mut NativeState, address: SocketAddr) -> Result<()> {
    native.call(|native| {
        check_family(&native.socket, address)?;
        native.read_options();
        native.socket.bind(address)
    })
}

pub fn listen(native: &mut NativeState, backlog: c_int) -> Result<()> {
    native.call(|native| {
        if native.socket.is_idle() {
            (native.event_fd, native.port_claim) = (Some(EventFd::new()?), Default::default());
        }
        native.read_options();
        native.socket.listen(backlog)
    })
}

pub(super) fn shutdown(native: &mut NativeState, how: c_int) -> Result<()> {
    let how = parse_shutdown(how)?;
    native.call(|native| native.shutdown(how))
}

/// Does what `connect` with `AF_UNSPEC` does.
pub fn disconnect(native: &mut NativeState) -> Result<()> {
    native.call(|native| {
        native.fork = None;
        native.socket.disconnect();
        Ok(())
    })
}

pub fn peer_address(native: &mut NativeState) -> Result<SocketAddr> {
    native.call(|native| native.socket.peer_address())
}

/// The value of a `SOL_SOCKET` option that the kernel's idle socket would get wrong.
pub(super) fn option(native: &mut NativeState, name: c_int) -> Option<c_int> {
    native.update(|NativeState { socket, .. }| match name {
        libc::SO_ACCEPTCONN => Some(socket.is_listening().into()),
        libc::SO_ERROR => {
            Some((socket.take_error()).map_or(0, |error| error.errno().raw_os_error()))
        }
        _ => None,
    })
}

pub fn connect(socket: &NativeModeSocket, to: SocketAddr) -> Result<()> {
    let (signal_guard, mut native) = (SignalGuard::new(), socket.lock());
    let is_first = native.call(|native| {
        check_family(&native.socket, to)?;
        if native.socket.is_idle() {
            native.event_fd = Some(EventFd::new()?);
            native.read_options();
        }
        native.socket.start_connect(to)
    })?;
    let under_way = if is_first {
        Errno::INPROGRESS
    } else {
        Errno::ALREADY
    };
    let is_nonblocking = native.with_options(OptionCache::is_nonblocking);
    let mut deadline = timeout(&mut native, Timeout::Send);
    drop(native);
    if is_first && is_nonblocking {
        return Err(under_way);
    }
    loop {
        let attempt = (socket.lock()).call(|native| Ok(native.socket.try_finish_connect()))?;
        if let Attempt::Done(result) = attempt {
            return result.map_err(|error| error.errno());
        }
        let timeout = match time_left(&signal_guard, &mut deadline, 0) {
            _ if is_nonblocking => return Err(under_way),
            Err(Errno::AGAIN) => return Err(under_way),
            other => other?,
        };
        sleep_until(socket, &signal_guard, PollFlags::OUT, timeout, None);
    }
}

/// `new_fd` makes the idle socket that will stand for the connection, given whether that is IPv6.
/// Returns that fd, the connection and its peer's address.
pub fn accept(
    listener: &NativeModeSocket,
    new_fd: impl Fn(bool) -> Result<RawFd>,
) -> Result<(RawFd, NativeModeSocket, SocketAddr)> {
    let (signal_guard, mut deadline) = (SignalGuard::new(), None);
    loop {
        let mut native = listener.lock();
        if !native.call(|native| Ok(native.socket.is_listening()))? {
            return Err(Errno::INVAL);
        } else if !native.readiness().is_empty() {
            let is_ipv6 = native.socket.options.is_ipv6;
            drop(native);
            // The fd comes first, so that a lack of fds leaves the client in the backlog.
            let (fd, mut native) = (new_fd(is_ipv6)?, listener.lock());
            if let Attempt::Done(Ok(socket)) = native.update(|native| native.socket.try_accept()) {
                sys::socket_options::copy_options(native.file.fd(), fd);
                let peer = socket.first_peer_address().unwrap_or(socket.wildcard());
                let socket = NativeModeSocket::new(fd, socket, nic_service::start_task);
                return Ok((fd, socket, peer));
            }
            // Another thread has taken the connection.
            private::close_orphan(fd);
        } else if native.with_options(OptionCache::is_nonblocking) {
            return Err(Errno::AGAIN);
        } else {
            let deadline = deadline.get_or_insert_with(|| timeout(&mut native, Timeout::Recv));
            drop(native);
            let timeout = time_left(&signal_guard, deadline, 0)?;
            sleep_until(listener, &signal_guard, PollFlags::IN, timeout, None);
        }
    }
}

pub(super) fn receive(
    socket: &NativeModeSocket,
    request: &mut ReceiveRequest<'_>,
    flags: c_int,
) -> Result<usize> {
    let (signal_guard, room) = (SignalGuard::new(), request.into.room());
    retry(socket, &signal_guard, PollFlags::IN, flags, 0, |native| {
        request.enough = (request.enough).max(native.socket.options.low_water.min(room));
        native.copy_available(request);
        let attempt = match request.result() {
            Some(result) => Attempt::Done(result.map_err(Into::into)),
            None if !native.socket.is_input_over() => Attempt::Blocked,
            None if request.got > 0 => Attempt::Done(Ok(request.got)),
            None => native.update(|native| native.socket.take_end_of_input()),
        };
        (attempt, request.got)
    })
}

/// Returns the call's total, with what it had sent before.
pub(super) fn send(
    socket: &NativeModeSocket,
    signal_guard: &SignalGuard,
    request: SendRequest<'_>,
) -> Result<usize> {
    let (mut data, flags, mut sent) = (request.data, request.flags, request.sent);
    if flags & !HARMLESS_SEND_FLAGS != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    let result = retry(socket, signal_guard, SEND_ROOM, flags, sent, |native| {
        let attempt = native.update(|NativeState { socket, .. }| {
            let attempt = socket.try_send_checked(&mut data, is_next_message_readable);
            socket.keep_reset(&attempt, sent);
            attempt
        });
        let attempt = attempt.and_then(|len| {
            sent += len;
            match data.is_empty() || sent >= LONGEST_CALL - 2 * PIECE {
                true => Attempt::Done(Ok(sent)),
                false => Attempt::Blocked,
            }
        });
        (attempt, sent)
    });
    match result {
        Err(Errno::PIPE) => broken_pipe(flags),
        other => other,
    }
}

/// Keeps a connection open if another thread closes it under a read or a write. Drop it with the socket unlocked.
struct BlockedCall<'a>(&'a NativeModeSocket);

impl<'a> BlockedCall<'a> {
    fn new(socket: &'a NativeModeSocket) -> Self {
        socket.lock().blocked_calls += 1;
        Self(socket)
    }
}

impl Drop for BlockedCall<'_> {
    fn drop(&mut self) {
        let mut native = self.0.lock();
        native.blocked_calls -= 1;
        native.close_if_unused();
    }
}

/// Repeats a read or a write until it is over, and waits for `interest` in between. `attempt` also
/// gives the bytes that the call has moved so far.
#[inline]
fn retry(
    socket: &NativeModeSocket,
    signal_guard: &SignalGuard,
    interest: PollFlags,
    flags: c_int,
    mut moved: usize,
    mut attempt: impl FnMut(&mut NativeState) -> (Attempt<usize>, usize),
) -> Result<usize> {
    // What a peek has seen keeps the socket readable, so a read waits for more to come, or for the end.
    let (direction, events) = match interest {
        PollFlags::IN => (Timeout::Recv, PollFlags::RDHUP),
        _ => (Timeout::Send, interest),
    };
    let (mut spin, mut deadline, mut blocked_call) = (Spin::new(), None, None);
    loop {
        let mut native = socket.lock();
        if native.file.fds.is_empty() && blocked_call.is_none() {
            return partial(moved, Errno::BADF);
        }
        let (outcome, total) = attempt(&mut native);
        let has_moved = std::mem::replace(&mut moved, total) < total;
        if let Attempt::Done(result) = outcome {
            spin.record_success();
            return (result.inspect_err(|_| native.note_failed_call()))
                .or_else(|error| partial(moved, error.errno()));
        } else if has_moved {
            std::mem::replace(&mut spin, Spin::new()).record_success();
            continue;
        } else if flags & libc::MSG_DONTWAIT != 0
            || native.with_options(OptionCache::is_nonblocking)
        {
            return partial(moved, Errno::AGAIN);
        }
        let deadline = deadline.get_or_insert_with(|| timeout(&mut native, direction));
        let seen = (interest == PollFlags::IN).then(|| native.ring_received());
        drop(native);
        match time_left(signal_guard, deadline, moved) {
            Err(errno) => return partial(moved, errno),
            Ok(_) if spin.spin_once() => {}
            Ok(timeout) => {
                blocked_call.get_or_insert_with(|| BlockedCall::new(socket));
                sleep_until(socket, signal_guard, events, timeout, seen);
            }
        }
    }
}

/// Sleeps unless the socket has one of `events` already, or other ring bytes than `seen` have arrived.
/// It may wake for no reason.
fn sleep_until(
    socket: &NativeModeSocket,
    signal_guard: &SignalGuard,
    events: PollFlags,
    timeout: Option<Nanos>,
    seen: Option<u64>,
) {
    // Arming has polled the socket.
    let is_ready = |locked: &mut LockedSocket<'_>| {
        let LockedSocket::Native(native) = locked else {
            return true;
        };
        (native.socket.events()).intersects(events | PollFlags::HUP | PollFlags::ERR)
            || seen.is_some_and(|seen| native.ring_received() != seen)
    };
    let socket = SocketRef::Native(socket);
    sleep_on(socket, signal_guard, events, timeout, is_ready);
}
