//! `select`, carried out as a `poll` of the fds in its three sets.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::os::fd::RawFd;

use libc::{POLLNVAL, c_ulong, fd_set, pollfd, sigset_t};
use rsocket_core::engine::wait::select::{SET_EVENTS, WORD_BITS};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::classify::{self, Classification, wants_input};
use super::wait::poll;
use crate::fd::{private, tags};
use crate::runtime::clock::Deadline;
use crate::runtime::kernel_poll::{poll_entry, poll_nowait};
use crate::sys;
use crate::sys::rlimit;

/// The program's read, write and exception sets. They are cells because it may pass one set twice.
pub struct Sets<'a> {
    /// Each set is empty, or has a bit for every fd below `count`.
    sets: [&'a [Cell<c_ulong>]; 3],
    count: RawFd,
}

fn word_and_bit(fd: RawFd) -> (usize, c_ulong) {
    (fd as usize / WORD_BITS, 1 << (fd as usize % WORD_BITS))
}

/// Whether `count` may reach past the end of the sets. The kernel reads a set only as far as its fd table
/// reaches, and some programs rely on that by passing their limit as the count. The library's private fds
/// lengthen that table, and must not make the kernel, or us, read further.
#[inline]
pub fn may_overrun(count: RawFd) -> bool {
    count > libc::FD_SETSIZE as RawFd
        && tags::has_had_private()
        && count > private::program_table_length()
}

/// The part of `count` that Linux would have read. A set bit for an open fd of the
/// program's shows that its table reaches that far.
///
/// # Safety
/// The sets must be the program's. Only their start need be readable.
pub unsafe fn count_to_read(count: RawFd, sets: [*mut fd_set; 3]) -> RawFd {
    if !may_overrun(count) {
        return count;
    }
    let known = private::program_table_length();
    let mut mapped = count.min(rlimit::hard_fd_limit()) as usize;
    for set in sets.into_iter().filter(|set| !set.is_null()) {
        let bytes = mapped.div_ceil(WORD_BITS) * size_of::<c_ulong>();
        mapped = mapped.min(8 * sys::readable_length(set.cast(), bytes));
    }
    // SAFETY: that much of each set can be read.
    let sets = unsafe { Sets::new(mapped as RawFd, sets) };
    let is_beyond = |&fd: &RawFd| fd >= known && tags::get(fd) & tags::PRIVATE == 0;
    let beyond = sets.members(sets.count).filter(is_beyond);
    let mut beyond = Vec::from_iter(beyond.map(|fd| poll_entry(fd, PollFlags::empty())));
    if !beyond.is_empty()
        && poll_nowait(&mut beyond).is_ok()
        && let Some(highest) = beyond.iter().rfind(|entry| entry.revents & POLLNVAL == 0)
    {
        private::extend_program_table(highest.fd);
    }
    count.min(private::program_table_length())
}

impl Sets<'_> {
    /// # Safety
    /// Each set must be null, or reach as far as it is read: to `count`, or for [`Self::classify`] to the
    /// highest socket.
    #[inline]
    pub unsafe fn new(count: RawFd, sets: [*mut fd_set; 3]) -> Self {
        let count = count.max(0);
        let len = (count as usize).div_ceil(WORD_BITS);
        let words = |set: *mut fd_set| match set.is_null() {
            true => &[][..],
            // SAFETY: the caller vouches for the set.
            false => unsafe { std::slice::from_raw_parts(set.cast(), len) },
        };
        let sets = [words(sets[0]), words(sets[1]), words(sets[2])];
        Self { sets, count }
    }

    #[inline]
    fn candidates(&self) -> impl Iterator<Item = RawFd> {
        self.members(self.count.min(tags::highest_tracked() + 1))
    }

    #[inline]
    pub fn needs_classifying(&self) -> bool {
        classify::is_needed(self.candidates())
    }

    fn members(&self, end: RawFd) -> impl Iterator<Item = RawFd> {
        let words = (0..(end as usize).div_ceil(WORD_BITS)).flat_map(|word| {
            let in_each_set = self.sets.iter().filter_map(|set| set.get(word));
            let mut bits = in_each_set.fold(0, |all, set| all | set.get());
            std::iter::from_fn(move || {
                let bit = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some((word * WORD_BITS + bit) as RawFd)
            })
        });
        words.take_while(move |&fd| fd < end)
    }

    pub fn classify(&self) -> Classification {
        let mut classes = Classification::default();
        self.candidates()
            .for_each(|fd| classes.add(fd, wants_input(&self.entry(fd))));
        classes
    }

    pub fn select(
        &self,
        classes: &Classification,
        deadline: &mut Deadline,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        let mut fds: Vec<_> = self.members(self.count).map(|fd| self.entry(fd)).collect();
        while poll(classes, &mut fds, deadline, mask)? > 0 {
            if !classes.were_open.get() && fds.iter().any(|entry| entry.revents & POLLNVAL != 0) {
                return Err(Errno::BADF);
            }
            let is_in_any_set = |entry| (0..3).any(|set| is_ready(entry, set));
            if fds.iter().any(is_in_any_set) {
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
            for entry in fds.iter().filter(|entry| is_ready(entry, index)) {
                let (word, bit) = word_and_bit(entry.fd);
                set[word].set(set[word].get() | bit);
                ready += 1;
            }
        }
        Ok(ready)
    }

    fn entry(&self, fd: RawFd) -> pollfd {
        let (word, bit) = word_and_bit(fd);
        let is_in = |set: &[Cell<c_ulong>]| set.get(word).is_some_and(|word| word.get() & bit != 0);
        let mut entry = poll_entry(fd, PollFlags::empty());
        for (set, (interest, _)) in self.sets.iter().zip(SET_EVENTS) {
            entry.events |= if is_in(set) { interest } else { 0 };
        }
        entry
    }
}

/// Linux counts an fd that was closed during the wait as ready for everything.
fn is_ready(entry: &pollfd, set: usize) -> bool {
    let (interest, ready) = SET_EVENTS[set];
    entry.events & interest != 0 && entry.revents & (ready | POLLNVAL) != 0
}
