//! A set gives its own descriptors up, when the program needs their numbers.

use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;

use super::Set;
use crate::descriptors::room::SHORTAGE;
use crate::fd::Handle;

impl Handle<Set> {
    fn has_fd_in(&self, numbers: &Range<RawFd>) -> bool {
        let membership = self.lock_membership();
        let waker = membership.waker.iter().map(|waker| &**waker.descriptor());
        let side = (membership.side.iter()).flat_map(|side| [&side.set, side.beacon.descriptor()]);
        waker
            .chain(side)
            .any(|fd| numbers.contains(&fd.as_raw_fd()))
    }

    /// Closes those that it has in `numbers`. Returns false if it is in a nest, and needs them to
    /// report bytes that are left unread.
    pub fn release_fds(&self, numbers: &Range<RawFd>) -> bool {
        if !self.has_fd_in(numbers) {
            return true;
        }
        self.hand_back_all(&SHORTAGE);
        let sockets = self.sockets();
        if sockets.iter().any(|socket| socket.is_native) {
            return true;
        }
        if self.has_side() {
            return !self.has_fd_in(numbers);
        }
        self.lock_membership().waker = None;
        if self.sleepers.load(SeqCst) > 0 {
            // A wake-up that no sleeper had taken yet has gone with the waker.
            for socket in sockets {
                let state = socket.lock();
                let watches = state.watches.iter().filter(|watch| watch.is_in(self));
                watches.for_each(super::Watch::raise_event);
            }
        }
        true
    }
}
