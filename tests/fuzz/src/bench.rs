//! Fuzzes the parser of the control lines that the client and server of `rsocket bench` exchange.

use crate::target::{Target, reach, reach_if};

pub const TARGET: Target = Target {
    name: "bench",
    goals: &[
        "a line is refused",
        "a round is asked for",
        "a host is described",
    ],
    body: |line| match rsocket_bench::restate_message(line) {
        None => reach("a line is refused"),
        Some(restated) => {
            assert!(
                !restated.contains(char::is_control),
                "it would reach a terminal"
            );
            let again = rsocket_bench::restate_message(restated.as_bytes());
            assert!(again.is_some(), "{restated} is not read back");
            reach_if(
                restated.contains(r#""request":"start""#),
                "a round is asked for",
            );
            reach_if(
                restated.contains(r#""reply":"welcome""#),
                "a host is described",
            );
        }
    },
};
