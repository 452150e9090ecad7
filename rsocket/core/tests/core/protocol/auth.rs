//! The key challenge between hosts, with every part of it altered in turn.

use std::net::SocketAddr;

use rsocket_core::config::key_file;
use rsocket_core::protocol::auth::{AuthContext, AuthError, EncodedHello, Nonce, QueuePairId};
use rsocket_core::protocol::key::Key;

const SIDES: [QueuePairId; 2] = [
    QueuePairId {
        number: 17,
        sequence: 0xab_cdef,
    },
    QueuePairId {
        number: 18,
        sequence: 0x12_3456,
    },
];
const NONCES: [Nonce; 2] = [[0x11; 16], [0x22; 16]];
const ANSWER: EncodedHello = [7; 40];

fn key() -> Key {
    key_file::parse(b"0123456789abcdef0123456789abcdef").unwrap()
}

/// Its first window is empty, as it is beside TCP.
fn greeting() -> EncodedHello {
    std::array::from_fn(|index| if index < 24 { index as u8 + 1 } else { 0 })
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn connection(key: Option<&Key>) -> AuthContext<'_> {
    AuthContext {
        caller: address("192.0.2.1:6379"),
        listener: address("192.0.2.2:50000"),
        key,
    }
}

/// One exchange, as each end sees it.
#[derive(Clone, Copy)]
struct Exchange<'key> {
    ends: [AuthContext<'key>; 2],
    sides: [[QueuePairId; 2]; 2],
    nonces: [Nonce; 2],
}

impl<'key> Exchange<'key> {
    fn honest(key: &'key Key) -> Self {
        Self {
            ends: [connection(Some(key)); 2],
            sides: [SIDES; 2],
            nonces: NONCES,
        }
    }

    /// `carry` may change each of the three messages on its way.
    fn run(self, mut carry: impl FnMut(usize, &mut [u8])) -> Result<(), AuthError> {
        let (mut request, asked) = self.ends[0].request(&greeting(), self.nonces[0]);
        carry(0, &mut request);
        let (heard, challenge) = self.ends[1].verify_request(&request)?;
        assert_eq!(heard, greeting());
        let (mut reply, expected) = challenge
            .unwrap()
            .reply(self.sides[1], ANSWER, self.nonces[1]);
        carry(1, &mut reply);
        let mut proof = asked.unwrap().prove(self.sides[0], &reply)?;
        carry(2, &mut proof);
        expected.check(&proof)
    }

