//! Sets that more than one process has held.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use super::token::Token;
use super::{Set, Watch};
use crate::descriptors::{self, Handle};

/// Makes a socket's records true again, after another process has changed its registrations.
/// Returns false if they cannot be known.
pub fn reconcile_after_fork(watches: &mut Vec<Watch>, fds: &[RawFd]) -> bool {
    let mut sets = descriptors::all_sets();
    sets.retain(|set| set.has_crossed_fork.load(Relaxed));
    sets.iter()
        .all(|set| fds.iter().all(|&fd| reconcile(watches, set, fd)))
}

fn reconcile(watches: &mut Vec<Watch>, set: &Handle<Set>, fd: RawFd) -> bool {
    let Ok(entry) = set.look_up(fd) else {
        return false;
    };
    // What the program asked for was in the memory of the other process.
    if entry.is_some_and(|entry| Token::decode(entry.data).is_some()) {
        return false;
    }
    watches
        .extract_if(.., |watch| watch.fd() == fd && watch.is_in(set))
        .for_each(Watch::abandon);
    watches.extend(entry.map(|interest| Watch::recorded(set.clone(), fd, interest)));
    true
}
