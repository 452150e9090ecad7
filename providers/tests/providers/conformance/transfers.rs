//! Conformance cases for sends, writes and reads that succeed.

use rsocket_verbs::{
    Access, Capacities, Completion, CompletionKind, CompletionQueue, Device, Failure, MemoryRegion,
    Operation, Payload, PostError, Provider, QueuePair, Registration, RemoteAddress, Retries,
    SendRequest, Sharing, Window,
};

use super::fixture::{
    DEPTH, INLINE, QUIET, REGION, SEND, Side, TIMEOUT, arrived, capacities, join, join_with,
    pattern, poll_for, received, rounds,
};

pub fn sends_fill_receives_in_order<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    a.fill(0, b"firstsecond");
    b.receive(10, 0, 100);
    b.receive(11, 100, 6);
    b.pair.post_empty_receives(1).unwrap();
    let immediate = Some(0xdead_beef);
    a.post(1, SEND, 0, 5);
    a.post(2, Operation::Send { immediate }, 5, 6);
    a.post_list(3, SEND, &[]);

    b.expect(10, received(5));
    b.expect(
        11,
        Ok(CompletionKind::Received {
            bytes: 6,
            immediate,
        }),
    );
    b.expect(0, received(0));
    assert_eq!(b.bytes(0, 6), b"first\0");
    assert_eq!(b.bytes(100, 7), b"second\0");
    for id in 1..=3 {
        a.expect(id, Ok(CompletionKind::Sent));
    }
}

pub fn scatter_lists_gather_and_scatter<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    a.fill(0, b"abcdefghij");
    let gather = [(7, 3), (0, 2), (3, 4)].map(|(at, len)| a.region.segment(at, len));
    let scatter = [(20, 1), (10, 5), (0, 8)].map(|(at, len)| b.region.segment(at, len));
    b.pair.post_receive(1, &scatter).unwrap();
    a.post_list(1, SEND, &gather);
    b.expect(1, received(9));
    assert_eq!(b.bytes(0, 22), b"efg\0\0\0\0\0\0\0ijabd\0\0\0\0\0h\0");
    a.expect(1, Ok(CompletionKind::Sent));

    a.post_list(2, b.write_at(100, None), &gather);
    a.expect(2, Ok(CompletionKind::Written));
    assert_eq!(b.bytes(100, 10), b"hijabdefg\0");

    let from = b.region.remote_address().offset(100);
    let scatter = [(205, 4), (200, 5)].map(|(at, len)| a.region.segment(at, len));
    a.post_list(3, Operation::Read { from }, &scatter);
    a.expect(3, Ok(CompletionKind::Read));
    assert_eq!(a.bytes(200, 9), b"bdefghija");
}

pub fn a_write_lands_without_a_remote_completion<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    let len = REGION - 2;
    a.fill(0, &pattern(REGION));
    b.pair.post_empty_receives(1).unwrap();
    a.post(1, b.write_at(1, None), 0, len as u32);
    a.expect(1, Ok(CompletionKind::Written));
    assert_eq!(b.bytes(0, REGION), [&[0], &pattern(len)[..], &[0]].concat());
    b.expect_nothing();
}

pub fn a_write_with_immediate_data_follows_earlier_writes<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    a.fill(0, &pattern(9000));
    b.receive(5, 20_000, 8);
    b.pair.post_empty_receives(1).unwrap();
    a.post(1, b.write_at(0, None), 0, 8000);
    a.post(2, b.write_at(8000, Some(u32::MAX)), 8000, 1000);
    b.expect(5, arrived(1000, u32::MAX));
    assert_eq!(b.bytes(0, 9000), pattern(9000));
    assert_eq!(
        b.bytes(20_000, 8),
        [0; 8],
        "the receive's buffer is left alone"
    );

    // An empty write names no memory, so its key is not looked at.
    let (to, immediate) = (Default::default(), Some(0x0102_0304));
    a.post_list(3, Operation::Write { to, immediate }, &[]);
    b.expect(0, arrived(0, 0x0102_0304));
}

