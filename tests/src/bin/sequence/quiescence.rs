//! Waits until what a step has sent has had all of its effects, so that no later step races it.

use std::time::{Duration, Instant};

use rsocket_tests::sys::Fd;
use rsocket_tests::{NIC_ADDRESS, SEQUENCE_TIMEOUT, TIMEOUT};

use crate::calls::{tcp_state, unacknowledged};
use crate::model::End;
use crate::player::Player;

const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const CLOSE: u8 = 7;
const LAST_ACK: u8 = 9;
const CLOSING: u8 = 11;

pub fn timeout() -> Duration {
    let seconds = std::env::var(SEQUENCE_TIMEOUT).ok();
    seconds.map_or(TIMEOUT, |seconds| {
        Duration::from_secs(seconds.parse().expect("seconds"))
    })
}

pub fn through_nic() -> bool {
    std::env::var_os(NIC_ADDRESS).is_some()
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let (start, timeout) = (Instant::now(), timeout());
    while !condition() {
        assert!(start.elapsed() < timeout, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Spares the wait for a delayed acknowledgement.
fn acknowledge(socket: &Fd) {
    let asked = socket.setsockopt(libc::IPPROTO_TCP, libc::TCP_QUICKACK, 1);
    asked.expect("TCP_QUICKACK");
}

impl Player {
    /// A flood cannot arrive before it is drained, and no step polls until then.
    pub fn await_quiescence(&self) {
        for end in self.open_ends() {
            if self.model.reset {
                until("the reset arrives", || tcp_state(self.socket(end)) == CLOSE);
            } else if self.model[end].flood > 0 {
                continue;
            } else if self.model[end.peer()].shut_write {
                self.await_end_of_file(end);
            } else {
                until("the bytes arrive", || self.all_has_reached(end));
            }
        }
    }

    /// Where it can, this asks only the kernel, so that the next step is the first to meet the ring.
    fn all_has_reached(&self, end: End) -> bool {
        let (reader, writer) = (self.socket(end), self.socket(end.peer()));
        // After a fallback a descriptor may be a proxy socket, whose counts are not the connection's.
        if through_nic() || self.model.fallbacks > 0 {
            reader.fionread() == Ok(self.model.unread(end))
        } else {
            reader.kernel_tcp_info().received() == writer.kernel_tcp_info().written()
        }
    }

    fn await_end_of_file(&self, end: End) {
        let reader = self.socket(end);
        until("the end of file arrives", || {
            ![ESTABLISHED, FIN_WAIT1, FIN_WAIT2].contains(&tcp_state(reader))
        });
        // The acknowledgement changes the writer's state, which is an edge.
        if let Some(writer) = self.newest(end.peer()) {
            self.await_acknowledgement(end, || {
                ![FIN_WAIT1, CLOSING, LAST_ACK].contains(&tcp_state(&writer.fd))
            });
        }
    }

    fn await_acknowledgement(&self, reader: End, has_come: impl Fn() -> bool) {
        until("the acknowledgement arrives", || {
            has_come() || {
                acknowledge(self.socket(reader));
                has_come()
            }
        });
    }

    /// Whether a bulk transfer ever fills its socket, and so raises an edge, is a matter of timing.
    pub fn await_quiescence_after_bulk(&self, reader: End) {
        if let Some(writer) = self.newest(reader.peer()) {
            self.await_acknowledgement(reader, || unacknowledged(&writer.fd) == 0);
        }
        self.await_quiescence();
        if !self.model.is_flooded() {
            self.forget_edges();
        }
    }
}
