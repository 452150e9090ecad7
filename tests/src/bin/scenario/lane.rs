//! Proves from the kernel's `sock_diag` which *lane* a connection's bytes take: TCP or the ring.

use std::time::{Duration, Instant};

pub use rsocket_tests::preloaded;
use rsocket_tests::sys::Fd;
use rsocket_tests::{LANE_PROOF, TIMEOUT, tests_native_sockets};

use crate::connection::{Steps, fresh_pair, through_nic};

pub const PING: &str = "ping";
pub const WARM_UP_ROUND_TRIPS: usize = 200;
const PROOF_ROUND_TRIPS: usize = 50;

/// Where bytes should go under the library. Without it they must always cross TCP, and on a
/// native socket never.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Ring,
    Tcp,
}

pub fn round_trip(client: &Fd, server: &Fd) {
    client.put(PING);
    server.take(PING);
    server.put(PING);
    client.take(PING);
}

/// What some more round trips add to the bytes that `end` has written to TCP and received from it.
fn added_to_tcp(end: &Fd, round_trip: &mut impl FnMut()) -> [usize; 2] {
    let before = [end.tcp_bytes_written(), end.tcp_bytes_received()];
    (0..PROOF_ROUND_TRIPS).for_each(|_| round_trip());
    [
        end.tcp_bytes_written() - before[0],
        end.tcp_bytes_received() - before[1],
    ]
}

impl Lane {
    /// Warms a connection up with `round_trip`, then counts what more of them add to TCP at `end`.
    ///
    /// An upgrade through a NIC, or after a fork, takes time as well as calls. So the number of
    /// round trips varies: they must print nothing, and the far end must not count them.
    #[track_caller]
    pub fn prove_by(self, end: &Fd, round_trip: impl FnMut()) {
        self.prove_within(TIMEOUT, end, round_trip);
    }

    #[track_caller]
    fn prove_within(self, timeout: Duration, end: &Fd, mut round_trip: impl FnMut()) {
        let accelerated = preloaded() && (self == Self::Ring || tests_native_sockets());
        (0..WARM_UP_ROUND_TRIPS).for_each(|_| round_trip());
        let start = Instant::now();
        let mut on_tcp = added_to_tcp(end, &mut round_trip);
        while accelerated && on_tcp != [0; 2] && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
            on_tcp = added_to_tcp(end, &mut round_trip);
        }
        let wanted = if accelerated {
            0
        } else {
            PROOF_ROUND_TRIPS * PING.len()
        };
        assert_eq!(
            on_tcp, [wanted; 2],
            "bytes written to and received from TCP, expecting {self:?}"
        );
        println!("{LANE_PROOF} {self:?}");
    }

    /// For a connection with both ends at hand, blocking, and nothing unread.
    #[track_caller]
    pub fn prove(self, client: &Fd, server: &Fd) {
        self.prove_by(client, || round_trip(client, server));
    }

    /// For a connection whose far end echoes.
    #[track_caller]
    pub fn prove_with_echo(self, end: &Fd) {
        self.prove_by(end, || {
            end.put(PING);
            end.take(PING);
        });
    }
}

/// Proves that round trips reach `socket` by TCP, whichever lane it sends on. On a native socket, none may.
#[track_caller]
pub fn prove_input_on_tcp(socket: &Fd, mut round_trip: impl FnMut()) {
    let before = socket.tcp_bytes_received();
    (0..WARM_UP_ROUND_TRIPS).for_each(|_| round_trip());
    let received = socket.tcp_bytes_received() - before;
    if !(preloaded() && tests_native_sockets()) {
        assert_eq!(received, WARM_UP_ROUND_TRIPS * PING.len());
    }
    println!("{LANE_PROOF} input by TCP");
}

/// The client and server ends of a connection that is proved to be on the ring.
#[track_caller]
pub fn upgraded_pair() -> (Fd, Fd) {
    let (client, server) = fresh_pair();
    // On one host, calls alone must upgrade a new connection.
    let timeout = if through_nic() {
        TIMEOUT
    } else {
        Duration::ZERO
    };
    Lane::Ring.prove_within(timeout, &client, || round_trip(&client, &server));
    (client, server)
}

/// Runs `body` on a new connection and on an upgraded one, where it must add nothing to TCP.
#[track_caller]
pub fn before_and_after_upgrade(body: impl Fn(&Fd, &Fd)) {
    let (client, server) = fresh_pair();
    body(&client, &server);

    let (client, server) = upgraded_pair();
    let written = || client.tcp_bytes_written() + server.tcp_bytes_written();
    let before = written();
    body(&client, &server);
    if preloaded() {
        assert_eq!(written() - before, 0, "bytes left the ring for TCP");
    }
}

/// Requires that at most `most` of `total` bytes crossed TCP under the library, and all without it.
#[track_caller]
pub fn prove_share(on_tcp: usize, total: usize, most: usize) {
    let allowed = if preloaded() { 0..=most } else { total..=total };
    assert!(
        allowed.contains(&on_tcp),
        "{on_tcp} of {total} bytes crossed TCP, not {allowed:?}"
    );
    println!("{LANE_PROOF} at most {most} of {total} bytes on TCP");
}

/// Not a scenario, since it passes only with a setting that turns the library off.
pub const EXPECT_TCP: &str = "--expect-tcp";

pub fn run_expecting_tcp() {
    let (client, server) = fresh_pair();
    Lane::Tcp.prove(&client, &server);
}
