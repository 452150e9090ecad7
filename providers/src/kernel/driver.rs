//! The [`Driver`] trait: what differs between reaching a NIC through libibverbs and directly.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{Access, Capacities, Error, RegionKeys, Result, Window};
use rustix::io::Errno;

use super::abi::{self, GidEntry, WorkCompletion};
use super::sysfs::Listing;
use super::transition::{ModifyQp, RawPort};
use super::work::{Receives, WorkRequest};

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
    fn port(&self, port: u8) -> Result<RawPort>;
    /// Fetches the GID entries in use on all ports in one call, and counts them. Gives `None` if
    /// they do not fit, or there is no such call.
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
    /// Takes one event from the channel without blocking, and returns its queue's tag.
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
    fn modify(&self, pair: &mut Self::Pair, change: &ModifyQp) -> Result<()>;
    /// For both kinds of post, `ENOMEM` means that the queue is full.
    fn post_send(&self, pair: &mut Self::Pair, work: &WorkRequest<'_>) -> Result<(), Errno>;
    fn post_receives(&self, pair: &mut Self::Pair, work: Receives<'_>) -> Result<(), Errno>;
}

/// The device's maximum counts, as `ibv_query_device` gives them.
pub struct Limits {
    pub ports: u8,
    pub requests: u32,
    pub segments: u32,
    pub completions: u32,
    pub regions: u32,
    pub reads: u32,
}

pub struct AsyncEvent {
    pub kind: u32,
    /// A port's number or a queue pair's cookie, as `kind` says.
    pub subject: u64,
}

impl AsyncEvent {
    /// Whether an event of this `kind` says that a queue pair has failed.
    pub fn is_pair_failure(kind: u32) -> bool {
        use abi::{EVENT_QP_ACCESS_ERR, EVENT_QP_FATAL, EVENT_QP_REQ_ERR};
        [EVENT_QP_FATAL, EVENT_QP_REQ_ERR, EVENT_QP_ACCESS_ERR].contains(&kind)
    }
}

/// Turns the `EAGAIN` of an empty event queue into `None`.
pub fn unless_empty<T>(call: &'static str, read: Result<T, Errno>) -> Result<Option<T>> {
    match read {
        Ok(event) => Ok(Some(event)),
        Err(Errno::AGAIN) => Ok(None),
        Err(errno) => Err(Error::from_call(call)(errno)),
    }
}
