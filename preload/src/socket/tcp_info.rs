//! `TCP_INFO`, `SIOCOUTQ` and `SIOCOUTQNSD`, as they would be had ring bytes crossed TCP.
//!
//! A message counts as a segment. Ring bytes share the fate of the TCP bytes before them, since
//! the reader cannot have them any sooner: they are unsent or unacknowledged while those are.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use rsocket::status::diag::{self, Info};
use zerocopy::IntoBytes;

use super::link::Link;
use super::merge::Source;
use super::{Path, Socket, State, keep_alive};
use crate::runtime::clock::{self, MILLISECOND, Nanos};
use crate::sys::{sandbox, tcp};

/// A reader stops giving credits at about this many unread runs.
const MOST_RUNS: usize = 64;
/// More than a reader with the usual sizes lets be unread on its ring.
const MOST_UNREAD: u64 = 1 << 20;

/// One direction's ring traffic.
#[derive(Clone, Copy, Default)]
struct Traffic {
    bytes: u64,
    messages: u32,
    last_time: Nanos,
}

impl Traffic {
    fn add(&mut self, bytes: u64, messages: u32, last_time: Nanos) {
        if bytes > 0 {
            self.bytes += bytes;
            self.messages = self.messages.wrapping_add(messages);
            self.last_time = last_time;
        }
    }

    /// Takes the kernel's milliseconds since the like crossed TCP.
    fn silence(&self, on_tcp: u32, now: Nanos) -> u32 {
        // No honest end uses its ring later than this after its last TCP write.
        let least = on_tcp.saturating_sub((keep_alive::PERIOD / MILLISECOND) as u32);
        match self.bytes {
            0 => on_tcp,
            _ => (now.saturating_sub(self.last_time) / MILLISECOND)
                .clamp(least.into(), on_tcp.into()) as u32,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Totals {
    sent: Traffic,
    received: Traffic,
}

impl Totals {
    fn add(&mut self, link: &Link) {
        let (outbound, inbound) = (link.stream.outbound(), link.stream.inbound());
        (self.sent).add(outbound.sent(), outbound.data_messages(), link.written);
        let arrival = link.stream.last_arrival();
        (self.received).add(inbound.received(), inbound.data_messages(), arrival);
    }
}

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

impl Socket {
    /// Corrects what the kernel has just given for `TCP_INFO`, of whatever length.
    pub fn correct_tcp_info(&self, given: &mut [u8]) {
        if given.len() > std::mem::offset_of!(Info, last_data_sent)
            && self.has_upgraded.load(Relaxed)
            && let Some((info, _)) = self.lock().tcp_info()
        {
            let len = given.len().min(size_of::<Info>());
            given[..len].copy_from_slice(&info.as_bytes()[..len]);
        }
    }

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
            && !link.stream.is_on_card()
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

    /// The real socket's information and `SIOCOUTQ`. What a proxy socket holds has yet to be sent.
    fn kernel_tcp_info(&self) -> Option<(Info, u32)> {
        let mut own = tcp::info(self.fd()).ok()?;
        let queued = tcp::unacknowledged(self.fd()) as u32;
        let (held, addresses) = (
            own.without_fin(queued),
            self.addresses.filter(|_| self.relaying.stand_in.is_some()),
        );
        let real = addresses.and_then(|(local, peer)| {
            let ends = [local, peer].map(|end| (end.ip().to_canonical(), end.port()));
            let real = diag::find(ends, 0).ok()?.filter(|real| real.ends == ends)?;
            Some((real.info?, real.unacknowledged))
        });
        if let Some((mut real, real_queued)) = real {
            let real_held = real.without_fin(real_queued);
            real.not_sent_bytes = real.without_fin(real.not_sent_bytes) + held;
            real.state = own.state;
            return Some((real, real_held + queued));
        }
        // The real socket has gone, or a reset of ours has cleared its counts.
        if addresses.is_some()
            || own.state == tcp::CLOSED && own.bytes_sent + own.bytes_received == 0
        {
            own.bytes_sent = self.counters.tcp_written.saturating_sub(held.into());
            own.bytes_acknowledged = own.bytes_sent;
            own.bytes_received = self.counters.tcp_read;
        }
        Some((own, queued))
    }

    /// With `SIOCOUTQ`. `None` if no byte has been on a ring.
    fn tcp_info(&mut self) -> Option<(Info, u32)> {
        self.consult_if_due();
        self.poll_ring();
        let mut totals = self.history.totals;
        self.link().inspect(|link| totals.add(link));
        let Totals { sent, mut received } = totals;
        if sent.bytes + received.bytes == 0 || sandbox::is_deadly() {
            return None;
        }
        let (mut info, queued) = self.kernel_tcp_info()?;
        let unacknowledged = self.ring_bytes_behind(info.without_fin(queued), sent.bytes);
        let unsent = self.ring_bytes_behind(info.without_fin(info.not_sent_bytes), sent.bytes);
        let unsent = unsent.min(unacknowledged);
        let out_of_order = self.ring_bytes_out_of_order();
        if out_of_order > 0 {
            received.last_time = 0;
        }

        info.bytes_sent += sent.bytes - unsent;
        info.bytes_acknowledged += sent.bytes - unacknowledged;
        info.bytes_received += received.bytes.saturating_sub(out_of_order);
        info.not_sent_bytes += unsent as u32;
        for (count, traffic) in [
            (&mut info.segments_sent, sent),
            (&mut info.data_segments_sent, sent),
            (&mut info.delivered, sent),
            (&mut info.segments_received, received),
            (&mut info.data_segments_received, received),
        ] {
            *count = count.wrapping_add(traffic.messages);
        }

        let now = clock::last_tick();
        info.last_data_received = received.silence(info.last_data_received, now);
        info.last_ack_received = info.last_ack_received.min(info.last_data_received);
        if unsent == 0 {
            info.last_data_sent = sent.silence(info.last_data_sent, now);
        }
        if unacknowledged == 0 {
            info.last_ack_received = sent.silence(info.last_ack_received, now);
        }
        Some((info, queued + unacknowledged as u32))
    }
}
