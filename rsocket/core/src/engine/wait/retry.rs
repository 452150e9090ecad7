//! Waits for something that takes about one NIC round trip, by asking again and again: spinning at
//! first, then with growing sleeps. Retrying needs no fd, so it suits a caller that holds a lock.

use rsocket_sys::clock::{self, MICROSECOND, MILLISECOND, Nanos, SECOND};

/// How long to spin before the first sleep. A round trip on a NIC is over by then.
const SPIN: Nanos = 30 * MICROSECOND;
/// A NIC gives up on a dead link within about this time. Only a stopped peer takes longer.
pub const RETRY_TIMEOUT: Nanos = 10 * SECOND;

/// Blocks until `is_done` holds, or returns false after [`RETRY_TIMEOUT`]. It never reads a
/// completion channel, so threads that sleep on one lose no wake-up.
#[inline]
pub fn retry_until(mut is_done: impl FnMut() -> bool) -> bool {
    is_done() || retry(&mut is_done)
}

/// How long to sleep before the next try, after waiting for `waited`. The sleeps add at most a
/// quarter to the wait.
pub fn retry_delay(waited: Nanos) -> Nanos {
    if waited < SPIN { 0 } else { waited / 4 }
}

#[cold]
fn retry(is_done: &mut dyn FnMut() -> bool) -> bool {
    let start = clock::now();
    loop {
        // The clock is read first, so that a process that was stopped meanwhile still asks once more.
        let waited = clock::now() - start;
        if is_done() {
            return true;
        }
        match retry_delay(waited).min(5 * MILLISECOND) {
            _ if waited >= RETRY_TIMEOUT => return false,
            0 => std::hint::spin_loop(),
            pause => _ = rustix::thread::nanosleep(&clock::to_timespec(pause)),
        }
    }
}
