//! Makes a socket's record of its epoll registrations true again, after another process that held
//! the socket and the set has changed them.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::open_file::OpenFile;
use super::table;
use crate::registration::{KernelSet, Operation, Registration, Token, listing};

fn inherited_sets() -> impl Iterator<Item = Arc<KernelSet>> {
    let sets = table::all_sets()
        .into_iter()
        .map(|set| Arc::clone(&set.kernel));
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
        // with a token, what the program asked for was in that process's memory.
        if (entries.iter())
            .any(|(fd, entry)| !file.fds.contains(fd) || Token::decode(entry.data).is_some())
        {
            return false;
        }
        (file.registrations.extract_if(.., |entry| entry.is_in(&set)))
            .for_each(|entry| entry.dismiss());
        let found = file
            .fds
            .iter()
            .filter_map(|&fd| Some((fd, listing::find(&entries, fd)?)));
        (file.registrations)
            .extend(found.map(|(fd, entry)| Registration::recorded(Arc::clone(&set), fd, entry)));
        true
    })
}

/// A socket that comes back from a relay may still have the entries of holders that have gone.
pub fn delete_stale_entries(fds: &[RawFd]) {
    for set in inherited_sets() {
        fds.iter()
            .for_each(|&fd| _ = set.control(Operation::Delete, fd));
    }
}
