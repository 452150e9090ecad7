//! Models the `shm` inbox: a sender's commit that races the receiver's freeze, or its request for a wake-up.

use std::fs::File;
use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;
use rsocket_models::shm::arena::Arena;
use rsocket_models::shm::channel::RINGS;
use rsocket_models::shm::domain::Domain;
use rsocket_models::shm::receiver::Receiver;
use rsocket_models::shm::sender::Sender;
use rsocket_verbs::{
    Access, Capacities, CompletionKind, Descriptor, Endpoint, Failure, Operation, Path, Payload,
    RemoteAddress,
};

/// The reader's side, and the ring. loom objects to any use of a cell that races with another.
struct Link {
    receiver: Receiver,
    ring: Vec<Cell<u32>>,
}

// SAFETY: loom runs one thread at a time, and checks the cells itself.
#[allow(unsafe_code)]
unsafe impl Sync for Link {}

impl Link {
    fn new(receives: u32) -> (Arc<Self>, Sender) {
        let domain = Arc::new(Domain {
            arena: Arena::create(),
        });
        let mut capacities = Capacities::default();
        (capacities.receive_requests, capacities.receive_segments) = (receives, 0);
        let receiver = Receiver::new(&domain, capacities).unwrap();
        receiver.open(Access::all());
        receiver.post_empty(receives).unwrap();

        let any_file = || Descriptor::transient(File::open("/dev/null").unwrap().into());
        let mut peer = Endpoint::default();
        (peer.number, peer.sequence) = (receiver.number, receiver.incarnation());
        peer.memory = Some(any_file());
        let mut path = Path::to(peer);
        path.doorbell = Some(Arc::new(any_file()));
        RINGS.set(0);
        let ring = (0..3).map(|_| Cell::new(0)).collect();
        (
            Arc::new(Self { receiver, ring }),
            Sender::new(path).unwrap(),
        )
    }

    fn send(&self, sender: &mut Sender, index: u32) -> Result<(), Failure> {
        self.ring[index as usize].set(100 + index);
        let write = Operation::Write {
            to: RemoteAddress::default(),
            immediate: Some(index),
        };
        let arena = &self.receiver.domain().arena;
        sender.execute(arena, write, Payload::Inline(&[])).map(drop)
    }

    /// Takes all that has come after the first `taken` messages, and returns the new count.
    fn take(&self, mut taken: u32) -> u32 {
        while let Some(completion) = self.receiver.take() {
            let Ok(CompletionKind::WriteArrived { immediate, .. }) = completion.outcome else {
                panic!("{completion:?}");
            };
            assert_eq!(
                (immediate, self.ring[taken as usize].get()),
                (taken, 100 + taken)
            );
            taken += 1;
        }
        taken
    }

    /// Sends until it is refused, and returns how many messages were accepted.
    fn start_sender(self: &Arc<Self>, mut sender: Sender, count: u32) -> thread::JoinHandle<u32> {
        let link = Arc::clone(self);
        thread::spawn(move || {
            let refused = (0..count).find(|&index| link.send(&mut sender, index).is_err());
            // Otherwise it would reset the connection, where it should go on by TCP.
            assert!(refused.is_none() || sender.is_frozen());
            refused.unwrap_or(count)
        })
    }
}

#[test]
fn a_reader_that_freezes_has_exactly_what_the_sender_was_told() {
    loom::model(|| {
        let (link, sender) = Link::new(3);
        let sending = link.start_sender(sender, 3);
        let early = link.take(0);
        link.receiver.freeze();
        let taken = link.take(early);
        assert_eq!(taken, sending.join().unwrap());
        assert_eq!(link.take(taken), taken);
    });
}

#[test]
fn a_freeze_that_follows_an_arming_is_as_exact() {
    loom::model(|| {
        let (link, sender) = Link::new(3);
        let sending = link.start_sender(sender, 2);
        link.receiver.arm();
        link.receiver.freeze();
        assert_eq!(link.take(0), sending.join().unwrap());
    });
}

#[test]
fn a_poller_on_another_thread_takes_nothing_that_a_freeze_refused() {
    loom::model(|| {
        let (link, sender) = Link::new(3);
        let sending = link.start_sender(sender, 1);
        let polled = Arc::clone(&link);
        let polling = thread::spawn(move || polled.take(0));
        link.receiver.freeze();
        let early = polling.join().unwrap();
        assert_eq!(link.take(early), sending.join().unwrap());
    });
}

#[test]
fn a_reader_that_arms_either_sees_a_message_or_is_woken_for_it() {
    loom::model(|| {
        let (link, sender) = Link::new(3);
        let sending = link.start_sender(sender, 3);
        let before = link.take(0);
        link.receiver.arm();
        let sleeps = link.take(before) == before;
        let sent = sending.join().unwrap();
        assert!(RINGS.get() <= 1);
        assert!(
            !sleeps || before == sent || RINGS.get() == 1,
            "it sleeps for ever"
        );
    });
}

#[test]
fn a_slot_is_armed_and_filled_again_on_the_next_lap() {
    loom::model(|| {
        let (link, mut sender) = Link::new(1);
        for index in 0..2 {
            link.send(&mut sender, index).unwrap();
            assert_eq!(link.take(index), index + 1);
            link.receiver.post_empty(1).unwrap();
        }
        let sent = Arc::clone(&link);
        let sending = thread::spawn(move || sent.send(&mut sender, 2).unwrap());
        link.receiver.arm();
        let sleeps = link.take(2) == 2;
        sending.join().unwrap();
        assert!(!sleeps || RINGS.get() == 1, "it sleeps for ever");
    });
}
