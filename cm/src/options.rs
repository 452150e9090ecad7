//! The options of an id: the public [`Setting`], and the record in which an id keeps them.

use std::time::Duration;

use crate::path::PathRecord;

/// One option and its value, for [`crate::Id::set`]. A listener's requests inherit its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// Becomes the path's traffic class. Set before the route is resolved, it holds in both
    /// directions. On a request, or until the queue pair is ready, it holds for what this end sends.
    TypeOfService(u8),
    /// Lets ids that all set it share a source port. Set it before binding or resolving.
    ReuseAddress(bool),
    /// Keeps an IPv6 wildcard from taking IPv4 as well. Set it before binding.
    Ipv6Only(bool),
    /// Exchanges nothing with a process of any other user. A device cannot tell whose its peer is,
    /// so this refuses every peer there, with [`crate::Error::UnknownUser`].
    PeerUser(u32),
    /// Refuses a peer on shared memory whose protection domain has more bytes than this. The pages
    /// that we write there count as our own memory.
    PeerMemoryLimit(usize),
    /// How long each step that waits for the network or the peer may take: resolving, connecting
    /// and accepting. Without it, resolving may take 5 s and the others as long as the kernel tries.
    Timeout(Duration),
    /// Takes the place of [`crate::Id::resolve_route`], and gives the same event. Shared memory has
    /// no route, so the local back end checks the record and then ignores it.
    Path(PathRecord),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub type_of_service: Option<u8>,
    pub reuse_address: bool,
    pub ipv6_only: bool,
    pub peer_user: Option<u32>,
    pub peer_memory_limit: Option<usize>,
    pub timeout: Option<Duration>,
    pub providers: rsocket_providers::Selection,
}
