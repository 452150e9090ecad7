//! The conformance suite's fixture: one end of a connection, and helpers that connect two ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rsocket_verbs::{
    Access, Capacities, Completion, CompletionChannel, CompletionKind, CompletionQueue, Descriptor,
    Device, DomainOptions, Endpoint, Failure, MemoryRegion, Operation, Path, Payload,
    ProtectionDomain, Provider, QueuePair, Retries, Segment, SendRequest, Sharing, Transition,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

pub(super) const REGION: usize = 1 << 16;
pub(super) const DEPTH: u32 = 16;
pub(super) const INLINE: u32 = 32;
pub(super) const TAG: u64 = 77;
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);
/// How long to watch before concluding that nothing comes.
pub(super) const QUIET: Duration = Duration::from_millis(30);

/// One of every verbs object, with a region that allows everything.
pub struct Side<P: Provider> {
    pub domain: ProtectionDomain<P>,
    pub channel: CompletionChannel<P>,
    pub queue: CompletionQueue<P>,
    pub pair: QueuePair<P>,
    pub region: MemoryRegion<P>,
}

pub(super) fn capacities() -> Capacities {
    let mut sizes = Capacities::default();
    (sizes.send_requests, sizes.receive_requests) = (DEPTH, DEPTH);
    (sizes.send_segments, sizes.receive_segments) = (3, 3);
    sizes.inline_bytes = INLINE;
    sizes
}

/// How often to repeat a case. A software device is slow, and all the more on an emulated host.
pub(super) fn rounds<P: Provider>(device: &Device<P>, full: u32) -> u32 {
    if device.attributes().is_software {
        full / 20
    } else {
        full
    }
}

impl<P: Provider> Side<P> {
    /// Creates the objects. The queue pair is left in the reset state.
    pub fn new(device: &Device<P>, sharing: Sharing) -> Self {
        let domain = ProtectionDomain::new(device, DomainOptions::default()).unwrap();
        let channel = CompletionChannel::new(device, sharing).unwrap();
        let queue = CompletionQueue::with_channel(&channel, 8 * DEPTH, TAG).unwrap();
        Self {
            pair: QueuePair::new(&domain, &queue, &queue, capacities()).unwrap(),
            region: MemoryRegion::allocate(&domain, REGION, Access::all()).unwrap(),
            domain,
            channel,
            queue,
        }
    }

    pub(super) fn connected(device: &Device<P>, sharing: Sharing) -> (Self, Self) {
        let (mut a, mut b) = (Self::new(device, sharing), Self::new(device, sharing));
        join(&mut a.pair, &mut b.pair, Access::all());
        (a, b)
    }

    /// Waits for the next completion.
    pub fn completion(&mut self) -> Completion {
        poll_for(&mut self.queue, TIMEOUT).expect("no completion came")
    }

    #[track_caller]
    pub(super) fn expect(&mut self, id: u64, outcome: Result<CompletionKind, Failure>) {
        assert_eq!(
            self.completion(),
            Completion::new(id, self.pair.number(), outcome)
        );
    }

    #[track_caller]
    pub(super) fn expect_nothing(&mut self) {
        assert_eq!(poll_for(&mut self.queue, QUIET), None);
    }

    /// Posts a signalled request on a range of the region.
    pub fn post(&mut self, id: u64, operation: Operation, offset: usize, len: u32) {
        self.post_list(id, operation, &[self.region.segment(offset, len)]);
    }

    pub(super) fn post_list(&mut self, id: u64, operation: Operation, list: &[Segment]) {
        let request = SendRequest::new(operation, Payload::Segments(list)).signalled(id);
        self.pair.post_send(request).unwrap();
    }

    /// Posts a receive into a range of the region.
    pub fn receive(&mut self, id: u64, offset: usize, len: u32) {
        let into = [self.region.segment(offset, len)];
        self.pair.post_receive(id, &into).unwrap();
    }

    /// The operation that writes to `offset` of this side's region.
    pub(super) fn write_at(&self, offset: u64, immediate: Option<u32>) -> Operation {
        let to = self.region.remote_address().offset(offset);
        Operation::Write { to, immediate }
    }

    /// Writes to the region.
    pub fn fill(&self, offset: usize, bytes: &[u8]) {
        self.region.memory().write(offset, bytes).unwrap();
    }

    /// Reads from the region.
    pub fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        contents(&self.region, offset, len)
    }
}

pub(super) const SEND: Operation = Operation::Send { immediate: None };

pub(super) fn received(bytes: u32) -> Result<CompletionKind, Failure> {
    Ok(CompletionKind::Received {
        bytes,
        immediate: None,
    })
}

pub(super) fn arrived(bytes: u32, immediate: u32) -> Result<CompletionKind, Failure> {
    Ok(CompletionKind::WriteArrived { bytes, immediate })
}

pub(super) fn contents<P: Provider>(region: &MemoryRegion<P>, at: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.memory().read(at, &mut bytes).unwrap();
    bytes
}

pub(super) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

pub(super) fn poll_for<P: Provider>(
    queue: &mut CompletionQueue<P>,
    limit: Duration,
) -> Option<Completion> {
    let start = Instant::now();
    loop {
        let completion = queue.poll();
        if completion.is_some() || start.elapsed() > limit {
            return completion;
        }
        std::thread::yield_now();
    }
}

pub(super) fn is_readable<P: Provider>(channel: &CompletionChannel<P>, within: Duration) -> bool {
    let descriptor = channel.descriptor().expect("the channel is connected");
    let timeout = Timespec::try_from(within).unwrap();
    poll(
        &mut [PollFd::new(descriptor, PollFlags::IN)],
        Some(&timeout),
    )
    .unwrap()
        == 1
}

/// Takes two queue pairs from reset to ready, as a connection manager would.
pub fn join<P: Provider>(a: &mut QueuePair<P>, b: &mut QueuePair<P>, access: Access) {
    let mut retries = Retries::default();
    retries.receiver_not_ready = 0;
    join_with(a, b, access, retries);
}

pub(super) fn join_with<P: Provider>(
    a: &mut QueuePair<P>,
    b: &mut QueuePair<P>,
    access: Access,
    retries: Retries,
) {
    for pair in [&mut *a, &mut *b] {
        pair.modify(Transition::Init { port: 1, access }).unwrap();
    }
    let (of_a, of_b) = (a.endpoint().unwrap(), b.endpoint().unwrap());
    let (kind, flags) = (SocketType::STREAM, SocketFlags::CLOEXEC);
    let (doorbell_a, doorbell_b) = socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
    make_ready(a, of_b, Descriptor::transient(doorbell_a), retries);
    make_ready(b, of_a, Descriptor::transient(doorbell_b), retries);
}

fn make_ready<P: Provider>(
    pair: &mut QueuePair<P>,
    peer: Endpoint,
    doorbell: Descriptor,
    retries: Retries,
) {
    let mut path = Path::to(peer);
    path.doorbell = Some(Arc::new(doorbell));
    pair.modify(Transition::ReadyToReceive(path)).unwrap();
    pair.modify(Transition::ReadyToSend(retries)).unwrap();
}
