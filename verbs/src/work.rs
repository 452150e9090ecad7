//! Work requests (`ibv_send_wr`) and their completions (`ibv_wc`).

/// A range of a local memory region; see [`crate::MemoryRegion::segment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::Immutable, zerocopy::IntoBytes)]
#[repr(C)] // As drivers take it, so that a list needs no copy.
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// A place in one of the peer's memory regions; see [`crate::MemoryRegion::remote_address`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: u32,
}

impl RemoteAddress {
    /// The place `bytes` further on. The sum wraps, since the address comes from a peer, whose
    /// device checks it in the end.
    #[inline]
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        let address = self.address.wrapping_add(bytes);
        Self { address, ..self }
    }
}

/// What a request does. Immediate data is in host byte order here; providers convert it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Fills the peer's oldest posted receive.
    Send {
        immediate: Option<u32>,
    },
    /// An RDMA write. With immediate data it also completes the peer's oldest posted receive.
    Write {
        to: RemoteAddress,
        immediate: Option<u32>,
    },
    Read {
        from: RemoteAddress,
    },
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// Copied before the post returns, so it needs no registration.
    Inline(&'a [u8]),
    /// Registered memory, in use until the request, or a later one on the same queue, completes.
    Segments(&'a [Segment]),
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendRequest<'a> {
    pub operation: Operation,
    pub payload: Payload<'a>,
    pub id: u64,
    /// An unsignalled request makes a completion only if it fails.
    pub signalled: bool,
}

impl<'a> SendRequest<'a> {
    /// An unsignalled request.
    #[inline]
    pub fn new(operation: Operation, payload: Payload<'a>) -> Self {
        Self {
            operation,
            payload,
            id: 0,
            signalled: false,
        }
    }

    /// Asks for a completion that carries `id`.
    #[inline]
    #[must_use]
    pub fn signalled(mut self, id: u64) -> Self {
        (self.id, self.signalled) = (id, true);
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    pub id: u64,
    /// The number of the queue pair that the request was posted on.
    pub queue_pair: u32,
    /// Any failure puts the queue pair in [`crate::State::Error`].
    pub outcome: Result<CompletionKind, Failure>,
}

impl Completion {
    #[inline]
    pub fn new(id: u64, queue_pair: u32, outcome: Result<CompletionKind, Failure>) -> Self {
        Self {
            id,
            queue_pair,
            outcome,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompletionKind {
    Sent,
    Written,
    Read,
    /// The peer's send has filled a receive.
    Received {
        bytes: u32,
        immediate: Option<u32>,
    },
    /// The peer's write with immediate data has landed, and so have its earlier writes.
    WriteArrived {
        bytes: u32,
        immediate: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    #[error("the message is longer than its buffer or than the port allows")]
    LocalLength,
    #[error("a local key, range or access right is wrong")]
    LocalProtection,
    #[error("a remote key, range or access right is wrong")]
    RemoteAccess,
    #[error("the peer's receive is too short for the message")]
    RemoteInvalidRequest,
    #[error("the peer's receive names memory that it may not write")]
    RemoteOperation,
    #[error("the peer had no receive posted")]
    ReceiverNotReady,
    #[error("the peer does not answer")]
    RetryExceeded,
    #[error("the peer broke the transport's rules")]
    BadResponse,
    #[error("the queue pair had already failed")]
    Flushed,
    #[error("the device reported completion status {status}")]
    Device { status: u8 },
}
