//! Makes a socket's record of its epoll registrations true again, after another process that held
//! the socket and the set has changed them.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::open_file::OpenFile;
use super::table;
use crate::registration::{KernelSet, Operation, Registration, Token, listing};

fn inherited_sets() -> impl Iterator<Item = Arc<KernelSet>> {
    let sets = (table::all_sets().into_iter()).map(|set| Arc::clone(&set.kernel));
    sets.filter(|set| set.sharing.has_crossed_fork())
}

/// Reads the registrations back from the kernel. Returns false if they cannot be known.
pub fn read_back_registrations(file: &mut OpenFile) -> bool {
    // What became of a registration in a set that we have closed cannot be known, and no longer matters.
    file.registrations.retain(|entry| entry.set.is_live());
    inherited_sets().all(|set| {
        let Some(Ok(entries)) = set.fd().map(|set| listing::entries(set, file.fd())) else {
            return false;
        };
        // We could not change an entry under an fd that only the other process had. And for an entry
        // with one of our tokens, what the program asked for was in that process's memory.
        let is_known = |fd, data| file.fds.contains(fd) && Token::decode(data).is_none();
        if !entries.iter().all(|(fd, entry)| is_known(fd, entry.data)) {
            return false;
        }
        let stale = file.registrations.extract_if(.., |entry| entry.is_in(&set));
        stale.for_each(|entry| entry.dismiss());
        let record = |&fd| listing::find(&entries, fd).map(|e| Registration::recorded(&set, fd, e));
        (file.registrations).extend(file.fds.iter().filter_map(record));
        true
    })
}

/// Deletes the entries that a socket which comes back from a relay may still have from processes that have gone.
pub fn delete_stale_entries(fds: &[RawFd]) {
    for set in inherited_sets() {
        (fds.iter()).for_each(|&fd| _ = set.control(Operation::Delete, fd));
    }
}
