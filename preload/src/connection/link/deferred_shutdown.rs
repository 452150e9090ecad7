//! A `shutdown` on a NIC whose FIN must wait, because it could overtake bytes on the ring.

use rustix::event::PollFlags;

use crate::runtime::clock::Nanos;

#[derive(Default)]
pub struct DeferredShutdown {
    /// When the program shut down writing, while the kernel has yet to be told.
    pub fin_owed_since: Option<Nanos>,
    /// The program has shut down reading, so the kernel's end of file says nothing of the peer.
    pub is_read_shut: bool,
}

impl DeferredShutdown {
    #[inline]
    pub fn owes_fin(&self) -> bool {
        self.fin_owed_since.is_some()
    }

    /// The kernel's `poll` events, as they will be once it has been told.
    pub fn apply_to(&self, events: PollFlags) -> PollFlags {
        match (self.owes_fin(), events.contains(PollFlags::RDHUP)) {
            (false, _) => events,
            (true, false) => events | PollFlags::OUT,
            (true, true) => events | PollFlags::OUT | PollFlags::HUP,
        }
    }
}
