//! What is particular to shared memory: a peer's memfd is checked, and never trusted afterwards.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use proptest::prelude::*;
use rsocket_providers::Shm;
use rsocket_verbs::{
    Access, ChannelEvent, CompletionKind, Descriptor, DomainOptions, Endpoint, Error, MemoryRegion,
    Operation, Path, ProtectionDomain, Sharing, Transition,
};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::conformance::fixture::{Side, join};

fn side() -> Side<Shm> {
    Side::new(&Shm::device().unwrap(), Sharing::Dedicated)
}

fn initialised() -> Side<Shm> {
    let mut side = side();
    let access = Access::all();
    side.pair
        .modify(Transition::Init { port: 1, access })
        .unwrap();
    side
}

fn memory_of(endpoint: &Endpoint) -> File {
    let memory = endpoint.memory.as_ref().unwrap();
    memory.as_fd().try_clone_to_owned().unwrap().into()
}

fn refusal(endpoint: Endpoint) -> String {
    let mut path = Path::to(endpoint);
    let (doorbell, _far) = UnixStream::pair().unwrap();
    path.doorbell = Some(Arc::new(Descriptor::transient(doorbell.into())));
    let connected = initialised().pair.modify(Transition::ReadyToReceive(path));
    connected.unwrap_err().to_string()
}

/// A true endpoint whose memory is replaced by a copy of its first `len` bytes.
fn with_copy(len: usize, seals: SealFlags) -> Endpoint {
    let peer = initialised();
    let mut endpoint = peer.pair.endpoint().unwrap();
    let mut copy = File::from(memfd_create("copy", MemfdFlags::ALLOW_SEALING).unwrap());
    let mut original = memory_of(&endpoint);
    original.rewind().unwrap();
    std::io::copy(&mut original.take(len as u64), &mut copy).unwrap();
    fcntl_add_seals(&copy, seals).unwrap();
    endpoint.memory = Some(Descriptor::transient(copy.into()));
    endpoint
}

#[test]
fn memory_that_could_fault_is_refused() {
    assert!(refusal(with_copy(8192, SealFlags::GROW)).contains("not sealed"));
    assert!(refusal(with_copy(64, SealFlags::SHRINK)).contains("size is out of range"));
    assert!(refusal(with_copy(5000, SealFlags::SHRINK)).contains("size is out of range"));
    let overhanging = with_copy(4096, SealFlags::SHRINK);
    let (shape, depth_log) = (u64::from(overhanging.number) * 64 + 8, 9u64 << 32);
    memory_of(&overhanging)
        .write_at(&depth_log.to_ne_bytes(), shape)
        .unwrap();
    assert!(refusal(overhanging).contains("impossible size"));
    let mut far_away = with_copy(8192, SealFlags::SHRINK);
    far_away.number = u32::MAX;
    assert!(refusal(far_away).contains("outside"));
}

#[test]
fn another_layout_version_is_refused_by_number() {
    let endpoint = with_copy(8192, SealFlags::SHRINK);
    let identity = u64::from(u32::from_be_bytes(*b"rshm")) << 32 | 1;
    memory_of(&endpoint)
        .write_at(&identity.to_ne_bytes(), 0)
        .unwrap();
    assert_eq!(
        refusal(endpoint),
        "the peer's layout has version 1, and ours has 2"
    );
}

#[test]
fn our_own_memory_cannot_be_resized() {
    let memory = memory_of(&initialised().pair.endpoint().unwrap());
    assert!(memory.set_len(0).is_err() && memory.set_len(1 << 31).is_err());
}

#[test]
fn a_domain_holds_what_it_was_sized_for_and_no_more() {
    let device = Shm::device().unwrap();
    let mut options = DomainOptions::default();
    options.capacity = 1 << 16;
    let domain = ProtectionDomain::new(&device, options).unwrap();
    let allocate = |len| MemoryRegion::allocate(&domain, len, Access::all());
    let whole = allocate(1 << 16).unwrap();
    assert!(matches!(
        allocate(4096),
        Err(Error::Limit {
            requested: 4096,
            ..
        })
    ));
    drop(whole);
    let regions: Vec<_> = std::iter::from_fn(|| allocate(1).ok()).collect();
    assert_eq!(regions.len(), device.attributes().max_regions as usize);
}

#[test]
fn a_peer_that_goes_away_hangs_up_the_channel() {
    // Another test's new process would hold the peer's socket open until its `exec`.
    let _serial = crate::support::serialize();
    let (mut a, mut b) = (side(), side());
    join(&mut a.pair, &mut b.pair, Access::all());
    assert_eq!(a.channel.next_event().unwrap(), None);
    drop(b);
    assert!(matches!(
        a.channel.next_event(),
        Ok(Some(ChannelEvent::Hangup { .. }))
    ));
}

proptest! {
    #[test]
    fn scribbling_over_both_arenas_never_gives_more_than_was_posted(
        scribbles in prop::collection::vec((any::<bool>(), 0..400u64, any::<u64>()), 1..600)
    ) {
        let (mut a, mut b) = (side(), side());
        join(&mut a.pair, &mut b.pair, Access::all());
        let arenas = [&a, &b].map(|side| memory_of(&side.pair.endpoint().unwrap()));
        (0..8).for_each(|id| a.receive(id, 0, 16));
        for (which, word, value) in scribbles {
            arenas[usize::from(which)].write_at(&value.to_ne_bytes(), word * 8).unwrap();
        }
        a.queue.arm().unwrap();
        let (to, immediate) = (b.region.remote_address(), Some(1));
        a.post(100, Operation::Write { to, immediate }, 0, 4096);
        a.post(101, Operation::Send { immediate }, 0, 64);
        let _ = a.pair.freeze();

        let completions: Vec<_> = std::iter::from_fn(|| a.queue.poll()).take(11).collect();
        prop_assert!((2..=10).contains(&completions.len()));
        for completion in completions {
            if let Ok(CompletionKind::Received { bytes, .. }) = completion.outcome {
                prop_assert!(bytes <= 16);
            }
        }
    }
}
