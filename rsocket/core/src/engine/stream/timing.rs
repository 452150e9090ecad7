//! When ring bytes last arrived, which a reader cannot tell from the poll that finds them.
//!
//! On shared memory both ends have one clock, so the sender writes the time into the reader's
//! memory. A NIC's peer has another clock, and there the poll's own time has to do.

use rsocket_sys::clock::{self, Nanos};

use super::Stream;
use crate::engine::control::Control;

impl Stream {
    /// Call this before the first data of each tick, so that the time never lags the data.
    pub fn announce_time(&mut self, tick: Nanos) {
        if !self.is_on_nic() {
            let to = Control::arrival_word(self.peer_words);
            self.write(|_, poster| poster.write_alone(to, &tick.to_le_bytes()));
        }
    }

    #[inline(never)]
    pub(super) fn note_arrival(&self) {
        (self.resources.poster.control).set_arrival(clock::last_tick());
    }

    /// Zero if nothing has arrived. The peer can make it any number.
    pub fn last_arrival(&self) -> Nanos {
        self.resources.poster.control.arrival()
    }
}
