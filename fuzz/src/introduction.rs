//! What a caller or a listener on a card says, to an end whose key it does not have.

use std::sync::LazyLock;

use rsocket_core::protocol::introduction::{Distrust, Introduction, Side};
use rsocket_core::protocol::key::Key;

use crate::target::{Target, reach, reach_if};

static KEY: LazyLock<Key> = LazyLock::new(|| Key::parse(&[b'k'; 32]).expect("a key"));

pub const TARGET: Target = Target {
    name: "introduction",
    goals: &[
        "an open request",
        "a wrong key",
        "another release",
        "a refusal",
    ],
    body: |input| {
        let connection = |key| Introduction {
            caller: ([192, 0, 2, 1], 6379).into(),
            listener: ([192, 0, 2, 2], 50_000).into(),
            key,
        };
        reach_if(connection(None).hear(input).is_ok(), "an open request");
        match connection(Some(&KEY)).hear(input) {
            Ok(_) => panic!("a request was forged"),
            Err(Distrust::WrongKey) => reach("a wrong key"),
            Err(Distrust::OtherRelease) => reach("another release"),
            Err(_) => {}
        }
        let sides = [Side {
            number: 1,
            sequence: 2,
        }; 2];
        let (_, challenge) = connection(Some(&KEY)).request(&[0; 40], [0; 16]);
        let proof = challenge.expect("it has a key").prove(sides, input);
        assert_eq!(proof, Err(Distrust::Unproved));
        reach_if(Distrust::from_refusal(input).is_some(), "a refusal");
    },
};
