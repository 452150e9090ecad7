//! The attributes of a device and of its ports, as `ibv_query_device` and `ibv_query_port` give
//! them.

/// A device's name and limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttributes {
    pub name: String,
    pub provider: &'static str,
    /// The node's identifier, by which the kernel's connection manager names the device.
    pub guid: u64,
    /// The kernel does the NIC's work, as Soft-RoCE does, which is slower than its TCP.
    pub is_software: bool,
    /// False on iWARP, which therefore cannot carry a stream.
    pub writes_with_immediate: bool,
    /// Ports are numbered from 1.
    pub ports: u8,
    /// Requests outstanding on one send or receive queue.
    pub max_requests: u32,
    /// Entries in one scatter list.
    pub max_segments: u32,
    /// Bytes that one request may take from unregistered memory.
    pub max_inline: u32,
    pub max_completions: u32,
    /// RDMA reads outstanding on one queue pair, in either direction.
    pub max_reads: u8,
    /// Regions in one protection domain.
    pub max_regions: u32,
    /// Whether a request has taken effect, or failed, by the time that its post returns. True for
    /// shared memory, and false for a NIC.
    pub synchronous: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttributes {
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub mtu: u32,
    pub max_message: u32,
    pub lid: u16,
    /// The GID table by index, with `None` for its unused entries.
    pub gids: Vec<Option<Gid>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    #[default]
    Down,
    Initializing,
    Active,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    #[default]
    SharedMemory,
    InfiniBand,
    Ethernet,
}

/// A port's global identifier, in network byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gid(pub [u8; 16]);
