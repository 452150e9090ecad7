//! Fuzzes the parsers of the fixed-size records that a peer sends: the greeting, immediate data and the path.

use rsocket_cm::PathRecord;
use rsocket_core::protocol::{Dialect, Hello, Message};

use crate::target::{Target, reach};

pub const TARGET: Target = Target {
    name: "greeting",
    goals: &["a greeting", "a message", "a path"],
    body: |input| {
        if let Ok(hello) = Hello::parse(input) {
            assert_eq!(Hello::parse(&hello.encode()), Ok(hello));
            let _ = hello.after_table();
            reach("a greeting");
        }
        for dialect in [Dialect::Native, Dialect::BesideTcp] {
            if let Some(&bits) = input.first_chunk()
                && let Ok(message) = Message::parse(u32::from_be_bytes(bits), dialect)
            {
                assert_eq!(Message::parse(message.encode(), dialect), Ok(message));
                reach("a message");
            }
        }
        if let Some(path) = input.first_chunk().copied().map(PathRecord::from_bytes) {
            assert_eq!(PathRecord::from_bytes(path.to_bytes()), path);
            reach("a path");
        }
    },
};
