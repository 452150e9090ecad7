//! The asynchronous events of a device, and the events of a completion channel.

/// Something that has happened to a device outside any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port's state, addresses or tables have changed.
    PortChanged { port: u8 },
    /// The queue pair is now in [`crate::State::Error`], and flushes its requests.
    PairFailed { number: u32 },
    /// A completion queue has overflowed or broken.
    QueueFailed,
    /// The device has failed or been removed. Drop everything made from it: its removal may wait.
    Lost,
}

/// Why a [`crate::CompletionChannel`] became readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChannelEvent {
    /// The queue with this tag was armed and may have completions now.
    Completions { tag: u64 },
    /// A peer of the queue with this tag has gone. Only some providers can tell. A dedicated
    /// channel repeats this, and stays readable, for ever.
    Hangup { tag: u64 },
}
