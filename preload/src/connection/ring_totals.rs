//! What a connection's rings have carried, and how that changes the kernel's `TCP_INFO`.
//!
//! A message counts as a segment. For a socket's next program, the totals are attached to its open file.

use std::os::fd::RawFd;

use rsocket_core::config::stats::diag::TcpInfo;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::link::Link;
use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::sys::label;

/// A sender on a ring writes to TCP this often, so that firewalls and NAT remember the connection.
pub const KEEP_ALIVE_PERIOD: Nanos = SECOND;
/// The totals' place in the socket's [`label`], after a proxy socket's addresses.
const FIRST_SLOT: usize = 16;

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

    /// The milliseconds since the last data on either lane, given those since the last on TCP.
    fn silence(&self, on_tcp: u32, now: Nanos) -> u32 {
        // No honest end uses its ring later than this after its last TCP write.
        let least = on_tcp.saturating_sub((KEEP_ALIVE_PERIOD / MILLISECOND) as u32);
        match self.bytes {
            0 => on_tcp,
            _ => (now.saturating_sub(self.last_time) / MILLISECOND)
                .clamp(least.into(), on_tcp.into()) as u32,
        }
    }
}

/// Ring bytes that wait for the TCP bytes before them.
#[derive(Clone, Copy, Default)]
pub struct Waiting {
    pub unsent: u64,
    pub unacknowledged: u64,
    pub out_of_order: u64,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Totals {
    pub sent: Traffic,
    pub received: Traffic,
}

const _: () = assert!(size_of::<Totals>().is_multiple_of(label::WORD));

impl Totals {
    pub fn add(&mut self, link: &Link) {
        let (outbound, inbound) = (link.stream.outbound(), link.stream.inbound());
        (self.sent).add(
            outbound.sent(),
            outbound.data_messages(),
            link.sender.last_write,
        );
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

    pub fn add_to(self, info: &mut TcpInfo, waiting: Waiting) {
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