    fn messages(self) -> Vec<Vec<u8>> {
        let mut messages = Vec::new();
        self.run(|_, message| messages.push(message.to_vec()))
            .unwrap();
        messages
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The tags were worked out with Python's `hmac`.
#[test]
fn the_messages_are_those_that_every_release_expects() {
    let [request, reply, proof] = &Exchange::honest(&key()).messages()[..] else {
        panic!("there are three messages");
    };
    let heading = b"rsk4\x18\xeb\xc3\x50";
    assert_eq!(
        request[..48],
        [heading, &greeting()[..24], &NONCES[0]].concat()
    );
    assert_eq!(hex(&request[48..]), "472fd6f0d3ec9f55");
    assert_eq!(reply[..56], [&ANSWER[..], &NONCES[1]].concat());
    assert_eq!(
        hex(&reply[56..]),
        "16078966ccb7144e37fbb5bc2e9bbfd837bf4c18ec7e502fef83d6dd6b890bcc"
    );
    assert_eq!(
        hex(proof),
        "2fe7179d9d6b691058c5b34b4cfa09e5b2437360e76ba03e0f881330d18c83ed"
    );
    let (open, _) = connection(None).request(&greeting(), NONCES[0]);
    assert_eq!(open, [b"rsk3\x18\xeb\xc3\x50", &greeting()[..]].concat());
}

#[test]
fn no_bit_of_any_message_can_be_changed() {
    let key = key();
    let exchange = Exchange::honest(&key);
    for (which, message) in exchange.messages().iter().enumerate() {
        for bit in 0..message.len() * 8 {
            let flip = |index, message: &mut [u8]| {
                if index == which {
                    message[bit / 8] ^= 1 << (bit % 8);
                }
            };
            assert!(exchange.run(flip).is_err(), "bit {bit} of message {which}");
        }
    }
}

#[test]
fn a_replay_convinces_neither_end() {
    let key = key();
    let recorded = Exchange::honest(&key).messages();
    let mut later = Exchange::honest(&key);
    later.nonces[0][0] ^= 1;
    let old_reply = |index, message: &mut [u8]| {
        if index == 1 {
            message.copy_from_slice(&recorded[1]);
        }
    };
    assert_eq!(later.run(old_reply), Err(AuthError::BadProof));

    let (_, challenge) = connection(Some(&key)).verify_request(&recorded[0]).unwrap();
    let (reply, expected) = challenge.unwrap().reply(SIDES, ANSWER, [0x33; 16]);
    // Nor does the listener's own tag, sent back to it.
    for proof in [&recorded[2][..], &reply[56..]] {
        let checked = expected.check(proof.try_into().unwrap());
        assert_eq!(checked, Err(AuthError::BadProof));
    }
}

#[test]
fn a_go_between_with_queue_pairs_of_its_own_is_found_out() {
    let key = key();
    let changes: [fn(&mut [QueuePairId; 2]); 5] = [
        |sides| sides[0].number += 1,
        |sides| sides[1].number += 1,
        |sides| sides[0].sequence += 1,
        |sides| sides[1].sequence += 1,
        |sides| sides.reverse(),
    ];
    for change in changes {
        let mut exchange = Exchange::honest(&key);
        change(&mut exchange.sides[1]);
        assert_eq!(exchange.run(|_, _| {}), Err(AuthError::BadProof));
    }
}

#[test]
fn a_request_is_good_for_its_own_connection_alone() {
    let key = key();
    for (caller, listener, outcome) in [
        ("[::ffff:192.0.2.1]:6379", "192.0.2.2:50000", None),
        (
            "192.0.2.3:6379",
            "192.0.2.2:50000",
            Some(AuthError::WrongKey),
        ),
        (
            "192.0.2.1:6379",
            "192.0.2.3:50000",
            Some(AuthError::WrongKey),
        ),
        (
            "192.0.2.1:6379",
            "192.0.2.2:50001",
            Some(AuthError::OtherConnection),
        ),
    ] {
        let mut exchange = Exchange::honest(&key);
        (exchange.ends[1].caller, exchange.ends[1].listener) = (address(caller), address(listener));
        assert_eq!(exchange.run(|_, _| {}).err(), outcome);
    }
}

#[test]
fn both_ends_learn_why_their_keys_do_not_match() {
    use AuthError::{PeerLacksKey, WeLackKey, WrongKey};
    let (ours, other) = (key(), key_file::parse(&[b'x'; 32]).unwrap());
    for (callers, listeners, found, told) in [
        (Some(&other), Some(&ours), WrongKey, WrongKey),
        (None, Some(&ours), PeerLacksKey, WeLackKey),
        (Some(&ours), None, WeLackKey, PeerLacksKey),
    ] {
        let (request, _) = connection(callers).request(&greeting(), NONCES[0]);
        assert_eq!(
            connection(listeners).verify_request(&request).err(),
            Some(found)
        );
        assert_eq!(AuthError::from_refusal(&found.to_refusal()), Some(told));
    }
}

#[test]
fn an_introduction_of_a_later_release_is_refused_as_such() {
    let (mut request, _) = connection(None).request(&greeting(), NONCES[0]);
    request[3] = b'1';
    let heard = connection(None).verify_request(&request).err();
    assert_eq!(heard, Some(AuthError::OtherRelease));
    assert_eq!(AuthError::from_refusal(b"rsk!\x63"), heard);
}
