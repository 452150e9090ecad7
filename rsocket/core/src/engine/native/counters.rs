//! What a stream has done.

/// What a stream and its clones have done since it was connected; see `Stream::counters`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes written or committed.
    pub bytes_written: u64,
    /// Bytes read or consumed. A peek does not count.
    pub bytes_read: u64,
    /// The RDMA messages that carried [`Self::bytes_written`].
    pub messages_sent: u64,
    /// Bytes written to the peer's mapped regions.
    pub mapped_bytes_written: u64,
    /// How often a wait has stopped spinning and asked to be woken.
    pub sleeps: u64,
}
