//! The non-blocking calls of a program on a [`Connection`], as the `socket` layer makes them.

use std::io::IoSlice;

use rsocket_core::protocol::Gather;
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};

use super::fake_host::FakeHost;
use crate::connection::state::Path;
use crate::connection::{
    Connection, Host, KernelSocket, ReceiveRequest, Scatter, SendRequest, SendStart, WhenFull,
    partial, sharing,
};
use crate::stats::reason::Reason;

pub type Holder = Connection<FakeHost>;

pub fn open(side: usize) -> Holder {
    let host = FakeHost {
        side,
        has_claimed_waits: false,
        has_adopted_registrations: false,
    };
    let mut connection = Connection::new(host, Reason::NotBusy);
    connection.was_accepted = side == 1;
    connection
}

pub fn send(connection: &mut Holder, bytes: &[u8]) -> Result<usize> {
    if connection.try_send_fast(bytes) {
        return Ok(bytes.len());
    }
    let mut data = Gather::new(bytes);
    match connection.start_send(&mut data, false) {
        SendStart::Sent(sent) => Ok(sent),
        SendStart::Shut => Err(Errno::PIPE),
        SendStart::InKernel => {
            connection.begin_kernel_write()?;
            let result = connection
                .host
                .socket()
                .send(&[IoSlice::new(bytes)], SendFlags::empty());
            connection.calls.kernel_writers -= 1;
            connection.count_tcp_written(result);
            result
        }
        SendStart::InSteps => send_in_steps(connection, SendRequest::new(data, 0, 0)),
    }
}

fn send_in_steps(connection: &mut Holder, mut request: SendRequest<'_>) -> Result<usize> {
    loop {
        match connection.send_to_ring(&mut request) {
            Ok(_) if request.data.is_empty() => return Ok(request.sent),
            Ok(1..) => continue,
            Ok(0) => {}
            Err(errno) => return partial(request.sent, errno),
        }
        match connection.handle_full_ring(&mut request, true) {
            WhenFull::Return(result) => return result,
            WhenFull::Retry => {}
            WhenFull::WaitForRing | WhenFull::WaitForTcp => {
                panic!("a non-blocking write would wait")
            }
        }
    }
}

pub fn receive(connection: &mut Holder, into: &mut [u8], peeks: bool) -> Result<usize> {
    if !peeks && let got @ 1.. = connection.try_receive_fast(into) {
        return Ok(got);
    }
    connection.advance_upgrade();
    let flags = if peeks {
        RecvFlags::PEEK
    } else {
        RecvFlags::empty()
    };
    if !connection.reads_ring() {
        let result = connection.host.socket().receive(into, flags);
        return connection.finish_kernel_read(result, peeks);
    }
    let mut request = ReceiveRequest::new(Scatter::new(into), flags.bits() as i32);
    let result = connection.try_receive(&mut request);
    result.unwrap_or_else(|| partial(request.got, Errno::AGAIN))
}

/// Returns the child's copy of the connection.
pub fn fork(parent: &mut Holder) -> Holder {
    sharing::prepare_to_fork(parent);
    sharing::share(parent);
    let mut child = open(parent.host.side);
    (child.host, child.owner, child.policy) = (parent.host.clone(), parent.owner, parent.policy);
    child.counters.tcp_read = parent.counters.tcp_read;
    child.counters.tcp_written = parent.counters.tcp_written;
    child.ending.is_write_shut = parent.ending.is_write_shut;
    match &parent.path {
        Path::Tcp(search) => assert!(
            !search.is_active(),
            "a child would inherit the search's fds"
        ),
        Path::Draining(leftover) => child.path = Path::Draining(leftover.clone()),
        Path::Rings(_) | Path::Leaving(..) => panic!("a child would inherit the rings"),
    }
    sharing::leave_parent(&mut child);
    child
}
