//! Reads and writes that the rings can do at once, which on a busy connection is nearly all.
//!
//! These are short cuts alone. Each does nothing unless it can finish the call as `receive` or
//! `send` would have.

use super::link::Link;
use super::{Socket, State};
use crate::runtime::clock;
use crate::runtime::signals::catch_truncation;

impl Socket {
    /// For a read with no flag that changes what it takes. Returns zero if it is left undone.
    #[inline(always)]
    pub fn read_at_once(&self, into: &mut [u8]) -> usize {
        let mut state = self.lock();
        let Some(link) = state
            .steady_link()
            .filter(|link| link.is_quiet_for_reading())
        else {
            return 0;
        };
        if link.must_look_for(into.len()) {
            link.stream.prepare_to_read();
            link.stream.poll();
        }
        if link.needs_attention() || !link.is_quiet_for_reading() {
            return 0;
        }
        let mut got = 0;
        while link.stream.inbound().unread() > 0
            && let rest @ [_, ..] = &mut into[got..]
            && let Some(len @ 1..) = catch_truncation(|| link.stream.read(rest))
        {
            got += len;
        }
        let received = link.stream.inbound().received();
        state.show_received(received);
        got
    }

    /// For a write with harmless flags. Returns whether all of it has gone; if not, none has.
    #[inline(always)]
    pub fn write_at_once(&self, bytes: &[u8]) -> bool {
        let mut state = self.lock();
        let Some(link) = state.steady_link() else {
            return false;
        };
        let is_sent =
            link.written == clock::last_tick() && !self.turn.is_held() && link.send_short(bytes);
        if is_sent {
            link.spill_policy.earn(bytes.len());
            let sent = link.stream.outbound().sent();
            state.show_sent(sent);
        }
        is_sent
    }
}

impl State {
    /// The rings, if the upgrade has no step left to take.
    #[inline(always)]
    fn steady_link(&mut self) -> Option<&mut Link> {
        let is_stranded = self.relaying.stranded.is_some();
        self.link()
            .filter(|link| !is_stranded && !link.is_offer_pending())
    }
}
