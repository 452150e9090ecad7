//! Finds out whether a seccomp filter that we did not see installed kills for a call of ours.
//!
//! Such a filter cannot be read, so a helper process *probes* it by making [the calls](crate::runtime::sandbox::probed_calls)
//! first. That happens only under a filter: at start-up, or when the calls are first needed if a system call
//! that no hook saw has installed it since. A forked child inherits the verdicts with the filter.
//!
//! Up to the helper's `clone`, this makes only calls that the loader has survived.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLONE_FILES, PR_GET_SECCOMP, SYS_prctl};
use rsocket_sys::thread::without_signals;
use rustix::process::Resource;

use super::probed_calls::{CallGroup, GROUPS, REAP_HELPER};
use crate::runtime::upcalls;
use crate::sys::lines::open_to_read;
use crate::sys::syscall::syscall;
use crate::sys::{errno, subprocess};

static VERDICTS: [AtomicU8; GROUPS] = [const { AtomicU8::new(UNKNOWN) }; GROUPS];
const UNKNOWN: u8 = 0;
const SURVIVED: u8 = 1;
const KILLED: u8 = 2;

impl CallGroup {
    /// Whether the calls are known to be safe. The first time, it may start a helper, so the caller
    /// must not be under a kill filter of the program's own.
    pub fn probe_is_safe(self) -> bool {
        if self.verdict() == UNKNOWN {
            errno::kept(probe_late);
        }
        self.verdict() == SURVIVED
    }

    /// Whether a probe has been killed. This makes no call and takes no lock, and knows of every filter that the
    /// program started under.
    pub fn is_known_to_kill(self) -> bool {
        self.verdict() == KILLED
    }

    fn verdict(self) -> u8 {
        VERDICTS[self.0].load(Relaxed)
    }

    fn set_verdict(self, verdict: u8) {
        VERDICTS[self.0].store(verdict, Relaxed);
    }
}

fn unknown_groups() -> impl Iterator<Item = CallGroup> {
    let all = (0..GROUPS).map(CallGroup);
    all.filter(|group| group.verdict() == UNKNOWN)
}

/// Returns whether there is a filter. Signals need not be blocked, since no handler is installed yet.
pub fn probe_at_start_up() -> bool {
    let is_filtered = is_filtered();
    if is_filtered {
        run_probes();
    }
    is_filtered
}

#[cold]
fn probe_late() {
    if is_filtered() {
        without_signals(run_probes);
    } else {
        unknown_groups().for_each(|group| group.set_verdict(SURVIVED));
    }
}

/// Leaves the verdicts unknown if no helper can start.
fn run_probes() {
    // The helper could be a new PID namespace's init, and end it.
    if are_children_elsewhere() {
        return;
    }
    let mut stack = subprocess::new_small_stack();
    let half = stack.len() / 2;
    let (stack, inner_stack) = stack.split_at_mut(half);
    while let Some(first) = unknown_groups().next() {
        let mut under_way = Some(first);
        let work = || {
            subprocess::set_own_limit(Resource::Nofile, 0);
            let dies_alone = dies_alone();
            for group in unknown_groups() {
                // SAFETY: it is a valid place. The store must not be put off past a call that kills.
                unsafe { (&raw mut under_way).write_volatile(Some(group)) };
                let status = if dies_alone {
                    group.make_calls();
                    0
                } else if let Ok(child) =
                    subprocess::start(inner_stack, CLONE_FILES, || group.make_calls())
                {
                    subprocess::reap(child)
                } else {
                    break;
                };
                group.set_verdict(if status == 0 { SURVIVED } else { KILLED });
            }
            under_way = None;
        };
        let Ok(child) = subprocess::start(stack, CLONE_FILES | subprocess::LIKE_VFORK, work) else {
            return;
        };
        if REAP_HELPER.verdict() == SURVIVED {
            subprocess::reap(child);
        }
        let Some(fatal) = under_way else { return };
        fatal.set_verdict(KILLED);
    }
}

/// libc's `fstat` makes the same system call as its loader.
fn inode_at(path: &CStr) -> Option<u64> {
    let (file, mut status) = (open_to_read(path).ok()?, MaybeUninit::uninit());
    // SAFETY: libc fills the record if it succeeds.
    unsafe {
        let result = libc::fstat(file.as_raw_fd(), status.as_mut_ptr());
        (result == 0).then(|| status.assume_init().st_ino)
    }
}

fn are_children_elsewhere() -> bool {
    match inode_at(c"/proc/thread-self/ns/pid") {
        Some(own) => inode_at(c"/proc/thread-self/ns/pid_for_children") != Some(own),
        None => upcalls::get().is_some_and(|upcalls| (upcalls.has_sent_children_elsewhere)()),
    }
}

/// `PR_GET_SECCOMP` is faster than `/proc`, but a filter may kill for it.
fn is_filtered() -> bool {
    read_is_filtered().unwrap_or_else(|| {
        // SAFETY: it takes no pointer.
        unsafe { syscall!(SYS_prctl, PR_GET_SECCOMP) != Ok(0) }
    })
}

fn read_is_filtered() -> Option<bool> {
    const FIELD: &[u8] = b"\nSeccomp:\t";
    let mut space = Box::<[u8]>::new_uninit_slice(4096);
    let status = open_to_read(c"/proc/thread-self/status").ok()?;
    let space: &mut [MaybeUninit<u8>] = &mut space;
    let (text, _) = rustix::io::read(&status, space).ok()?;
    let mut windows = text.windows(FIELD.len() + 1);
    windows.find_map(|window| Some(window.strip_prefix(FIELD)? != b"0"))
}

/// Before Linux 5.16, `SIGSYS` ends every process that shares the victim's memory.
fn dies_alone() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_str().unwrap_or_default();
    let parts = release.split(['.', '-']);
    parts.map_while(|part| part.parse::<u32>().ok()).ge([5, 16])
}
