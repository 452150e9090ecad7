//! `TCP_INFO`, `SIOCOUTQ` and `SIOCOUTQNSD`, as they would be had ring bytes crossed TCP.
//!
//! Ring bytes share the fate of the TCP bytes before them, since the reader cannot have them any
//! sooner: they are unsent or unacknowledged while those are.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::stats::diag::{self, Info};
use zerocopy::{FromZeros, IntoBytes};

use super::link::Link;
use super::merge::Source;
use super::ring_totals::{Totals, Waiting};
use super::{Path, Socket, State};
use crate::share::relay::Origin;
use crate::share::relay::addresses::{Endpoint, is_proxy};
use crate::sys::{sandbox, tcp};

/// A reader stops giving credits at about this many unread runs.
const MOST_RUNS: usize = 64;
/// More than a reader with the usual sizes lets be unread on its ring.
const MOST_UNREAD: u64 = 1 << 20;

/// The ring bytes from `start` on follow `mark` bytes of TCP.
#[derive(Clone, Copy, Default)]
struct Run {
    start: u64,
    mark: u64,
}

/// What `TCP_INFO` must remember of a connection's rings.
#[derive(Default)]
pub struct History {
    /// Of the rings that are gone.
    totals: Totals,
    runs: VecDeque<Run>,
    last_run: Run,
    /// Ring bytes that the peer is known to have read.
    peer_read: u64,
}

impl History {
    pub fn add(&mut self, link: &Link) {
        self.totals.add(link);
    }
}

/// Corrects what the kernel has just given for `TCP_INFO`, of whatever length. `socket` is `None` for
/// an fd that came from another program.
pub fn correct(fd: RawFd, socket: Option<&Socket>, given: &mut [u8]) {
    let info = match socket {
        _ if given.len() <= std::mem::offset_of!(Info, last_data_sent) => None,
        Some(socket) if !socket.has_upgraded.load(Relaxed) => None,
        Some(socket) if sandbox::is_deadly() => socket.lock().add_totals_to(given),
        Some(socket) => socket.lock().tcp_info().map(|(info, _)| info),
        None if !sandbox::is_deadly() => inherited_info(fd),
        _ => None,
    };
    if let Some(info) = info {
        let len = given.len().min(size_of::<Info>());
        given[..len].copy_from_slice(&info.as_bytes()[..len]);
    }
}

fn inherited_info(fd: RawFd) -> Option<Info> {
    let (totals, mut info) = (Totals::attached_to(fd)?, tcp::info(fd).ok()?);
    if is_proxy(fd) {
        info = behind_proxy(fd, info, tcp::unacknowledged(fd) as u32)?.0;
    }
    totals.add_to(&mut info, Waiting::default());
    Some(info)
}

/// The real socket's information and `SIOCOUTQ`, from the proxy's. `None` unless `fd` is a proxy socket.
fn behind_proxy(fd: RawFd, mut proxy: Info, queued: u32) -> Option<(Info, u32)> {
    let origin = Origin::attached_to(fd)?;
    find_real_socket(fd, origin.cookie, &proxy, queued).or_else(|| {
        origin.add_to(&mut proxy);
        Some((proxy, queued))
    })
}

/// `None` if it has gone, or is in another network namespace. What the proxy holds has yet to be sent.
fn find_real_socket(fd: RawFd, cookie: u64, proxy: &Info, queued: u32) -> Option<(Info, u32)> {
    let (local, peer) = (
        Endpoint::Local.behind_proxy(fd)?,
        Endpoint::Peer.behind_proxy(fd)?,
    );
    let ends = [local, peer].map(|end| (end.ip().to_canonical(), end.port()));
    let real = diag::find(ends, 0)
        .ok()?
        .filter(|real| real.cookie == cookie)?;
    let mut info = real.info?;
    let held = info.without_fin(real.unacknowledged);
    info.not_sent_bytes = info.without_fin(info.not_sent_bytes) + proxy.without_fin(queued);
    info.state = proxy.state;
    Some((info, held + queued))
}

/// Whether a reset of ours has cleared the kernel's counts.
fn is_cleared(info: &Info) -> bool {
    info.state == tcp::CLOSED && info.bytes_sent + info.bytes_received == 0
}

impl Socket {
    /// `SIOCOUTQ`, or `SIOCOUTQNSD` for `unsent`. `None` if the kernel's answer is right.
    pub fn output_queue(&self, unsent: bool) -> Option<u32> {
        let mut state = self.lock();
        if !self.has_upgraded.load(Relaxed) {
            return None;
        }
        let (info, unacknowledged) = state.tcp_info()?;
        Some(if unsent {
            info.not_sent_bytes
        } else {
            unacknowledged
        })
    }
}

impl State {
    /// Call this after each write to TCP has been counted.
    #[inline]
    pub(super) fn start_run(&mut self) {
        let on_link = self.link().map_or(0, |link| link.stream.outbound().sent());
        let history = &mut self.history;
        let start = history.totals.sent.bytes + on_link;
        if start != history.last_run.start {
            if history.runs.len() == MOST_RUNS {
                history.runs.pop_front();
            }
            history.runs.push_back(history.last_run);
        }
        let mark = self.counters.tcp_written;
        history.last_run = Run { start, mark };
    }

