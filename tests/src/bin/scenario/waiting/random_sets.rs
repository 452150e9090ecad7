//! Seeded random changes to several sets, flat or nested, with Linux to say what each wait finds.

use std::thread;
use std::time::Duration;

use libc::{EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, MSG_DONTWAIT};
use rsocket_tests::Random;
use rsocket_tests::sys::{Epoll, WaitCall};

use crate::connection::Steps;
use crate::lane::{Lane, upgraded_pair};
use crate::pattern::seeds;

const STEPS: usize = 1500;
/// A wait that has events to report may leave out others that are newer than this; see `docs/limits.md`.
const LATENESS: Duration = Duration::from_micros(100);

fn run(seed: u64, nests: bool) {
    println!("seed {seed}");
    let mut random = Random(seed);
    let pairs = [(); 3].map(|()| upgraded_pair());
    let sets = [(); 3].map(|()| Epoll::create());
    if nests {
        // A set's first watcher may cost its edge-triggered registrations an extra event.
        for set in &sets {
            expect!(WaitCall::Poll.wait_for(&set.0, EPOLLIN, 0), Ok(0));
        }
    }
    for _ in 0..STEPS {
        let (place, pair) = (random.below(sets.len()), random.below(pairs.len()));
        let (set, (client, server)) = (&sets[place], &pairs[pair]);
        let (target, token, interest) = if nests && place > 0 && random.below(3) == 0 {
            let inner = random.below(place);
            let mode = random.choose(&[0, EPOLLONESHOT]);
            (&sets[inner].0, 10 + inner as u64, EPOLLIN | mode)
        } else {
            let events = random.choose(&[EPOLLIN, EPOLLIN, EPOLLIN | EPOLLOUT, 0]);
            let mode = random.choose(&[0, EPOLLET, EPOLLONESHOT]);
            (server, pair as u64, events | mode)
        };
        print!("set {place}, pair {pair}, token {token}, interest {interest:#x}: ");
        match random.below(12) {
            0 | 1 => _ = observe!(set.add(target, interest, token)),
            2 => _ = observe!(set.modify(target, interest, token)),
            3 => _ = observe!(set.delete(target)),
            4 | 5 => observe!(client.deliver(server, "ab")),
            6 | 7 => _ = observe!(server.recv_text(random.choose(&[1, 1000]), MSG_DONTWAIT)),
            8 if nests => _ = observe!(WaitCall::Poll.wait_for(&set.0, EPOLLIN, 0)),
            _ => {
                thread::sleep(LATENESS);
                _ = observe!(set.wait(16, 0));
            }
        }
    }
    drop(sets);
    for (client, server) in &pairs {
        while server.recv_text(1000, MSG_DONTWAIT).is_ok() {}
        Lane::Ring.prove(client, server);
    }
}

#[scenario(native, c_api)]
fn flat_sets_agree_with_linux() {
    seeds().for_each(|seed| run(seed, false));
}

#[scenario]
fn nested_sets_agree_with_linux() {
    seeds().for_each(|seed| run(seed, true));
}
