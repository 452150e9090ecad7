//! `select`, as a `poll`.

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::{POLLNVAL, c_ulong, pollfd, sigset_t};
use rustix::io::{Errno, Result};

use super::census::Census;
use rsocket::wait::select::MEANINGS;
pub use rsocket::wait::select::WORD_BITS;

use super::poll::{poll, wants_input};
use crate::descriptors::tags;
use crate::runtime::clock::Deadline;

/// The program's three sets. They are cells because it may pass one set twice.
pub struct Sets<'a> {
    /// Each is empty, or has a bit for every descriptor below `count`.
    pub sets: [&'a [Cell<c_ulong>]; 3],
    pub count: RawFd,
}

fn place(fd: RawFd) -> (usize, c_ulong) {
    (fd as usize / WORD_BITS, 1 << (fd as usize % WORD_BITS))
}

impl Sets<'_> {
    fn members(&self, end: RawFd) -> impl Iterator<Item = RawFd> {
        let words = (0..(end as usize).div_ceil(WORD_BITS)).flat_map(|word| {
            let mut bits = self
                .sets
                .iter()
                .filter_map(|set| set.get(word))
                .fold(0, |all, set| all | set.get());
            std::iter::from_fn(move || {
                let bit = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some((word * WORD_BITS + bit) as RawFd)
            })
        });
        words.take_while(move |&fd| fd < end)
    }

    pub fn census(&self) -> Census {
        let mut census = Census::default();
        self.members(self.count.min(tags::highest_tracked() + 1))
            .for_each(|fd| census.add(fd, wants_input(&self.entry(fd))));
        census
    }

    pub fn select(
        &self,
        census: &Census,
        deadline: &mut Deadline,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        let mut fds: Vec<_> = self.members(self.count).map(|fd| self.entry(fd)).collect();
        while poll(census, &mut fds, deadline, mask)? > 0 {
            if !census.were_open.get() && fds.iter().any(|entry| entry.revents & POLLNVAL != 0) {
                return Err(Errno::BADF);
            }
            if fds
                .iter()
                .any(|entry| (0..3).any(|set| is_ready(entry, set)))
            {
                break;
            }
            // `poll` always reports a hang-up or an error, and these sets do not ask about it.
            fds.iter_mut()
                .filter(|entry| entry.revents != 0)
                .for_each(|entry| entry.fd = -1);
        }
        let mut ready = 0;
        for (index, set) in self.sets.iter().enumerate() {
            set.iter().for_each(|word| word.set(0));
            for (word, bit) in fds
                .iter()
                .filter(|entry| is_ready(entry, index))
                .map(|entry| place(entry.fd))
            {
                set[word].set(set[word].get() | bit);
                ready += 1;
            }
        }
        Ok(ready)
    }

    fn entry(&self, fd: RawFd) -> pollfd {
        let (word, bit) = place(fd);
        let is_in = |set: &[Cell<c_ulong>]| set.get(word).is_some_and(|word| word.get() & bit != 0);
        let asked = self.sets.iter().zip(MEANINGS).filter(|(set, _)| is_in(set));
        let events = asked.fold(0, |events, (_, (interest, _))| events | interest);
        pollfd {
            fd,
            events,
            revents: 0,
        }
    }
}

/// Linux counts a descriptor that was closed during the wait as ready for everything.
fn is_ready(entry: &pollfd, set: usize) -> bool {
    let (interest, ready) = MEANINGS[set];
    entry.events & interest != 0 && entry.revents & (ready | POLLNVAL) != 0
}
