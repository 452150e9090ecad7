//! How a connection ends: `shutdown`, the last `close`, a disconnect, and the process's exit.
//!
//! On a NIC, TCP's FIN could overtake bytes that are still on their way to the peer's ring. There
//! these calls return at once, and the service thread sends the FIN when those bytes are acknowledged.

use libc::c_int;
use rsocket_core::config::stats::Counts;
use rustix::event::PollFlags;
use rustix::io::Result;
use rustix::net::Shutdown;

use super::host::Host;
use super::kernel_socket::KernelSocket;
use super::machines::{Life, Owner};
use super::request::Syscall;
use super::search::Search;
use super::state::{Connection, Counters, Ending, Path};
use crate::runtime::clock::{Nanos, SECOND};
use crate::stats::reason::Reason;
use crate::sys::tcp::{NO_LINGER, RESET_ON_CLOSE};

/// The program's `shutdown`. `kernel` makes its own system call.
pub fn shutdown<H: Host>(
    connection: &mut Connection<H>,
    how: c_int,
    kernel: impl Syscall,
) -> Result<usize> {
    match how {
        libc::SHUT_WR => {
            // The message comes first, so that the peer does not take our FIN for a death.
            if let Some(link) = connection.link_mut() {
                link.stream.shutdown();
            }
            connection.poll_ring();
            connection.ending.is_write_shut = true;
        }
        libc::SHUT_RD | libc::SHUT_RDWR => {
            connection.ending.is_read_shut = true;
            connection.start_fall_back(Reason::ShutForReading);
        }
        _ => {}
    }
    rsocket_sys::fault_point!("shutdown.announced");
    let is_deferred = defer_shutdown(connection, how);
    let done = if is_deferred { Ok(0) } else { kernel() };
    rsocket_sys::fault_point!("shutdown.done");
    connection.invalidate_kernel_state();
    if done.is_ok() {
        connection.raise_edge_if_unread();
    }
    done
}

/// Takes over a `shutdown` whose FIN could overtake the ring. Returns false if the kernel can have the call.
fn defer_shutdown<H: Host>(connection: &mut Connection<H>, how: c_int) -> bool {
    let Some(link) = connection.link_mut() else {
        return false;
    };
    link.shutdown.is_read_shut |= matches!(how, libc::SHUT_RD | libc::SHUT_RDWR);
    if !matches!(how, libc::SHUT_WR | libc::SHUT_RDWR)
        || link.stream.is_control_acked()
        || !connection.is_connected()
    {
        return false;
    }
    if how == libc::SHUT_RDWR {
        connection.host.socket().shutdown(Shutdown::Read);
    }
    if let Some(link) = connection.link_mut() {
        link.shutdown.fin_owed_since.get_or_insert_with(H::now);
    }
    connection.host.wake_service();
    connection.host.notify_sets(PollFlags::OUT);
    true
}

/// The program is closing the socket's last fd. `is_fd_valid` is false if it has done so unseen.
pub fn close<H: Host>(connection: &mut Connection<H>, is_fd_valid: bool) {
    if !connection.life.is_closed() {
        connection.log_ending("closed");
        end_stats(connection);
    }
    let is_leaving = is_fd_valid && connection.start_leaving();
    let is_in_use = is_leaving || is_fd_valid && connection.calls.waiters > 0;
    if !is_in_use || !connection.host.open_keepalive_fd() {
        return finish_close(connection);
    }
    connection.life = Life::ClosedInUse { linger_until: None };
    if !is_leaving {
        // Leaving the rings wakes the waiters, which go on with the new fd.
        return connection.leave_rings();
    }
    let socket = connection.host.socket();
    let linger = socket.linger();
    let linger_until = linger_time(linger).map(|time| H::now() + time);
    connection.life = Life::ClosedInUse { linger_until };
    // Linux sends FIN unless bytes are unread now, and the reset for any that come later follows it.
    let has_unread = connection.unread() > 0 || socket.queued() > 0;
    let sends_fin = connection.calls.waiters == 0 && !has_unread && linger != RESET_ON_CLOSE;
    if let Some(link) = connection.link_mut().filter(|_| sends_fin) {
        link.shutdown.fin_owed_since.get_or_insert_with(H::now);
    }
    let doorbell = connection.doorbell();
    connection.host.delete_registrations(doorbell);
}

/// How long this value of `SO_LINGER` has the last `close` wait, if at all.
pub fn linger_time([is_on, seconds]: [i32; 2]) -> Option<Nanos> {
    (is_on != 0 && seconds != 0).then(|| Nanos::from(seconds as u32) * SECOND)
}

