//! Conformance cases for requests that fail, and the state of the queue pair afterwards.

use rsocket_verbs::{
    Access, Completion, CompletionKind, Device, Failure, Freeze, MemoryRegion, Operation, Payload,
    PostError, Provider, RemoteAddress, Segment, SendRequest, Sharing, State, Transition,
};

use super::fixture::{DEPTH, REGION, SEND, Side, arrived, contents, join, pattern, rounds};

fn write(to: RemoteAddress) -> Operation {
    let immediate = None;
    Operation::Write { to, immediate }
}

#[track_caller]
fn expect_failure<P: Provider>(side: &mut Side<P>, id: u64, failure: Failure) {
    side.expect(id, Err(failure));
    assert_eq!(side.pair.state(), State::Error);
}

/// For a failure that Soft-RoCE reports as `instead`.
#[track_caller]
fn expect_failure_or<P: Provider>(side: &mut Side<P>, id: u64, failure: Failure, instead: Failure) {
    let completion = side.completion();
    let is_excused =
        side.domain.device().attributes().is_software && completion.outcome == Err(instead);
    let failure = if is_excused { instead } else { failure };
    assert_eq!(
        completion,
        Completion::new(id, side.pair.number(), Err(failure))
    );
    assert_eq!(side.pair.state(), State::Error);
}

pub fn remote_keys_ranges_and_rights_are_checked<P: Provider>(device: &Device<P>) {
    let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    type Aim = fn(RemoteAddress) -> Operation;
    let cases: [(Access, Aim); 6] = [
        (Access::all(), |to| {
            write(RemoteAddress { key: !to.key, ..to })
        }),
        (Access::all(), |to| write(to.offset(4096 - 7))),
        (Access::all(), |to| write(to.offset(u64::MAX))),
        (Access::all(), |to| {
            write(RemoteAddress {
                address: u64::MAX - 3,
                ..to
            })
        }),
        (Access::LOCAL_WRITE | Access::REMOTE_READ, write),
        (writable, |from| Operation::Read { from }),
    ];
    for (access, operation) in cases {
        let (mut a, b) = Side::connected(device, Sharing::Shared);
        let target = MemoryRegion::allocate(&b.domain, 4096, access).unwrap();
        a.fill(0, &pattern(8));
        a.post(1, operation(target.remote_address()), 0, 8);
        expect_failure(&mut a, 1, Failure::RemoteAccess);
        assert_eq!(contents(&target, 0, 4096), [0; 4096]);
        assert_eq!(a.bytes(0, 8), pattern(8));
    }
}

pub fn the_pair_limits_remote_access<P: Provider>(device: &Device<P>) {
    let [mut a, mut b] = [(); 2].map(|()| Side::new(device, Sharing::Shared));
    join(&mut a.pair, &mut b.pair, Access::REMOTE_READ);
    a.fill(0, &pattern(8));
    a.post(1, b.write_at(0, None), 0, 8);
    // Devices differ in which of the two they report.
    let failure = a.completion().outcome.unwrap_err();
    assert!(matches!(
        failure,
        Failure::RemoteAccess | Failure::RemoteInvalidRequest
    ));
    assert_eq!(b.bytes(0, 8), [0; 8]);
}

pub fn a_dropped_region_is_out_of_reach<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    let allocate = || MemoryRegion::allocate(&b.domain, 4096, Access::all()).unwrap();
    let stale = allocate().remote_address();
    let successor = allocate();
    a.fill(0, &pattern(8));
    let key = stale.key;
    a.post(
        1,
        write(RemoteAddress {
            key,
            ..successor.remote_address()
        }),
        0,
        8,
    );
    expect_failure(&mut a, 1, Failure::RemoteAccess);
    assert_eq!(contents(&successor, 0, 8), [0; 8]);
}

