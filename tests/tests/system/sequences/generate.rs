//! Random lists of the steps that `src/bin/sequence` takes.

use std::fmt::Debug;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::Union;
use proptest::string::string_regex;
use rsocket_tests::sys::{RecvCall, SendCall, WaitCall};

/// Steps as regular expressions, each with its weight.
type Steps = &'static [(u32, &'static str)];

/// Steps that leave the connection fit to be accelerated.
const EVERYDAY: Steps = &[
    (24, "END send SEND SIZE"),
    (16, "END recv RECV SIZE"),
    (
        8,
        "END send (send|sendmsg)(\\+dontwait)?(\\+nosignal)?(\\+more)? SIZE",
    ),
    (
        12,
        "END recv (recv|recvmsg)(\\+peek)?(\\+waitall)?(\\+dontwait)? SIZE",
    ),
    (3, "END recv recv(\\+trunc|\\+trunc\\+peek|\\+oob) SIZE"),
    (6, "END send (sendfile|splice) SIZE"),
    (6, "END recv (batch|splice) SIZE"),
    (5, "END fionread"),
    (8, "poll WAIT EVENTS (0|0|1)"),
    (
        8,
        "END watch (inner|other) EVENTS (level|edge|edge|exclusive)",
    ),
    (12, "wait (inner|other|outer)"),
    (1, "END unwatch (inner|other)"),
    (2, "nest (level|edge)"),
    (2, "poll-set WAIT"),
    (3, "END nonblocking (fcntl|ioctl) (0|1|1)"),
    (2, "END low-water 1"),
    (3, "END dup (dup|dup3|fcntl)"),
    (3, "END close-copy (oldest|newest)"),
    (2, "END drain"),
    (3, "END sleep-in (RECV|WAIT) SIZE"),
    (4, "chat [1-6]?[0-9]"),
    (3, "upgrade"),
    (1, "END send send LARGE"),
    (1, "END fill"),
    (2, "END stream SEND RECV LARGE"),
    (3, "fork [0-5] CHILD_ENDING"),
    (1, "move-to-child"),
    (
        5,
        "END interrupt (cancel|async-cancel|jump|signal|restart) (read|readv|recvmsg|poll|ppoll|select|pselect|epoll|edge) WHEN SIZE",
    ),
    (
        1,
        "END interrupt (masked|unmasked) (ppoll|pselect|epoll|edge) WHEN SIZE",
    ),
    (
        1,
        "END interrupt (cancel|async-cancel|jump|signal|restart) (write|writev|sendmsg) (busy|busy|spinning|asleep) SIZE",
    ),
    (1, "END dup2-race same SIZE"),
    (1, "END reconnect"),
    (3, "END get-option OPTION LENGTH"),
    (4, "END set-option OPTION LENGTH VALUE"),
];

/// After these it may stay on TCP.
const LEAVING: Steps = &[
    (6, "END watch (inner|other) EVENTS (one-shot|edge-one-shot)"),
    (3, "END exec (spawn|fork|stdin) (plain|preloaded) SIZE"),
    (3, "END low-water [1-9][0-9]{0,3}"),
    (2, "END pass"),
    (1, "END fdopen SIZE"),
    (1, "END urgent"),
    (2, "END dup2-race file SIZE"),
    // The options that act on unread bytes are too few to be met often by chance.
    (
        2,
        "END set-option (socket (18|29|37|42|42)|tcp (19|31)) 4 VALUE",
    ),
    (1, "END get-option tcp 35 64"),
];

const ENDING: Steps = &[
    (4, "END close"),
    (4, "END shutdown (write|write|read|both)"),
    (2, "END linger (0|0|1)"),
    (2, "END error"),
    (2, "END leave-to-child [0-3] CHILD_ENDING"),
];

fn any_of(calls: &[impl Debug]) -> String {
    let names: Vec<_> = calls.iter().map(|call| format!("{call:?}")).collect();
    format!("({})", names.join("|").to_lowercase())
}