    /// Of `sent` ring bytes, those that follow any of the last `queued` bytes given to TCP.
    fn ring_bytes_behind(&mut self, queued: u32, sent: u64) -> u64 {
        let (history, passed) = (
            &mut self.history,
            self.counters.tcp_written.saturating_sub(queued.into()),
        );
        let mut runs = history.runs.iter().chain([&history.last_run]);
        let Some(&Run { start, .. }) = runs.find(|run| run.mark > passed) else {
            return 0;
        };
        // An acknowledgement may be delayed while the reader goes far ahead.
        if let Path::Rings(link) = &mut self.path
            && !link.stream.is_on_nic()
            && let Some(cursor) = link.stream.peer_cursor()
        {
            history.peer_read = history.totals.sent.bytes.saturating_add(cursor.ring);
        }
        (sent.saturating_sub(start.max(history.peer_read))).min(MOST_UNREAD)
    }

    /// Ring bytes that have come ahead of TCP bytes which precede them.
    fn ring_bytes_out_of_order(&mut self) -> u64 {
        let (fd, unread) = (self.fd(), self.unread());
        let queued = if unread > 0 { tcp::queued(fd) } else { 0 };
        let in_order = match &mut self.path {
            Path::Rings(link) => link.stream.lanes().deliverable(queued),
            Path::Draining(leftover) => leftover.with(|rest| rest.lanes().deliverable(queued)),
            _ => 0,
        };
        (unread + queued).saturating_sub(in_order) as u64
    }

    /// The real socket's information and `SIOCOUTQ`.
    fn kernel_tcp_info(&self) -> Option<(Info, u32)> {
        let mut own = tcp::info(self.fd()).ok()?;
        let queued = tcp::unacknowledged(self.fd()) as u32;
        if self.relaying.stand_in.is_some() {
            // If another holder has disconnected it, the totals are another connection's.
            return behind_proxy(self.fd(), own, queued);
        }
        if is_cleared(&own) {
            let held = own.without_fin(queued);
            own.bytes_sent = self.counters.tcp_written.saturating_sub(held.into());
            own.bytes_acknowledged = own.bytes_sent;
            own.bytes_received = self.counters.tcp_read;
        }
        Some((own, queued))
    }

    /// The bytes that all its holders have read from the `real` socket, and written to it.
    pub(super) fn tcp_bytes_moved(&self, real: RawFd) -> (u64, u64) {
        let ask = || {
            let (before, queued, info) = (
                tcp::info(real).ok()?,
                tcp::queued(real),
                tcp::info(real).ok()?,
            );
            let unread = queued as u64 + u64::from(tcp::has_received_fin(real, &info));
            (before.bytes_received == info.bytes_received && !is_cleared(&info))
                .then(|| (info.bytes_received.saturating_sub(unread), info.written()))
        };
        let own = (self.counters.tcp_read, self.counters.tcp_written);
        (0..8).find_map(|_| ask()).unwrap_or(own)
    }

    fn ring_totals(&mut self) -> Option<Totals> {
        let mut totals = self.history.totals;
        self.link().inspect(|link| totals.add(link));
        (!totals.is_empty() && !sandbox::is_deadly()).then_some(totals)
    }

    /// Another program is about to get the socket as `fd`.
    pub(super) fn attach_ring_totals(&mut self, fd: RawFd) {
        self.ring_totals().inspect(|totals| totals.attach(fd));
    }

    /// Corrects the program's own result with no system call.
    fn add_totals_to(&self, given: &[u8]) -> Option<Info> {
        let totals = Some(self.history.totals).filter(|totals| !totals.is_empty())?;
        let (mut info, len) = (Info::new_zeroed(), given.len().min(size_of::<Info>()));
        info.as_mut_bytes()[..len].copy_from_slice(&given[..len]);
        self.relaying
            .origin
            .iter()
            .for_each(|origin| origin.add_to(&mut info));
        totals.add_to(&mut info, Waiting::default());
        Some(info)
    }

    /// With `SIOCOUTQ`. `None` if no byte has been on a ring.
    fn tcp_info(&mut self) -> Option<(Info, u32)> {
        self.consult_if_due();
        self.poll_ring();
        let totals = self.ring_totals()?;
        let ((mut info, queued), sent) = (self.kernel_tcp_info()?, totals.sent.bytes);
        let unacknowledged = self.ring_bytes_behind(info.without_fin(queued), sent);
        let unsent = self.ring_bytes_behind(info.without_fin(info.not_sent_bytes), sent);
        let waiting = Waiting {
            unsent: unsent.min(unacknowledged),
            unacknowledged,
            out_of_order: self.ring_bytes_out_of_order(),
        };
        totals.add_to(&mut info, waiting);
        Some((info, queued + unacknowledged as u32))
    }
}