/// Drops all that a closed connection has, but for any keep-alive fd.
pub fn finish_close<H: Host>(connection: &mut Connection<H>) {
    if connection.has_rings() {
        connection.drop_rings(false);
        rsocket_sys::fault_point!("close.rings_dropped");
    }
    (connection.path, connection.life) = (Path::Tcp(Search::new::<H>(0)), Life::Closed);
}

/// Records that the `close` has waited as long as `SO_LINGER` asks.
pub fn stop_lingering<H: Host>(connection: &mut Connection<H>) {
    if let Life::ClosedInUse { linger_until } = &mut connection.life {
        *linger_until = None;
    }
}

/// Whether the program has closed the socket, and nothing else needs it any more.
pub fn is_unused<H: Host>(connection: &Connection<H>) -> bool {
    connection.life == Life::ClosedInUse { linger_until: None }
        && connection.calls.waiters == 0
        && !connection.is_on_nic()
}

/// Lets the kernel close a socket that [`is_unused`].
pub fn close_if_unused<H: Host>(connection: &mut Connection<H>) {
    if is_unused(connection) {
        finish_close(connection);
        connection.host.close_keepalive_fd();
    }
}

/// As [`close_if_unused`], for a caller that must not linger: the program's `close` has done any waiting.
pub fn close_now_if_unused<H: Host>(connection: &mut Connection<H>) {
    let socket = connection.host.socket();
    if is_unused(connection) && linger_time(socket.linger()).is_some() {
        socket.swap_linger(NO_LINGER);
    }
    close_if_unused(connection);
}

/// Stops the rings as `close` would, so that the peer need not find out that we have gone. Other
/// threads and later destructors may go on reading, so no byte is dropped.
pub fn prepare_to_exit<H: Host>(connection: &mut Connection<H>) {
    if connection.has_rings() {
        connection.log_ending("open at exit");
    }
    end_stats(connection);
    if connection.link_mut().is_some_and(|link| !link.stop()) {
        connection.drop_rings(true);
    }
    if connection.is_searching_through_nic() {
        connection.leave_rings();
    }
    if connection.life == Life::Open {
        connection.life = Life::Exiting;
    }
    connection.reset_on_close_if_unread();
    rsocket_sys::fault_point!("exit.prepared");
}

/// Frees the connection's statistics record, or completes it for `rsocket run --summary`.
pub fn end_stats<H: Host>(connection: &mut Connection<H>) {
    let mut on_tcp = Counts::default();
    if connection.stats.is_for_summary() && connection.owner.proxy().is_none() {
        // The kernel has counted the calls that we did not see, too.
        on_tcp = connection.stats.kernel_counts(connection.host.fd());
        if connection.stats.has_seen_no_calls() && on_tcp.tcp_sent > 0 {
            connection.set_fallback_reason(Reason::UnseenCalls);
        }
        if on_tcp.on_tcp() > 0 {
            connection.start_stats();
        }
    }
    let counts = connection.counts().max_each(on_tcp);
    connection.stats.end(counts);
}

/// Whether a connection that the socket has used is over. It makes no system call for an unused socket.
pub fn has_died<H: Host>(connection: &Connection<H>) -> bool {
    let bytes = connection.counters.tcp_read + connection.counters.tcp_written;
    (connection.addresses.is_some() || bytes > 0) && connection.host.socket().addresses().is_none()
}

/// Forgets the connection, since its socket may make another, which must get nothing of the first.
pub fn disconnect<H: Host>(connection: &mut Connection<H>) {
    // Other holders keep their own state, and a proxy socket has another connection behind it.
    connection.fall_back(match connection.owner {
        Owner::Sole => Reason::Interrupted("disconnected it"),
        _ => Reason::DISCONNECT,
    });
    if connection.owner.proxy().is_some() {
        connection.owner = Owner::Shared;
    }
    connection.discard_unread();
    (connection.addresses, connection.was_accepted) = (None, false);
    (connection.history, connection.ending) = (Default::default(), Ending::default());
    // Kernels differ in whether a disconnect clears their counts.
    connection.counters = Counters::default();
    connection.counters.invalidate();
    if !connection.can_never_upgrade()
        && let Path::Tcp(search) = &mut connection.path
        && !search.is_active()
    {
        *search = Search::new::<H>(0);
        connection.resume_search();
    }
}