pub fn a_synchronous_device_lends_what_a_write_could_reach<P: Provider>(device: &Device<P>) {
    let (a, b) = Side::connected(device, Sharing::Shared);
    let (start, len) = (b.region.remote_address(), REGION as u32);
    let lent = a.pair.peer_memory(start.offset(3), 5);
    assert_eq!(lent.is_some(), device.attributes().synchronous);
    if let Some(lent) = lent {
        lent.write(0, b"hello").unwrap();
        assert_eq!(b.bytes(2, 7), b"\0hello\0");
    }
    let read_only = MemoryRegion::allocate(&b.domain, 8, Access::REMOTE_READ).unwrap();
    assert!(a.pair.peer_memory(read_only.remote_address(), 8).is_none());
    assert!(a.pair.peer_memory(start.offset(1), len).is_none());
}

#[allow(unsafe_code)]
pub fn a_nic_writes_the_callers_own_memory<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    let bytes = std::ptr::NonNull::from(vec![0u8; 8192].leak());
    // SAFETY: the bytes are never freed, and are reached through this window alone.
    let whole = unsafe { Window::new(bytes.cast(), bytes.len()) };
    let registered = Registration::new(&b.domain, whole.slice(3, 5000).unwrap(), Access::all());
    assert_eq!(registered.is_err(), device.attributes().synchronous);
    let Ok(registered) = registered else { return };

    let (to, immediate) = (registered.remote_address(), None);
    a.fill(0, &pattern(5000));
    a.post(1, Operation::Write { to, immediate }, 0, 5000);
    a.expect(1, Ok(CompletionKind::Written));
    let mut bytes = vec![0; 5004];
    whole.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [&[0; 3], &pattern(5000)[..], &[0]].concat());

    drop(registered);
    a.post(2, Operation::Write { to, immediate }, 0, 1);
    a.expect(2, Err(Failure::RemoteAccess));
}

pub fn a_read_fetches_remote_bytes<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    b.fill(3, &pattern(30_000));
    let from = b.region.remote_address().offset(3);
    a.post(1, Operation::Read { from }, 7, 30_000);
    a.expect(1, Ok(CompletionKind::Read));
    assert_eq!(a.bytes(7, 30_000), pattern(30_000));
    b.expect_nothing();
}

pub fn inline_bytes_are_taken_at_the_post<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    let len = INLINE as usize;
    b.receive(1, 0, INLINE);
    b.pair.post_empty_receives(1).unwrap();
    for operation in [SEND, b.write_at(100, Some(9))] {
        let mut bytes = pattern(len);
        let request = SendRequest::new(operation, Payload::Inline(&bytes));
        a.pair.post_send(request).unwrap();
        bytes.fill(0);
    }
    b.expect(1, received(INLINE));
    b.expect(0, arrived(INLINE, 9));
    assert_eq!(
        [b.bytes(0, len), b.bytes(100, len)],
        [pattern(len), pattern(len)]
    );
}

pub fn unsignalled_requests_make_no_completion<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    for index in 0..5 {
        let byte = [index + 1];
        let request = SendRequest::new(b.write_at(index.into(), None), Payload::Inline(&byte));
        a.pair.post_send(request).unwrap();
    }
    a.expect_nothing();
    a.post(9, b.write_at(5, None), 0, 1);
    a.expect(9, Ok(CompletionKind::Written));
    a.expect_nothing();
    assert_eq!(b.bytes(0, 5), [1, 2, 3, 4, 5]);
}

pub fn queues_wrap_many_times<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    let mut next = 0u64;
    for round in 0..rounds(device, 200).max(2 * DEPTH) {
        let batch = next..next + u64::from(round % DEPTH) + 1;
        let place = |id: u64| (id % u64::from(DEPTH)) as usize * 8;
        for id in batch.clone() {
            b.receive(id, place(id), 8);
            a.fill(place(id), &id.to_le_bytes());
            a.post(id, SEND, place(id), 8);
        }
        for id in batch.clone() {
            b.expect(id, received(8));
            a.expect(id, Ok(CompletionKind::Sent));
            assert_eq!(b.bytes(place(id), 8), id.to_le_bytes());
        }
        assert_eq!(b.queue.poll(), None);
        next = batch.end;
    }
}

