//! Conformance cases for creating, querying and dropping verbs objects.

use rsocket_verbs::{
    Access, CompletionKind, CompletionQueue, Device, Endpoint, Error, MemoryRegion, Operation,
    Path, Payload, PortState, PostError, Provider, QueuePair, Retries, SendRequest, Sharing, State,
    Transition,
};

use super::fixture::{
    DEPTH, REGION, SEND, Side, capacities, contents, join, pattern, received, rounds,
};

pub fn the_device_and_its_port_describe_themselves<P: Provider>(device: &Device<P>) {
    let attributes = device.attributes();
    assert!(!attributes.name.is_empty() && !attributes.provider.is_empty());
    assert!(attributes.max_requests >= DEPTH && attributes.max_regions > 1);
    let port = device.query_port(1).unwrap();
    assert_eq!(port.state, PortState::Active);
    assert!(port.mtu >= 256 && port.max_message >= port.mtu);
    assert!(port.gids.iter().any(Option::is_some));
    for missing in [0, attributes.ports + 1] {
        let error = device.query_port(missing).unwrap_err();
        assert!(matches!(error, Error::NoSuchPort { port, .. } if port == missing));
    }
}

pub fn limits_are_enforced_and_named<P: Provider>(device: &Device<P>) {
    let side = Side::new(device, Sharing::Shared);
    let limits = device.attributes();
    let mut wanted = capacities();
    wanted.receive_requests = limits.max_requests + 1;
    let error = QueuePair::new(&side.domain, &side.queue, &side.queue, wanted).err();
    let (asked, limit) = (wanted.receive_requests, limits.max_requests);
    assert_eq!(
        error.unwrap().to_string(),
        format!("receive_requests is {asked}, and the limit is {limit}")
    );
    assert!(CompletionQueue::new(device, limits.max_completions + 1).is_err());
    assert!(CompletionQueue::new(device, 0).is_err());
    assert!(MemoryRegion::allocate(&side.domain, 0, Access::all()).is_err());
    assert!(MemoryRegion::allocate(&side.domain, usize::MAX, Access::all()).is_err());
    assert!(MemoryRegion::allocate(&side.domain, 8, Access::REMOTE_WRITE).is_err());
}

pub fn regions_start_zeroed_and_bound_their_windows<P: Provider>(device: &Device<P>) {
    const LEN: usize = 4 << 20;
    let side = Side::new(device, Sharing::Shared);
    // Enough rounds that a provider which reuses memory hands some out again.
    for _ in 0..rounds(device, 100) {
        let region = MemoryRegion::allocate(&side.domain, LEN, Access::all()).unwrap();
        let memory = region.memory();
        assert_eq!(memory.len(), LEN);
        for offset in [0, LEN - 100] {
            assert_eq!(contents(&region, offset, 100), [0; 100]);
            memory.write(offset, &pattern(100)).unwrap();
        }
        assert_eq!(memory.write(LEN - 1, &[1, 2]), None);
        assert_eq!(memory.read(usize::MAX, &mut [0; 2]), None);
        assert!(memory.word(8).is_some() && memory.word(4).is_none());
    }
}

pub fn the_state_machine_refuses_shortcuts<P: Provider>(device: &Device<P>) {
    let mut side = Side::new(device, Sharing::Shared);
    let pair = &mut side.pair;
    let empty_send = SendRequest::new(SEND, Payload::Inline(&[]));
    let init = |port| Transition::Init {
        port,
        access: Access::all(),
    };
    let early = pair.modify(Transition::ReadyToReceive(Path::to(Endpoint::default())));
    assert_eq!(
        early.unwrap_err().to_string(),
        "a queue pair cannot go from Reset to ReadyToReceive"
    );
    assert_eq!(
        pair.post_empty_receives(1),
        Err(PostError::State(State::Reset))
    );
    assert!(pair.modify(init(0)).is_err());
    assert_eq!(pair.state(), State::Reset);

    pair.modify(init(1)).unwrap();
    assert_eq!(pair.post_empty_receives(1), Ok(()));
    assert_eq!(
        pair.post_send(empty_send),
        Err(PostError::State(State::Init))
    );
    assert!(
        pair.modify(Transition::ReadyToSend(Retries::default()))
            .is_err()
    );
    assert_eq!(pair.state(), State::Init);

    pair.modify(Transition::Error).unwrap();
    assert!(pair.modify(init(1)).is_err());
    assert_eq!(pair.state(), State::Error);

    for transition in [Transition::Reset, Transition::Error, Transition::Error] {
        let target = transition.target();
        pair.modify(transition).unwrap();
        assert_eq!(pair.state(), target);
    }
}

pub fn bad_requests_are_refused_at_the_post<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    let given = a.pair.capacities();
    let mut post = |operation, payload| a.pair.post_send(SendRequest::new(operation, payload));

    let long = vec![0; given.inline_bytes as usize + 1];
    let refused = post(SEND, Payload::Inline(&long));
    assert!(matches!(refused, Err(PostError::InlineTooLong { .. })));
    let list = vec![a.region.segment(0, 1); given.send_segments as usize + 1];
    let refused = post(SEND, Payload::Segments(&list));
    assert!(matches!(refused, Err(PostError::TooManySegments { .. })));
    let from = b.region.remote_address();
    let refused = post(Operation::Read { from }, Payload::Inline(&[0]));
    assert_eq!(refused, Err(PostError::InlineRead));

    a.pair.post_empty_receives(given.receive_requests).unwrap();
    assert_eq!(a.pair.post_empty_receives(1), Err(PostError::QueueFull));
    assert_eq!(a.pair.state(), State::ReadyToSend);
    a.expect_nothing();
}

pub fn handles_can_be_dropped_in_any_order<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    let write = b.write_at(0, None);
    drop((b.domain, b.channel, b.queue));
    a.fill(0, &pattern(REGION));
    a.post(1, write, 0, REGION as u32);
    a.expect(1, Ok(CompletionKind::Written));
    drop(b.pair);
    assert_eq!(contents(&b.region, 0, REGION), pattern(REGION));
}

pub fn a_reset_pair_can_be_connected_again<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    for id in 1..=3 {
        b.receive(id, 0, 8);
        b.receive(99, 0, 8);
        a.post(id, SEND, 0, id as u32);
        b.expect(id, received(id as u32));
        a.expect(id, Ok(CompletionKind::Sent));
        a.pair.modify(Transition::Reset).unwrap();
        b.pair.modify(Transition::Reset).unwrap();
        b.expect_nothing();
        join(&mut a.pair, &mut b.pair, Access::all());
    }
}