fn step(choices: Steps) -> BoxedStrategy<String> {
    let words = [
        ("CHILD_ENDING", "(_exit|exit|kill|exec)"),
        ("SEND", &any_of(&SendCall::ALL)),
        ("RECV", &any_of(&RecvCall::ALL)),
        ("WAIT", &any_of(&WaitCall::ALL)),
        ("END", "(client|server)"),
        (
            "EVENTS",
            "(in|in|in\\+out|in\\+rdhup|out|rdhup|in\\+out\\+pri\\+rdhup)",
        ),
        // Every order of magnitude is as likely, and the rings' own sizes are singled out.
        (
            "SIZE",
            "([0-9]|[1-9][0-9]{1,2}|[1-9][0-9]{1,3}|[1-6][0-9]{3,4}|(819[1-3]|3276[7-9]))",
        ),
        ("WHEN", "(busy|spinning|asleep|woken)"),
        // Each range ends a little past Linux's last option. The firewall's own start at IP's 64.
        (
            "OPTION",
            "(socket [0-8][0-9]|socket [0-8][0-9]|ip [0-5][0-9]|tcp [0-4][0-9])",
        ),
        ("LENGTH", "(4|4|4|4|8|16|64|[0-9])"),
        (
            "VALUE",
            "(0|1|1|-1|[2-9]|[1-9][0-9]{1,2}|-?[1-9][0-9]{3,8})",
        ),
        ("LARGE", "([1-9][0-9]{5}|[1-3][0-9]{6})"),
    ];
    let expand = |&(weight, pattern): &(u32, &str)| {
        let replace = |text: String, (word, meaning): &(&str, &str)| text.replace(word, meaning);
        let pattern = words.iter().fold(pattern.to_owned(), replace);
        (weight, string_regex(&pattern).expect("a valid pattern"))
    };
    Union::new_weighted(choices.iter().map(expand).collect()).boxed()
}

/// Most sequences upgrade early. Some then leave the ring, and some end in mid-stream.
pub fn sequence() -> impl Strategy<Value = Vec<String>> {
    let [everyday, leaving, ending] = [EVERYDAY, LEAVING, ENDING].map(step);
    let mixed = prop_oneof![40 => everyday.clone(), 2 => leaving.clone(), 1 => ending.clone()];
    let last = prop_oneof![6 => everyday.clone(), 3 => ending, 1 => leaving];
    let sometimes = |chance, steps| {
        proptest::option::weighted(chance, steps).prop_map(Option::unwrap_or_default)
    };
    // A socket that dies in its upgrade may take the new connection's peer for its own.
    let early_reset = vec![
        step(&[(1, "chat (4[6-9]|50)")]),
        step(&[(1, "END reconnect")]),
    ];
    let parts = [
        vec(everyday.clone(), 0..6).boxed(),
        sometimes(0.15, early_reset.boxed()).boxed(),
        sometimes(0.9, Just(vec!["upgrade".to_owned()]).boxed()).boxed(),
        vec(everyday, 0..30).boxed(),
        sometimes(0.5, vec(mixed, 0..30).boxed()).boxed(),
        sometimes(0.5, vec(last, 0..15).boxed()).boxed(),
    ];
    (parts, proptest::bool::weighted(0.85)).prop_map(|(parts, keeps_to_the_ring)| {
        match keeps_to_the_ring {
            true => keep_to_the_ring(parts.concat()),
            false => parts.concat(),
        }
    })
}

/// Upgrades again after each fork and new connection, and grows the rings after each upgrade.
fn keep_to_the_ring(steps: Vec<String>) -> Vec<String> {
    let (mut all, mut steps) = (Vec::new(), steps.into_iter());
    while let Some(step) = steps.next() {
        all.push(step.clone());
        match step.split(' ').collect::<Vec<_>>()[..] {
            ["fork", count, _] => all.extend(steps.by_ref().take(count.parse().expect("a count"))),
            ["move-to-child"] | [_, "reconnect"] => {}
            ["upgrade"] => _ = all.pop(),
            _ => continue,
        }
        all.extend(["upgrade", "grow"].map(String::from));
    }
    all
}
