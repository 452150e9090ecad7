//! What a queue pair needs in order to connect: the peer's endpoint, the path to it, and how often
//! to retry.

use std::sync::Arc;

use rsocket_sys::Descriptor;

use crate::attributes::Gid;

/// What a peer must learn of a queue pair. A connection manager carries it across.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Endpoint {
    pub number: u32,
    /// The first packet sequence number.
    pub sequence: u32,
    pub gid: Gid,
    pub lid: u16,
    /// On a shared-memory link, the memory of the queue pair's protection domain.
    pub memory: Option<Descriptor>,
}

/// The way to a peer's queue pair.
#[derive(Debug)]
#[non_exhaustive]
pub struct Path {
    pub peer: Endpoint,
    /// In bytes. `None` means the port's active MTU.
    pub mtu: Option<u32>,
    pub source_gid_index: u8,
    pub traffic_class: u8,
    pub service_level: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    /// Whether packets carry a routing header. With `None` they do on Ethernet, or if the peer has no LID.
    pub is_global: Option<bool>,
    pub source_path_bits: u8,
    pub static_rate: u8,
    pub partition_index: u16,
    /// Our first packet sequence number, if not that of our own [`Endpoint`].
    pub sequence: Option<u32>,
    /// RDMA reads that the peer may have outstanding here, and that we may have there.
    pub reads_in: u8,
    pub reads_out: u8,
    /// On a shared-memory link, a connected stream socket on which each end wakes the other.
    pub doorbell: Option<Arc<Descriptor>>,
    /// On a shared-memory link, the most bytes that the peer may make us map.
    pub peer_memory_limit: usize,
}

impl Path {
    pub fn to(peer: Endpoint) -> Self {
        Self {
            peer,
            mtu: None,
            source_gid_index: 0,
            traffic_class: 0,
            service_level: 0,
            hop_limit: 64,
            flow_label: 0,
            is_global: None,
            source_path_bits: 0,
            static_rate: 0,
            partition_index: 0,
            sequence: None,
            reads_in: 1,
            reads_out: 1,
            doorbell: None,
            peer_memory_limit: usize::MAX,
        }
    }
}

/// How long a sender retries, in InfiniBand's encodings. The shared-memory device never retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retries {
    /// Waits 4.096 µs times two to this power for an acknowledgement.
    pub timeout: u8,
    pub transport: u8,
    /// Retries while the peer has no receive posted; 7 means for ever.
    pub receiver_not_ready: u8,
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            timeout: 14,
            // Some devices take 7 to mean for ever, and would hang on a dead link.
            transport: 6,
            receiver_not_ready: 7,
        }
    }
}