pub fn local_keys_ranges_and_rights_are_checked<P: Provider>(device: &Device<P>) {
    let cases: [fn(Segment) -> Segment; 2] = [
        |good| Segment {
            key: !good.key,
            ..good
        },
        |good| Segment { len: 9, ..good },
    ];
    for spoil in cases {
        let (mut a, b) = Side::connected(device, Sharing::Shared);
        // A failure completes even when the request is unsignalled.
        let list = [spoil(a.region.segment(REGION - 8, 8))];
        let request = SendRequest::new(b.write_at(0, None), Payload::Segments(&list));
        a.pair.post_send(request).unwrap();
        // Soft-RoCE fails the pair first, and then flushes the culprit with the rest.
        expect_failure_or(&mut a, 0, Failure::LocalProtection, Failure::Flushed);
    }

    let (mut a, b) = Side::connected(device, Sharing::Shared);
    let read_only = MemoryRegion::allocate(&a.domain, 8, Access::empty()).unwrap();
    b.fill(0, &pattern(8));
    let from = b.region.remote_address();
    a.post_list(1, Operation::Read { from }, &[read_only.segment(0, 8)]);
    expect_failure(&mut a, 1, Failure::LocalProtection);
    assert_eq!(contents(&read_only, 0, 8), [0; 8]);
}

pub fn a_short_receive_fails_both_ends<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    a.fill(0, &pattern(9));
    b.receive(1, 0, 8);
    b.receive(2, 100, 100);
    a.post(3, SEND, 0, 9);
    assert!(matches!(
        a.completion().outcome,
        Err(Failure::RemoteInvalidRequest | Failure::RemoteOperation)
    ));
    // Soft-RoCE calls the receive malformed: a "local queue pair operation error".
    expect_failure_or(
        &mut b,
        1,
        Failure::LocalLength,
        Failure::Device { status: 2 },
    );
    b.expect(2, Err(Failure::Flushed));
    assert_eq!(b.bytes(8, 1), [0]);
}

pub fn a_send_with_no_receive_fails<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    a.post(1, SEND, 0, 8);
    expect_failure(&mut a, 1, Failure::ReceiverNotReady);
    b.expect_nothing();
}

pub fn a_peer_that_has_gone_fails_the_request<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    let write = b.write_at(0, None);
    drop(b.pair);
    a.post(1, write, 0, 8);
    expect_failure(&mut a, 1, Failure::RetryExceeded);
}

pub fn an_error_flushes_receives_and_later_posts<P: Provider>(device: &Device<P>) {
    let (mut a, _b) = Side::connected(device, Sharing::Shared);
    a.receive(1, 0, 8);
    a.receive(2, 8, 8);
    a.pair.modify(Transition::Error).unwrap();
    a.expect(1, Err(Failure::Flushed));
    a.expect(2, Err(Failure::Flushed));
    a.post(3, SEND, 0, 8);
    a.expect(3, Err(Failure::Flushed));
    a.receive(4, 0, 8);
    a.expect(4, Err(Failure::Flushed));
    a.expect_nothing();
}

pub fn arrivals_outlive_the_pair<P: Provider>(device: &Device<P>) {
    let (mut a, mut b) = Side::connected(device, Sharing::Shared);
    b.pair.post_empty_receives(2).unwrap();
    a.fill(0, b"last words");
    a.post(1, b.write_at(0, Some(4)), 0, 10);
    a.expect(1, Ok(CompletionKind::Written));
    drop(a);
    b.pair.modify(Transition::Error).unwrap();
    b.expect(0, arrived(10, 4));
    b.expect(0, Err(Failure::Flushed));
    assert_eq!(b.bytes(0, 10), b"last words");
}

pub fn freezing_splits_requests_into_delivered_and_refused<P: Provider>(device: &Device<P>) {
    for round in 0..rounds(device, 200) {
        let (mut a, mut b) = Side::connected(device, Sharing::Shared);
        b.pair.post_empty_receives(DEPTH).unwrap();
        let to = b.region.remote_address();
        let sender = std::thread::spawn(move || {
            let posted = (0..DEPTH).take_while(|&index| {
                let immediate = Some(index);
                let write = Operation::Write { to, immediate };
                let posted = a
                    .pair
                    .post_send(SendRequest::new(write, Payload::Inline(&[])));
                assert!(matches!(posted, Ok(()) | Err(PostError::Frozen)));
                posted.is_ok()
            });
            (posted.count() as u32, a)
        });
        let early = round % 3;
        (0..early).for_each(|index| b.expect(0, arrived(0, index)));
        let freeze = b.pair.freeze();
        let (posted, a) = sender.join().unwrap();
        assert!(freeze == Freeze::Done || posted == DEPTH);
        (early..posted).for_each(|index| b.expect(0, arrived(0, index)));
        assert_eq!(b.queue.poll(), None);

        assert_eq!(a.pair.state(), State::ReadyToSend);
        b.post(1, a.write_at(0, None), 0, 1);
        b.expect(1, Ok(CompletionKind::Written));
    }
}
