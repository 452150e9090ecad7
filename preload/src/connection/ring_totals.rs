//! What a connection's shared rings have carried, and how that changes the kernel's `TCP_INFO`.
//!
//! A message counts as a segment. For a socket's next program, the totals are attached to its open file.

use std::collections::VecDeque;
use std::os::fd::RawFd;

use rsocket_core::config::stats::diag::TcpInfo;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::link::Link;
use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::sys::label;

/// A sender on a ring writes to TCP this often, so that firewalls and NAT remember the connection.
pub const KEEP_ALIVE_PERIOD: Nanos = SECOND;
/// The totals' place in the socket's [`label`] (data kept with its open file), after a proxy socket's addresses.
const FIRST_SLOT: usize = 16;
/// A reader stops giving credits at about this many unread runs of ring bytes.
const MAX_RUNS: usize = 64;
/// More than a reader with the usual sizes lets be unread on its ring.
const MAX_UNREAD: u64 = 1 << 20;

/// One direction's ring traffic.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Traffic {
    pub bytes: u64,
    messages: u64,
    pub last_time: Nanos,
}

impl Traffic {
    fn add(&mut self, bytes: u64, messages: u32, last_time: Nanos) {
        if bytes > 0 {
            self.bytes += bytes;
            self.messages += u64::from(messages);
            self.last_time = last_time;
        }
    }

    /// The milliseconds since the last data on the ring or on TCP, given those since the last on TCP.
    fn silence(&self, on_tcp: u32, now: Nanos) -> u32 {
        // No honest end uses its ring later than this after its last TCP write.
        let least = on_tcp.saturating_sub((KEEP_ALIVE_PERIOD / MILLISECOND) as u32);
        let on_ring = now.saturating_sub(self.last_time) / MILLISECOND;
        let on_either = on_ring.clamp(least.into(), on_tcp.into()) as u32;
        if self.bytes == 0 { on_tcp } else { on_either }
    }
}

/// Ring bytes that wait for the TCP bytes before them.
#[derive(Clone, Copy, Default)]
pub struct HeldBytes {
    pub unsent: u64,
    pub unacknowledged: u64,
    pub out_of_order: u64,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct RingTotals {
    pub sent: Traffic,
    pub received: Traffic,
}

const _: () = assert!(size_of::<RingTotals>().is_multiple_of(label::WORD));

impl RingTotals {
    pub fn add(&mut self, link: &Link) {
        let (outbound, inbound) = (link.stream.outbound(), link.stream.inbound());
        let departure = link.sender.last_write;
        (self.sent).add(outbound.sent(), outbound.data_messages(), departure);
        let arrival = link.stream.last_arrival();
        (self.received).add(inbound.received(), inbound.data_messages(), arrival);
    }

    pub fn is_empty(&self) -> bool {
        self.sent.bytes == 0 && self.received.bytes == 0
    }

    pub fn attach(&self, fd: RawFd) {
        // Without them, the next program sees the kernel's own counts.
        let _ = label::write(fd, FIRST_SLOT, self.as_bytes());
    }

    pub fn attached_to(fd: RawFd) -> Option<Self> {
        let mut totals = Self::new_zeroed();
        label::read(fd, FIRST_SLOT, totals.as_mut_bytes()).map(|()| totals)
    }

    pub fn add_to(self, info: &mut TcpInfo, waiting: HeldBytes) {
        let Self { sent, mut received } = self;
        if waiting.out_of_order > 0 {
            received.last_time = 0;
        }
        for (count, traffic, waiting) in [
            (&mut info.bytes_sent, sent, waiting.unsent),
            (&mut info.bytes_acknowledged, sent, waiting.unacknowledged),
            (&mut info.bytes_received, received, waiting.out_of_order),
        ] {
            *count = count.wrapping_add(traffic.bytes.saturating_sub(waiting));
        }
        info.not_sent_bytes += waiting.unsent as u32;
        for (count, traffic) in [
            (&mut info.segments_sent, sent),
            (&mut info.data_segments_sent, sent),
            (&mut info.delivered, sent),
            (&mut info.segments_received, received),
            (&mut info.data_segments_received, received),
        ] {
            *count = count.wrapping_add(traffic.messages as u32);
        }

        let now = clock::last_tick();
        info.last_data_received = received.silence(info.last_data_received, now);
        info.last_ack_received = info.last_ack_received.min(info.last_data_received);
        if waiting.unsent == 0 {
            info.last_data_sent = sent.silence(info.last_data_sent, now);
        }
        if waiting.unacknowledged == 0 {
            info.last_ack_received = sent.silence(info.last_ack_received, now);
        }
    }
}

/// The ring bytes from offset `start` on follow `tcp_bytes` bytes of TCP.
#[derive(Clone, Copy, Default)]
struct Run {
    start: u64,
    tcp_bytes: u64,
}

/// What `TCP_INFO` and `SIOCOUTQ` must remember of a connection's rings. Ring bytes count as unsent or
/// unacknowledged while the TCP bytes before them are, since the reader cannot have them any sooner.
#[derive(Default)]
pub struct History {
    /// The traffic of earlier rings, which have gone.
    pub totals: RingTotals,
    earlier_runs: VecDeque<Run>,
    last_run: Run,
    /// Ring bytes that the peer is known to have read.
    pub peer_read: u64,
}

impl History {
    /// Call this after each write to TCP, with the bytes sent so far on the present rings and on TCP.
    #[inline]
    pub fn start_run(&mut self, ring_bytes: u64, tcp_bytes: u64) {
        let start = self.totals.sent.bytes + ring_bytes;
        if start != self.last_run.start {
            if self.earlier_runs.len() == MAX_RUNS {
                self.earlier_runs.pop_front();
            }
            self.earlier_runs.push_back(self.last_run);
        }
        self.last_run = Run { start, tcp_bytes };
    }

    /// Of `sent` ring bytes, those that are unread and come after TCP byte number `tcp_offset`.
    pub fn ring_bytes_after(&self, tcp_offset: u64, sent: u64) -> u64 {
        let mut runs = self.earlier_runs.iter().chain([&self.last_run]);
        let run = runs.find(|run| run.tcp_bytes > tcp_offset);
        let first_unread = run.map_or(sent, |run| run.start.max(self.peer_read));
        sent.saturating_sub(first_unread).min(MAX_UNREAD)
    }
}
