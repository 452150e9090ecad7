//! Conformance cases for completion channels: arming a queue, and sleeping until it has work.

use rsocket_verbs::{
    Access, ChannelEvent, Completion, CompletionChannel, CompletionKind, CompletionQueue, Device,
    Failure, Provider, QueuePair, Sharing, Transition,
};

use super::fixture::{
    DEPTH, QUIET, SEND, Side, TAG, TIMEOUT, arrived, capacities, is_readable, join, received,
    rounds,
};

#[track_caller]
fn expect_event<P: Provider>(channel: &CompletionChannel<P>, tag: u64) {
    assert!(is_readable(channel, TIMEOUT));
    assert_eq!(
        channel.next_event().unwrap(),
        Some(ChannelEvent::Completions { tag })
    );
    assert_eq!(channel.next_event().unwrap(), None);
}

pub fn only_an_armed_queue_raises_an_event<P: Provider>(device: &Device<P>) {
    for sharing in [Sharing::Shared, Sharing::Dedicated] {
        let (mut a, mut b) = Side::connected(device, sharing);
        b.pair.post_empty_receives(3).unwrap();
        a.post(1, b.write_at(0, Some(1)), 0, 1);
        a.expect(1, Ok(CompletionKind::Written));
        assert!(!is_readable(&b.channel, QUIET), "the queue was never armed");

        b.queue.arm().unwrap();
        a.post(2, b.write_at(0, Some(2)), 0, 1);
        expect_event(&b.channel, TAG);

        a.post(3, b.write_at(0, Some(3)), 0, 1);
        assert!(
            !is_readable(&b.channel, QUIET),
            "arming lasts for one event"
        );
        (1..=3).for_each(|immediate| b.expect(0, arrived(1, immediate)));
    }
}

pub fn a_shared_channel_names_the_queue<P: Provider>(device: &Device<P>) {
    let (mut a, mut hub) = Side::connected(device, Sharing::Shared);
    let mut queue = CompletionQueue::with_channel(&hub.channel, DEPTH, u64::MAX).unwrap();
    let mut pair = QueuePair::new(&hub.domain, &queue, &queue, capacities()).unwrap();
    // Arming holds for a pair that is connected later.
    queue.arm().unwrap();
    hub.queue.arm().unwrap();
    let mut b = Side::new(device, Sharing::Shared);
    join(&mut pair, &mut b.pair, Access::all());
    pair.post_empty_receives(1).unwrap();
    hub.pair.post_empty_receives(1).unwrap();

    b.post_list(1, SEND, &[]);
    expect_event(&hub.channel, u64::MAX);
    a.post_list(1, SEND, &[]);
    expect_event(&hub.channel, TAG);
}

pub fn a_send_completion_raises_an_event<P: Provider>(device: &Device<P>) {
    let (mut a, b) = Side::connected(device, Sharing::Shared);
    a.queue.arm().unwrap();
    a.post(1, b.write_at(0, None), 0, 1);
    expect_event(&a.channel, TAG);
    a.expect(1, Ok(CompletionKind::Written));
}

pub fn a_flush_raises_an_event<P: Provider>(device: &Device<P>) {
    let (mut a, _b) = Side::connected(device, Sharing::Shared);
    a.pair.post_empty_receives(1).unwrap();
    a.queue.arm().unwrap();
    a.pair.modify(Transition::Error).unwrap();
    expect_event(&a.channel, TAG);
    a.expect(0, Err(Failure::Flushed));
}

pub fn a_queue_can_be_dropped_with_its_event_taken_or_not<P: Provider>(device: &Device<P>) {
    for is_taken in [true, false] {
        let (mut a, b) = Side::connected(device, Sharing::Shared);
        a.queue.arm().unwrap();
        a.post(1, b.write_at(0, None), 0, 1);
        assert!(is_readable(&a.channel, TIMEOUT));
        if is_taken {
            expect_event(&a.channel, TAG);
        }
        let (done, dropped) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            drop(a);
            done.send(())
        });
        dropped
            .recv_timeout(TIMEOUT)
            .expect("dropping the queue hangs");
    }
}

pub fn a_sleeper_misses_no_message<P: Provider>(device: &Device<P>) {
    let rounds = u64::from(rounds(device, 5000));
    let (mut a, mut b) = Side::connected(device, Sharing::Dedicated);
    a.receive(0, 0, 8);
    b.receive(0, 0, 8);
    let play = |side: &mut Side<P>, serves: bool| {
        for round in 0..rounds {
            if serves {
                side.post(round, SEND, 8, 8);
            }
            let mut completion = sleep_for_completion(side);
            while completion.outcome == Ok(CompletionKind::Sent) {
                completion = sleep_for_completion(side);
            }
            assert_eq!((completion.id, completion.outcome), (round, received(8)));
            side.receive(round + 1, 0, 8);
            if !serves {
                side.post(round, SEND, 8, 8);
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(&mut a, true));
        play(&mut b, false);
    });
}

fn sleep_for_completion<P: Provider>(side: &mut Side<P>) -> Completion {
    loop {
        side.queue.arm().unwrap();
        if let Some(completion) = side.queue.poll() {
            return completion;
        }
        assert!(is_readable(&side.channel, TIMEOUT), "a wake-up was lost");
        side.channel.next_event().unwrap();
    }
}
