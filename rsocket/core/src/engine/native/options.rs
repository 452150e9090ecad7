//! What a program can set on a native socket. A listener's connections start with its options.

use std::time::Duration;

use rsocket_providers::Selection;
use rustix::io::Errno;

use super::binding::IdOptions;
use crate::engine::resources::StreamParams;
use crate::protocol::{CONTROL_RECEIVES, Geometry, Hello, MAX_MESSAGE};

/// How many regions a peer may map, unless more are asked for.
const MAPPING_SLOTS: u16 = 64;
const USUAL_HOPS: u32 = 64;
const FEWEST_CREDITS: u32 = 16;
/// Credits are counted in 16 bits that wrap, so far fewer than that may be out at once.
const LONGEST_QUEUE: u32 = 16 << 10;
/// No NIC takes more bytes inside a request.
const MOST_INLINE: u32 = 1 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// A change counts until the socket is bound, or for the type of service, until it is connected.
    pub id: IdOptions,
    /// The sizes of the stream's rings and queues. A change counts until the socket connects.
    pub params: StreamParams,
    /// The socket spells IPv4 addresses as mapped IPv6 ones.
    pub is_ipv6: bool,
    /// As a zero `SO_LINGER`. Change it by `NativeSocket::set_resets_on_close`.
    pub resets_on_close: bool,
    /// `SO_RCVLOWAT`: the unread bytes that make the socket readable. It is from 1 to well below the ring's size.
    pub low_water: usize,
    /// How long a wait spins, or `None` to spin only while that has been saving sleeps. The APIs heed
    /// this, the blocking mode and the time-outs: the native socket itself never waits.
    pub spin: Option<Duration>,
    pub is_nonblocking: bool,
    pub read_timeout: Option<Duration>,
    pub write_timeout: Option<Duration>,
    /// Kept for programs that set them on TCP, and with no effect.
    pub no_delay: bool,
    pub time_to_live: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            id: IdOptions::default(),
            params: StreamParams {
                mapping_slots: MAPPING_SLOTS,
                mappable_bytes: 16 << 20,
                ..Geometry::NATIVE.into()
            },
            is_ipv6: false,
            resets_on_close: false,
            low_water: 1,
            spin: None,
            is_nonblocking: false,
            read_timeout: None,
            write_timeout: None,
            no_delay: false,
            time_to_live: USUAL_HOPS,
        }
    }
}

impl Options {
    pub const SMALLEST_RING: usize = 4 << 10;
    pub const LARGEST_RING: usize = 256 << 20;
    pub const MOST_MAPPABLE: usize = 256 << 20;

    pub fn new(providers: Selection) -> Self {
        let mut options = Self::default();
        options.id.providers = providers;
        options
    }

    /// Takes the nearest size, no smaller, that a ring can have.
    pub fn set_receive_ring(&mut self, bytes: usize) {
        let geometry = &mut self.params.geometry;
        let bytes = bytes.clamp(Self::SMALLEST_RING, Self::LARGEST_RING);
        geometry.small_block = (bytes.div_ceil(geometry.small_blocks)).next_multiple_of(64);
    }

    pub fn set_send_buffer(&mut self, bytes: usize) {
        self.params.send_buffer =
            (bytes.clamp(2 * MAX_MESSAGE, Self::LARGEST_RING)).next_power_of_two();
    }

    pub fn set_send_queue(&mut self, requests: u32) {
        self.params.send_requests = requests.clamp(1, LONGEST_QUEUE);
    }

    /// Some of the queue is kept for messages that carry no data.
    pub fn set_receive_queue(&mut self, receives: u32) {
        let receives = receives.clamp(FEWEST_CREDITS + CONTROL_RECEIVES, LONGEST_QUEUE);
        self.params.geometry.credits = (receives - CONTROL_RECEIVES) as u16;
    }

    pub fn receive_queue(&self) -> u32 {
        u32::from(self.params.geometry.credits) + CONTROL_RECEIVES
    }

    pub fn set_inline_bytes(&mut self, bytes: u32) {
        self.params.inline_bytes = bytes.min(MOST_INLINE);
    }

    /// Sets no fewer than the default, since a client may be answered before its listener has the option.
    pub fn set_mapping_slots(&mut self, slots: u32) {
        self.params.mapping_slots = Hello::round_slots(slots).max(MAPPING_SLOTS);
    }

    /// As on TCP, all ones means the default.
    pub fn set_time_to_live(&mut self, hops: u32) -> Result<(), Errno> {
        self.time_to_live = match hops {
            1..=255 => hops,
            u32::MAX => USUAL_HOPS,
            _ => return Err(Errno::INVAL),
        };
        Ok(())
    }

    pub fn spin_nanos(&self) -> Option<u64> {
        (self.spin).map(|spin| spin.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}