pub fn one_completion_queue_serves_several_pairs<P: Provider>(device: &Device<P>) {
    let hub = Side::new(device, Sharing::Shared);
    let mut arrivals = CompletionQueue::new(device, 4 * DEPTH).unwrap();
    let mut spokes: Vec<_> = (0..3)
        .map(|_| {
            let mut near =
                QueuePair::new(&hub.domain, &hub.queue, &arrivals, capacities()).unwrap();
            let mut far = Side::new(device, Sharing::Shared);
            join(&mut near, &mut far.pair, Access::all());
            near.post_empty_receives(1).unwrap();
            (near, far)
        })
        .collect();
    for (index, (near, far)) in spokes.iter_mut().enumerate().rev() {
        far.post(1, hub.write_at(0, Some(index as u32)), 0, 4);
        let expected = Completion::new(0, near.number(), arrived(4, index as u32));
        assert_eq!(poll_for(&mut arrivals, TIMEOUT), Some(expected));
    }
    assert_ne!(spokes[0].0.number(), spokes[1].0.number());

    let (near, far) = &mut spokes[0];
    let request = SendRequest::new(far.write_at(0, None), Payload::Inline(b"x"));
    near.post_send(request.signalled(7)).unwrap();
    assert_eq!(
        poll_for(&mut arrivals, QUIET),
        None,
        "sends have their own queue"
    );
    let mut sends = hub.queue;
    assert_eq!(poll_for(&mut sends, TIMEOUT).map(|done| done.id), Some(7));
}

pub fn empty_writes_need_no_inline_room_key_or_buffer<P: Provider>(device: &Device<P>) {
    const RECEIVES: u32 = 100;
    let mut bare = Capacities::default();
    bare.receive_requests = RECEIVES;
    bare.receive_segments = 0;
    bare.inline_bytes = 0;
    let [mut a, mut b] = [(); 2].map(|()| {
        let mut side = Side::new(device, Sharing::Shared);
        side.pair = QueuePair::new(&side.domain, &side.queue, &side.queue, bare).unwrap();
        side
    });
    join(&mut a.pair, &mut b.pair, Access::all());
    b.pair.post_empty_receives(RECEIVES).unwrap();

    let to = RemoteAddress::default();
    let immediates = [None].into_iter().chain((0..RECEIVES).map(Some));
    for immediate in immediates {
        let request = SendRequest::new(Operation::Write { to, immediate }, Payload::Inline(&[]));
        a.pair.post_send(request.signalled(1)).unwrap();
        a.expect(1, Ok(CompletionKind::Written));
    }
    (0..RECEIVES).for_each(|immediate| b.expect(0, arrived(0, immediate)));
    b.expect_nothing();
}

pub fn empty_segments_carry_nothing<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    a.fill(0, b"abcdef");
    let scatter = [(50, 0), (0, 8)].map(|(at, len)| b.region.segment(at, len));
    b.pair.post_receive(1, &scatter).unwrap();
    let gather = [(0, 2), (2, 0), (4, 2)].map(|(at, len)| a.region.segment(at, len));
    a.post_list(1, SEND, &gather);
    b.expect(1, received(4));
    assert_eq!(b.bytes(0, 5), b"abef\0");
}

pub fn a_full_send_queue_refuses_and_loses_nothing<P: Provider>(device: &Device<P>) {
    let [mut a, mut b] = [(); 2].map(|()| Side::new(device, Sharing::Shared));
    let mut sends = CompletionQueue::new(device, 1024).unwrap();
    a.pair = QueuePair::new(&a.domain, &sends, &a.queue, capacities()).unwrap();
    join_with(&mut a.pair, &mut b.pair, Access::all(), Retries::default());
    // A NIC holds everything behind a request that finds no receive. A synchronous device
    // fills up with completions instead.
    let is_held = !device.attributes().synchronous;
    let (blocker, write) = (b.write_at(0, Some(0)), b.write_at(0, None));
    let mut post = |id: u64| {
        let operation = if is_held && id == 0 { blocker } else { write };
        let request = SendRequest::new(operation, Payload::Inline(b"x"));
        a.pair.post_send(request.signalled(id))
    };

    let (taken, refusal) = (0..=1024)
        .find_map(|id| Some((id, post(id).err()?)))
        .unwrap();
    assert_eq!(refusal, PostError::QueueFull);
    assert!(taken >= DEPTH.into());
    b.pair.post_empty_receives(1).unwrap();
    let mut expect = |id| {
        let done = poll_for(&mut sends, TIMEOUT).unwrap();
        assert_eq!((done.id, done.outcome), (id, Ok(CompletionKind::Written)));
    };
    (0..taken).for_each(&mut expect);
    post(u64::MAX).unwrap();
    expect(u64::MAX);
}
