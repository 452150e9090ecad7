//! What differs between the ways of reaching a device.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{Access, Capacities, RegionKeys, Result, Segment, Window};
use rustix::io::Errno;

use super::abi::{GidEntry, WorkCompletion};
use super::sysfs::Listing;
use super::{Change, Work};

/// An open device. No method is called in a forked child, but anything may be dropped there, which
/// must leave the kernel's object alone. Objects are dropped before those they were made from.
pub trait Driver: Send + Sync + Sized + 'static {
    const NAME: &str;

    type Domain: Send + Sync;
    type Region: Send + Sync;
    type Channel: Send + Sync;
    type Queue: Send + Sync;
    type Pair: Send + Sync;

    fn open(listing: &Listing) -> Result<Self>;
    /// The device's uverbs file.
    fn file(&self) -> BorrowedFd<'_>;
    fn limits(&self) -> Result<Limits>;
    fn port(&self, port: u8) -> Result<Port>;
    /// Fetches the entries in use on all ports in one call, and counts them. Gives `None` if they
    /// do not fit, or there is no such call.
    fn gids(&self, into: &mut [GidEntry]) -> Option<usize>;
    fn next_event(&self) -> Result<Option<AsyncEvent>>;

    fn create_domain(&self) -> Result<Self::Domain>;
    fn register(
        &self,
        domain: &Self::Domain,
        memory: Window<'_>,
        access: Access,
    ) -> Result<(Self::Region, RegionKeys)>;

    fn create_channel(&self) -> Result<(Self::Channel, Arc<Descriptor>)>;
    /// The tag of a queue that has raised its event.
    fn next_tag(&self, channel: &Self::Channel) -> Result<Option<u64>>;

    fn create_queue(
        &self,
        capacity: u32,
        channel: Option<(&Self::Channel, u64)>,
    ) -> Result<Self::Queue>;
    /// One thread at a time polls a queue.
    fn poll(&self, queue: &Self::Queue) -> Result<Option<WorkCompletion>, Errno>;
    fn arm(&self, queue: &Self::Queue) -> Result<()>;

    /// Returns the pair and its number, and raises `capacities` to what the device gave. `queues`
    /// are for sends and for receives, and events name the pair by `cookie`.
    fn create_pair(
        &self,
        domain: &Self::Domain,
        queues: [&Self::Queue; 2],
        capacities: &mut Capacities,
        cookie: u64,
    ) -> Result<(Self::Pair, u32)>;
    fn modify(&self, pair: &mut Self::Pair, change: &Change) -> Result<()>;
    /// Here and below, `ENOMEM` means that the queue is full.
    fn post_send(&self, pair: &mut Self::Pair, work: &Work<'_>) -> Result<(), Errno>;
    /// Posts the same receive `count` times.
    fn post_receives(
        &self,
        pair: &mut Self::Pair,
        id: u64,
        into: &[Segment],
        count: u32,
    ) -> Result<(), Errno>;
}

pub struct Limits {
    pub ports: u8,
    pub requests: u32,
    pub segments: u32,
    pub completions: u32,
    pub regions: u32,
    pub reads: u32,
}

/// A port's attributes, in the encodings of [`super::abi`].
pub struct Port {
    pub state: u8,
    pub link_layer: u8,
    pub flags: u8,
    pub mtu: u8,
    pub max_message: u32,
    pub lid: u16,
    pub gid_table_len: u32,
}

pub struct AsyncEvent {
    pub kind: u32,
    /// A port's number or a queue pair's cookie, as `kind` says.
    pub subject: u64,
}
