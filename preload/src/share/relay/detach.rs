//! Starts a process that the program does not notice, and that keeps nothing of the program's.
//!
//! It runs no `exec`, since there may be nothing to run. A [first child](helper) forks it and ends,
//! so that it is an orphan. It is our own child if it would come back to us as one, or if only one process can start.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use rsocket_sys::Descriptor;
use rsocket_sys::thread::without_signals;
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, madvise, munmap};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use rustix::process::Resource;

use super::{reaper, span};
use crate::runtime::local::local;
use crate::runtime::real;
use crate::sys::helper::{self, Stack};
use crate::sys::rlimit::past_soft_limit;
use crate::sys::{errno, getrlimit, proc};

/// Reaches over libc's thread block from our own, and over any library's zeroed statics.
const MARGIN: usize = 1 << 20;

/// What the new process goes on using.
pub struct Kept {
    pub descriptors: Vec<RawFd>,
    pub memory: Vec<Range<usize>>,
    pub shared_page: usize,
}

/// `work` runs with every signal blocked. It must not allocate, or take any lock.
pub fn run(mut kept: Kept, stack: &mut Stack, work: &mut dyn FnMut()) -> Result<()> {
    let (thread, frame) = (ptr::from_ref(local()).addr(), (&raw const kept).addr());
    kept.memory.reserve(4);
    kept.memory
        .extend([thread, frame].map(|address| address.saturating_sub(MARGIN)..address + MARGIN));
    kept.memory.push(span(stack));
    kept.memory
        .push(span(&kept.memory).start..span(&kept.memory).end + size_of::<Range<usize>>());
    kept.memory.sort_unstable_by_key(|range| range.start);
    kept.descriptors.sort_unstable();
    if reaper::may_have_relays() {
        reaper::sweep();
    }
    if !reaper::adopts_orphans() {
        match start_orphan(stack, &kept, work) {
            Err(Errno::AGAIN | Errno::NOSYS) => {}
            started => return started,
        }
    }
    past_soft_limit(&mut || start_child(stack, &kept, work)).map(|()| reaper::note_own_relay())
}

fn start_orphan(stack: &mut Stack, kept: &Kept, work: &mut dyn FnMut()) -> Result<()> {
    helper::run(stack, 0, || {
        leave_program(kept.descriptors.iter().copied());
        // SAFETY: this is `fork` with no handlers, and the child never returns to the program's code.
        let forked =
            unsafe { real::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0, 0, 0, 0, 0) };
        if errno::from_c(forked)? == 0 {
            live(kept, work);
        }
        Ok(())
    })
}

/// Returns once the child has closed the program's fds.
fn start_child(stack: &mut Stack, kept: &Kept, work: &mut dyn FnMut()) -> Result<()> {
    let (kind, flags) = (SocketType::STREAM, SocketFlags::CLOEXEC);
    let (ours, theirs) = socketpair(AddressFamily::UNIX, kind, flags, None)?;
    let (ours, theirs) = (Descriptor::transient(ours), Descriptor::transient(theirs));
    let (fds, last) = (&kept.descriptors, theirs.as_raw_fd());
    let (below, above) = fds.split_at(fds.partition_point(|&fd| fd < last));
    without_signals(|| {
        helper::start(stack, 0, || {
            leave_program(below.iter().chain([&last]).chain(above).copied());
            // Another thread's child may have a copy, which would outlast a mere close.
            let _ = shutdown(&theirs, Shutdown::Both);
            close_all_but(fds.iter().copied());
            live(kept, work);
        })?;
        drop(theirs);
        while rustix::io::read(&ours, &mut [0]) == Err(Errno::INTR) {}
        Ok(())
    })
}

fn leave_program(kept: impl Iterator<Item = RawFd>) {
    close_all_but(kept);
    let most_fds = getrlimit(Resource::Nofile).maximum;
    helper::set_own_limit(Resource::Nofile, most_fds.unwrap_or(u64::MAX));
    // Failing that, it only shares the terminal's signals, which are blocked, or pins a folder.
    let _ = (rustix::process::setsid(), rustix::process::chdir(c"/"));
    let _ = rustix::thread::set_name(super::NAME);
    rsocket_sys::fault_point!("relay.launching");
}

fn live(kept: &Kept, work: &mut dyn FnMut()) {
    shed_memory(kept);
    rsocket_sys::fault_point!("relay.started");
    work();
}

/// `kept` is in order.
fn close_all_but(kept: impl Iterator<Item = RawFd>) {
    let mut first = 0;
    for end in kept.chain([RawFd::MAX]) {
        // SAFETY: this process has its own table, and nothing in it uses these numbers again.
        unsafe {
            if first < end
                && real::syscall(
                    libc::SYS_close_range,
                    first as usize,
                    end as usize - 1,
                    0,
                    0,
                    0,
                    0,
                ) != 0
            {
                let limit = getrlimit(Resource::Nofile)
                    .maximum
                    .unwrap_or(u64::MAX)
                    .min(1 << 20);
                for fd in first..end.min(limit as RawFd) {
                    real::syscall(libc::SYS_close, fd as usize, 0, 0, 0, 0, 0);
                }
            }
        }
        first = end.saturating_add(1);
    }
}

/// A copy of a large server's heap would otherwise last as long as the connection.
fn shed_memory(kept: &Kept) {
    let page = rustix::param::page_size();
    let discard = |start: usize, end: usize| {
        let (start, end) = (start.next_multiple_of(page), end / page * page);
        if start < end {
            // SAFETY: nothing that this process still uses is there.
            let _ = unsafe { madvise(start as *mut c_void, end - start, Advice::LinuxDontNeed) };
        }
    };
    let mut end_of_file = 0;
    // With no `/proc`, the copy stays.
    let _ = proc::each_mapping(
        |proc::Mapping {
             mut start,
             end,
             is_shared,
             is_anonymous,
         }| {
            if is_shared && start != kept.shared_page {
                // SAFETY: as above.
                let _ = unsafe { munmap(start as *mut c_void, end - start) };
            } else if !is_anonymous {
                end_of_file = end;
            } else if !is_shared {
                start += if start == end_of_file { MARGIN } else { 0 };
                for spared in kept.memory.iter().filter(|spared| spared.start < end) {
                    discard(start, spared.start);
                    start = start.max(spared.end);
                }
                discard(start, end);
            }
        },
    );
}
