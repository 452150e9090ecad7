//! The one seam between the protocol and I/O. The engine implements it on a queue pair, and tests on a model.

use rsocket_verbs::RemoteAddress;

use super::message::Message;

/// The send side of a queue pair, to which the protocol hands its RDMA writes.
pub trait Transport {
    /// Whether the send queue can take data, a mark or a grant now. Spills and close messages do not
    /// wait for this, so a send queue keeps a few requests spare for them.
    fn is_ready(&self) -> bool;

    /// How many bytes of data can be written now. Zero unless [`Self::is_ready`].
    fn room(&self) -> usize;

    /// Posts an RDMA write, with `message` as its immediate data. After an error, neither this write
    /// nor any later one is delivered.
    fn write(&mut self, to: RemoteAddress, bytes: &[u8], message: Option<Message>) -> Written;
}

/// The [`Transport`] did not take a write. The transport itself records why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused;

/// The result of a step that writes to a [`Transport`].
pub type Written<T = ()> = Result<T, Refused>;
