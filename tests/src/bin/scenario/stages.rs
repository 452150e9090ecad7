//! Runs a step of a scenario before the upgrade, at each point during it, and after it.

use rsocket_tests::sys::Fd;
use rsocket_tests::tests_native_sockets;

use crate::connection::{fresh_pair, through_nic};
use crate::lane::{before_and_after_upgrade, round_trip, upgraded_pair};

/// On one host, a connection has upgraded after this many round trips.
const LAST_STAGE: usize = 64;

fn unfinished_upgrades() -> impl Iterator<Item = (Fd, Fd)> {
    // A NIC's handshake goes by the clock and not by calls, so every stage would be no better.
    let step = scaled(1, 16);
    // A native socket has no upgrade.
    let last = if tests_native_sockets() {
        1
    } else {
        LAST_STAGE
    };
    (1..last).step_by(step).map(|round_trips| {
        let (client, server) = fresh_pair();
        (0..round_trips).for_each(|_| round_trip(&client, &server));
        println!("after {round_trips} round trips");
        (client, server)
    })
}

/// As [`before_and_after_upgrade`], and in between. `body` should not sleep.
#[track_caller]
pub fn at_every_stage(body: impl Fn(&Fd, &Fd)) {
    before_and_after_upgrade(&body);
    unfinished_upgrades().for_each(|(client, server)| body(&client, &server));
}

/// For a `body` that closes the connection, or takes it back to TCP.
#[track_caller]
pub fn ending_at_every_stage(body: impl Fn(Fd, Fd)) {
    let finished = [fresh_pair, upgraded_pair].into_iter().map(|make| make());
    for (client, server) in finished.chain(unfinished_upgrades()) {
        body(client, server);
    }
}

/// Chooses a count. The lab's NIC is emulated, and about a thousand times slower than this host.
pub fn scaled(on_this_host: usize, through_a_nic: usize) -> usize {
    if through_nic() {
        through_a_nic
    } else {
        on_this_host
    }
}
