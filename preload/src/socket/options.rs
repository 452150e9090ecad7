//! Socket options: those that the rings can live with, and those that we must obey ourselves.

use std::os::fd::RawFd;

use libc::c_int;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Result;
use rustix::net::sockopt::{Timeout, socket_timeout};

use super::{Socket, State};
use crate::reason::Reason;
use crate::runtime::clock::Deadline;
use crate::sys::{self, borrow, has_flag, tcp};

/// The kernel's values, kept while the connection is on its rings and so has no other holder.
#[derive(Default)]
pub struct Cache {
    nonblocking: Option<bool>,
    receive_timeout: Option<Deadline>,
    send_timeout: Option<Deadline>,
}

/// Options that do not change what a read or write does, or that we obey. Any other hands back.
fn is_harmless(level: c_int, name: c_int) -> bool {
    use libc::*;
    let names: &[c_int] = match level {
        SOL_SOCKET => &[
            SO_BINDTODEVICE,
            SO_BINDTOIFINDEX,
            SO_BROADCAST,
            SO_BUSY_POLL,
            SO_DEBUG,
            SO_DONTROUTE,
            SO_INCOMING_CPU,
            SO_KEEPALIVE,
            SO_LINGER,
            SO_MARK,
            SO_OOBINLINE,
            SO_PRIORITY,
            SO_RCVBUF,
            SO_RCVBUFFORCE,
            SO_RCVTIMEO,
            SO_REUSEADDR,
            SO_REUSEPORT,
            SO_SNDBUF,
            SO_SNDBUFFORCE,
            SO_SNDTIMEO,
            SO_ATTACH_REUSEPORT_CBPF,
            SO_ATTACH_REUSEPORT_EBPF,
        ],
        IPPROTO_TCP => &[
            TCP_CONGESTION,
            TCP_CORK,
            TCP_DEFER_ACCEPT,
            TCP_FASTOPEN,
            TCP_KEEPCNT,
            TCP_KEEPIDLE,
            TCP_KEEPINTVL,
            TCP_LINGER2,
            TCP_MAXSEG,
            TCP_NODELAY,
            TCP_NOTSENT_LOWAT,
            TCP_QUICKACK,
            TCP_SYNCNT,
            TCP_THIN_LINEAR_TIMEOUTS,
            TCP_USER_TIMEOUT,
            TCP_WINDOW_CLAMP,
        ],
        IPPROTO_IP => &[
            IP_BIND_ADDRESS_NO_PORT,
            IP_FREEBIND,
            IP_MTU_DISCOVER,
            IP_RECVTOS,
            IP_RECVTTL,
            IP_TOS,
            IP_TTL,
        ],
        IPPROTO_IPV6 => &[
            IPV6_FREEBIND,
            IPV6_MTU_DISCOVER,
            IPV6_RECVHOPLIMIT,
            IPV6_RECVTCLASS,
            IPV6_TCLASS,
            IPV6_UNICAST_HOPS,
            IPV6_V6ONLY,
        ],
        _ => &[],
    };
    names.contains(&name)
}

/// What may have been set before we saw the socket, or on the listener that it came from.
pub fn check(fd: RawFd) -> std::result::Result<(), Reason> {
    if !tcp::is_tcp(fd) {
        return Err(Reason::NotTcp);
    }
    if tcp::low_water_mark(fd) > 1 {
        return Err(Reason::LowWaterMark);
    }
    if has_flag(fd, OFlags::ASYNC) {
        return Err(Reason::Feature("signal-driven I/O"));
    }
    Ok(())
}

fn timeout(fd: RawFd, direction: Timeout) -> Deadline {
    Deadline::from_duration(socket_timeout(borrow(fd), direction).ok().flatten())
}

impl Socket {
    pub fn set_option(
        &self,
        level: c_int,
        name: c_int,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        // The lock keeps the rings from being used between the change and our answer to it.
        let mut state = self.lock();
        let done = kernel()?;
        if (level, name) == (libc::SOL_SOCKET, libc::SO_RCVLOWAT) {
            match check(state.fd()) {
                // The mark holds nobody back once reading is shut down.
                Err(_) if state.reason == Reason::ShutForReading => {}
                // Only the kernel can hold a reader to the mark, so it must have every unread byte.
                Err(reason) => {
                    state.leave_hooks(reason);
                    state.relaying.note_low_water_mark();
                }
                Ok(()) if state.reason == Reason::LowWaterMark => state.search_again(),
                Ok(()) => {}
            }
        } else if (level, name) == (libc::SOL_SOCKET, libc::SO_LINGER)
            && state.own_linger().is_some()
        {
            state.reset_on_close_if_unread();
        } else if !is_harmless(level, name) {
            state.hand_back(Reason::Option { level, name });
        }
        state.forget_options();
        Ok(done)
    }

    /// Changes the file's flags.
    pub fn set_flags(
        &self,
        is_async: bool,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let mut state = self.lock();
        if is_async {
            state.hand_back(Reason::Feature("signal-driven I/O"));
        }
        state.forget_options();
        kernel()
    }

    /// Before `SO_ERROR` is read: a peer that died with ring bytes unread has yet to cause its reset.
    pub fn update_error(&self) {
        let mut state = self.lock();
        if state.link().is_some() {
            state.consult();
        }
    }

    /// Whether an error is pending, for a call that must not take it by the way.
    pub fn has_error(&self) -> bool {
        let mut state = self.lock();
        state.consult_if_due();
        !self.is_native && !state.is_quiet() && state.consult().contains(PollFlags::ERR)
    }

    pub fn shutdown(&self, how: c_int, kernel: impl FnOnce() -> Result<usize>) -> Result<usize> {
        let mut state = self.lock();
        if self.is_native {
            return state.shut_native_down(how).map(|()| 0);
        }
        match how {
            libc::SHUT_WR => {
                // The message comes first, so that the peer does not take our FIN for a death.
                if let Some(link) = state.link() {
                    link.stream.shutdown();
                    link.let_land();
                }
                state.poll_ring();
                state.write_shut = true;
            }
            libc::SHUT_RD | libc::SHUT_RDWR => state.hand_back(Reason::ShutForReading),
            _ => {}
        }
        rsocket_verbs::fault_point!("shutdown.announced");
        let done = kernel();
        rsocket_verbs::fault_point!("shutdown.done");
        state.expect_news();
        done
    }
}

impl State {
    fn forget_options(&mut self) {
        if let Some(link) = self.any_link() {
            link.options = Cache::default();
        }
    }

    #[inline]
    pub(super) fn is_nonblocking(&mut self) -> bool {
        let fd = self.fd();
        let ask = || sys::is_nonblocking(fd);
        self.any_link().map_or_else(ask, |link| {
            *link.options.nonblocking.get_or_insert_with(ask)
        })
    }

    pub(super) fn receive_timeout(&mut self) -> Deadline {
        let fd = self.fd();
        let ask = || timeout(fd, Timeout::Recv);
        self.any_link().map_or_else(ask, |link| {
            *link.options.receive_timeout.get_or_insert_with(ask)
        })
    }

    pub(super) fn send_timeout(&mut self) -> Deadline {
        let fd = self.fd();
        let ask = || timeout(fd, Timeout::Send);
        self.any_link().map_or_else(ask, |link| {
            *link.options.send_timeout.get_or_insert_with(ask)
        })
    }
}
