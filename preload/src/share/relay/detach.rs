//! Starts the relay as a process that the program does not notice, and that keeps none of its fds or memory.
//!
//! The relay is a fork with no `exec`, since there may be no file to run. A short-lived child forks it
//! and ends, so that it is an orphan. It is the program's own child only if the program adopts orphans anyway,
//! or if the limits allow only one more process.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use rsocket_core::config::stats::RELAY;
use rsocket_sys::thread::without_signals;
use rustix::io::{Errno, Result};
use rustix::mm::munmap;
use rustix::net::{Shutdown, SocketType, shutdown};
use rustix::process::Resource;

use super::reaper;
use crate::runtime::local::local;
use crate::runtime::soft_limit::past_soft_limit;
use crate::sys::rlimit::{hard_fd_limit, hard_limit};
use crate::sys::subprocess::ChildStack;
use crate::sys::syscall::syscall;
use crate::sys::{self, memory, proc, subprocess};

/// How much memory is kept around the TLS block, the current frame and the end of each mapped file. It covers
/// libc's thread block and any library's zeroed statics.
const MARGIN: usize = 1 << 20;

/// What the new process goes on using.
pub struct Retained {
    pub fds: Vec<RawFd>,
    pub memory: Vec<Range<usize>>,
    pub shared_page: usize,
}

/// The addresses that `items` take up.
pub fn span<T>(items: &[T]) -> Range<usize> {
    let range = items.as_ptr_range();
    range.start.addr()..range.end.addr()
}

/// `work` runs with every signal blocked. It must not allocate, or take any lock.
pub fn run(mut kept: Retained, stack: &mut ChildStack, work: &mut dyn FnMut()) -> Result<()> {
    let (thread, frame) = (ptr::from_ref(local()).addr(), (&raw const kept).addr());
    let ranges = &mut kept.memory;
    ranges.reserve(4);
    ranges.extend([thread, frame].map(|address| address.saturating_sub(MARGIN)..address + MARGIN));
    ranges.push(span(stack));
    // The list itself must be kept too, with this last entry.
    ranges.push(span(ranges).start..span(ranges).end + size_of::<Range<usize>>());
    ranges.sort_unstable_by_key(|range| range.start);
    kept.fds.sort_unstable();
    if reaper::may_have_relays() {
        reaper::reap_ended();
    }
    if !reaper::adopts_orphans() {
        match start_orphan(stack, &kept, work) {
            Err(Errno::AGAIN | Errno::NOSYS) => {}
            started => return started,
        }
    }
    past_soft_limit(&mut || start_child(stack, &kept, work)).map(|()| reaper::note_own_relay())
}

fn start_orphan(stack: &mut ChildStack, kept: &Retained, work: &mut dyn FnMut()) -> Result<()> {
    subprocess::run(stack, 0, || {
        detach_from_program(kept.fds.iter().copied());
        // SAFETY: this is `fork` with no handlers, and the child never returns to the program's code.
        if unsafe { syscall!(libc::SYS_clone, libc::SIGCHLD) }? == 0 {
            run_detached(kept, work);
        }
        Ok(())
    })
}

/// Returns once the child has closed the program's fds.
fn start_child(stack: &mut ChildStack, kept: &Retained, work: &mut dyn FnMut()) -> Result<()> {
    let (ours, theirs) = sys::open_socket_pair(SocketType::STREAM)?;
    let (fds, last) = (&kept.fds, theirs.as_raw_fd());
    let (below, above) = fds.split_at(fds.partition_point(|&fd| fd < last));
    without_signals(|| {
        subprocess::start(stack, 0, || {
            detach_from_program(below.iter().chain([&last]).chain(above).copied());
            // Tells the parent. A mere close would not, if another thread's child has a copy of the socket.
            let _ = shutdown(&theirs, Shutdown::Both);
            close_all_but(fds.iter().copied());
            run_detached(kept, work);
        })?;
        drop(theirs);
        while rustix::io::read(&ours, &mut [0]) == Err(Errno::INTR) {}
        Ok(())
    })
}

fn detach_from_program(kept: impl Iterator<Item = RawFd>) {
    close_all_but(kept);
    subprocess::set_own_limit(Resource::Nofile, hard_limit(Resource::Nofile));
    // If these fail, the relay only shares the terminal's signals, which are blocked, or keeps a folder in use.
    let _ = (rustix::process::setsid(), rustix::process::chdir(c"/"));
    let _ = rustix::thread::set_name(RELAY);
    rsocket_sys::fault_point!("relay.launching");
}

fn run_detached(kept: &Retained, work: &mut dyn FnMut()) {
    discard_program_memory(kept);
    rsocket_sys::fault_point!("relay.started");
    work();
}

/// `kept` must be sorted.
fn close_all_but(kept: impl Iterator<Item = RawFd>) {
    let mut first = 0;
    for end in kept.chain([RawFd::MAX]) {
        // SAFETY: this process has its own table, and nothing in it uses these fds again.
        unsafe {
            if first < end && syscall!(libc::SYS_close_range, first, end - 1).is_err() {
                for fd in first..end.min(hard_fd_limit()).min(1 << 20) {
                    let _ = syscall!(libc::SYS_close, fd);
                }
            }
        }
        first = end.saturating_add(1);
    }
}

/// A copy of a large server's heap would otherwise last as long as the connection.
fn discard_program_memory(kept: &Retained) {
    // SAFETY: nothing that this process still uses is in a range that is passed.
    let discard = |range| unsafe { memory::discard(range) };
    let mut end_of_file = 0;
    // With no `/proc`, the copy stays.
    let _ = proc::each_mapping(&mut [0; 4096], |mapping| {
        let Range { mut start, end } = mapping.range;
        if mapping.is_shared && start != kept.shared_page {
            // SAFETY: as above.
            let _ = unsafe { munmap(start as *mut c_void, end - start) };
        } else if !mapping.is_anonymous() {
            end_of_file = end;
        } else if !mapping.is_shared {
            start += if start == end_of_file { MARGIN } else { 0 };
            for spared in kept.memory.iter().filter(|spared| spared.start < end) {
                discard(start..spared.start);
                start = start.max(spared.end);
            }
            discard(start..end);
        }
    });
}
