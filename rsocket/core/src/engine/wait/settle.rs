//! Waiting, with a lock held, for a card to finish a round trip.

use rsocket_sys::clock::{self, MICROSECOND, MILLISECOND, Nanos, SECOND};

/// A round trip on a card is over by then.
const SPIN: Nanos = 30 * MICROSECOND;
/// A card gives up on a dead link within about this time. Only a stopped peer takes longer.
pub const LIMIT: Nanos = 10 * SECOND;

/// Returns false if `is_done` never held. It leaves the doorbell to the threads that sleep on it.
#[inline]
pub fn settle(mut is_done: impl FnMut() -> bool) -> bool {
    is_done() || keep_asking(&mut is_done)
}

/// How long to leave a card alone, having waited so long for it. That adds a quarter at most.
pub fn pause_after(waited: Nanos) -> Nanos {
    if waited < SPIN { 0 } else { waited / 4 }
}

#[cold]
fn keep_asking(is_done: &mut dyn FnMut() -> bool) -> bool {
    let start = clock::now();
    loop {
        // Read first, so that a process that was stopped meanwhile still looks once more.
        let waited = clock::now() - start;
        if is_done() {
            return true;
        }
        match pause_after(waited).min(5 * MILLISECOND) {
            _ if waited >= LIMIT => return false,
            0 => std::hint::spin_loop(),
            pause => _ = rustix::thread::nanosleep(&clock::to_timespec(pause)),
        }
    }
}
