//! Round trips that make the connection busy, and the proof of its lane from `sock_diag`.

use rsocket_tests::sys::RecvCall;
use rsocket_tests::{LANE_PROOF, preloaded};

use crate::model::End;
use crate::player::{Player, skip};
use crate::quiescence::until;

const MESSAGE: usize = 4;
const PROOF_ROUND_TRIPS: usize = 40;

impl Player {
    /// Notes a step after which the connection need not upgrade again.
    pub fn excuse(&mut self) {
        self.model.excused = true;
        self.model.fallbacks += 1;
    }

    /// Each end reads as much as it is sent, so what was unread before stays that far behind.
    fn round_trips(&mut self, count: usize) {
        for end in End::BOTH.into_iter().cycle().take(2 * count) {
            self.use_dead_socket();
            self.put(end, MESSAGE);
            self.take(end.peer(), RecvCall::Read, MESSAGE);
        }
    }

    /// Leaves the upgrade at whatever stage so many round trips bring it to.
    pub fn chat(&mut self, round_trips: usize) {
        self.drain_floods();
        if !self.model.is_whole() {
            return skip("a stream has ended");
        }
        self.round_trips(round_trips);
        self.await_quiescence();
    }

    fn added_to_tcp(&mut self) -> [usize; 2] {
        let written = |player: &Self| End::BOTH.map(|end| player.socket(end).tcp_bytes_written());
        let before = written(self);
        self.round_trips(PROOF_ROUND_TRIPS);
        let after = written(self);
        [after[0] - before[0], after[1] - before[1]]
    }

    /// States whether the connection must be accelerated by now, and if so proves that it is.
    pub fn prove_lane(&mut self) {
        if !self.model.is_whole() {
            return skip("a stream has ended");
        }
        End::BOTH.into_iter().for_each(|end| self.drain(end));
        // A socket leaves TCP only once the library has seen its sets waited on.
        self.wait_on_every_set();
        let has_low_water = End::BOTH.iter().any(|&end| self.model[end].low_water > 1);
        let is_excused = self.model.excused || self.model.inner_set_is_barred;
        if is_excused || self.in_child || has_low_water {
            self.round_trips(2 * PROOF_ROUND_TRIPS);
            return println!("  it may be on TCP");
        }
        if preloaded() {
            until("the bytes leave TCP", || self.added_to_tcp() == [0; 2]);
        } else {
            assert_eq!(self.added_to_tcp(), [PROOF_ROUND_TRIPS * MESSAGE; 2]);
        }
        println!("  {LANE_PROOF} Ring");
    }
}
