//! Fuzzes the key handshake between hosts, as a caller or a listener that lacks the key.

use std::sync::LazyLock;

use rsocket_core::config::key_file;
use rsocket_core::protocol::auth::{AuthContext, AuthError, QueuePairId};
use rsocket_core::protocol::key::Key;

use crate::target::{Target, reach, reach_if};

static KEY: LazyLock<Key> = LazyLock::new(|| key_file::parse(&[b'k'; 32]).expect("a key"));

pub const TARGET: Target = Target {
    name: "introduction",
    goals: &[
        "an open request",
        "a wrong key",
        "another release",
        "a refusal",
    ],
    body: |input| {
        let connection = |key| AuthContext {
            caller: ([192, 0, 2, 1], 6379).into(),
            listener: ([192, 0, 2, 2], 50_000).into(),
            key,
        };
        reach_if(
            connection(None).verify_request(input).is_ok(),
            "an open request",
        );
        match connection(Some(&KEY)).verify_request(input) {
            Ok(_) => panic!("a request was forged"),
            Err(AuthError::WrongKey) => reach("a wrong key"),
            Err(AuthError::OtherRelease) => reach("another release"),
            Err(_) => {}
        }
        let sides = [QueuePairId {
            number: 1,
            sequence: 2,
        }; 2];
        let (_, challenge) = connection(Some(&KEY)).request(&[0; 40], [0; 16]);
        let proof = challenge.expect("it has a key").prove(sides, input);
        assert_eq!(proof, Err(AuthError::BadProof));
        reach_if(AuthError::from_refusal(input).is_some(), "a refusal");
    },
};
