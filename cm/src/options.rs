//! An id's options.

/// One option and its value, for [`crate::Id::set`]. A listener's requests inherit its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// Becomes the path's traffic class.
    TypeOfService(u8),
    /// Lets ids that all set it share a source port. Set it before binding or resolving.
    ReuseAddress(bool),
    /// Keeps an IPv6 wildcard from taking IPv4 as well. Set it before binding.
    Ipv6Only(bool),
    /// Exchanges nothing with a process of any other user.
    PeerUser(u32),
    /// How long each step that waits for the network or the peer may take.
    Timeout(std::time::Duration),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub type_of_service: u8,
    pub reuse_address: bool,
    pub ipv6_only: bool,
    pub peer_user: Option<u32>,
    pub providers: rsocket_providers::Selection,
}
