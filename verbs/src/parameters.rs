//! The plain values with which domains, regions, channels and queue pairs are created.

use crate::work::RemoteAddress;

bitflags::bitflags! {
    /// What may be done to a region, beside reading it locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 2;
        const REMOTE_READ = 4;
    }
}

/// What a protection domain will be used for. A provider that needs no such hints ignores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DomainOptions {
    /// Room for all its regions and receive queues. Only the pages in use cost memory.
    pub capacity: usize,
    /// Only one [`crate::Endpoint`] will be exported, after which the domain holds no descriptor.
    pub single_peer: bool,
}

impl Default for DomainOptions {
    fn default() -> Self {
        Self {
            capacity: 256 << 20,
            single_peer: false,
        }
    }
}

/// A region's address, with its `lkey` and `rkey`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionKeys {
    pub address: u64,
    pub local: u32,
    pub remote: u32,
}

impl RegionKeys {
    pub fn new(address: u64, local: u32, remote: u32) -> Self {
        Self {
            address,
            local,
            remote,
        }
    }

    #[inline]
    pub(crate) fn remote_address(self) -> RemoteAddress {
        let (address, key) = (self.address, self.remote);
        RemoteAddress { address, key }
    }
}

/// How many completion queues a channel serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    Shared,
    /// One queue of one queue pair, which can save descriptors. The channel may have no descriptor
    /// until the pair is ready to receive, and may raise no event for a completion that the
    /// program's own call made before it returned.
    Dedicated,
}

/// The sizes of a queue pair's queues and requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacities {
    pub send_requests: u32,
    pub receive_requests: u32,
    pub send_segments: u32,
    /// With zero, every receive is empty.
    pub receive_segments: u32,
    pub inline_bytes: u32,
}

impl Default for Capacities {
    fn default() -> Self {
        Self {
            send_requests: 64,
            receive_requests: 64,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        }
    }
}
