//! Finds out whether a seccomp filter that we did not see installed kills for a call of ours.
//!
//! Such a filter cannot be read, so a helper process makes [the calls](super::probed_calls) first.
//! That happens only under a filter: at start-up, or when the calls are first needed if an inline
//! call has installed it since. A forked child inherits the answers with the filter.
//!
//! Up to the helper's `clone`, this makes only calls that the loader has survived.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLONE_FILES, PR_GET_SECCOMP, SYS_prctl};
use rsocket_sys::Descriptor;
use rsocket_sys::thread::without_signals;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::Resource;

use super::probed_calls::CALLS;
use super::{errno, helper};
use crate::runtime::real;

/// Names calls that are of use only together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Probe(usize);

/// It is first, since a helper that a later probe kills must be reaped.
pub(super) const REAP_HELPER: Probe = Probe(0);
/// All that the library cannot do without.
pub const UPGRADE: Probe = Probe(1);
pub const LOGGING: Probe = Probe(2);
pub const SYSTEM_V: Probe = Probe(3);
pub const ROBUST_LIST: Probe = Probe(4);
pub const MEMORY_LOCKS: Probe = Probe(5);
const PROBES: usize = 6;

static VERDICTS: [AtomicU8; PROBES] = [const { AtomicU8::new(UNKNOWN) }; PROBES];
const UNKNOWN: u8 = 0;
const SURVIVED: u8 = 1;
const KILLED: u8 = 2;

impl Probe {
    /// Whether the calls are known to be safe. The first time, it may start a helper, so the caller
    /// must not be under a deadly filter of the program's own.
    pub fn passes(self) -> bool {
        if self.verdict() == UNKNOWN {
            errno::kept(probe_late);
        }
        self.verdict() == SURVIVED
    }

    /// It makes no call and takes no lock. It knows of every filter that the program started under.
    pub fn has_been_killed(self) -> bool {
        self.verdict() == KILLED
    }

    fn verdict(self) -> u8 {
        VERDICTS[self.0].load(Relaxed)
    }

    fn settle(self, verdict: u8) {
        VERDICTS[self.0].store(verdict, Relaxed);
    }

    fn make_calls(self) {
        let calls = CALLS.iter().filter(|call| call.probe == self);
        calls.for_each(|call| _ = call.make());
    }
}

fn unknown_probes() -> impl Iterator<Item = Probe> {
    let all = (0..PROBES).map(Probe);
    all.filter(|probe| probe.verdict() == UNKNOWN)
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
        unknown_probes().for_each(|probe| probe.settle(SURVIVED));
    }
}

/// Leaves the verdicts unknown if no helper can start.
fn run_probes() {
    // The helper could be a new PID namespace's init, and end it.
    if are_children_elsewhere() {
        return;
    }
    let mut stack = helper::new_small_stack();
    let half = stack.len() / 2;
    let (stack, inner_stack) = stack.split_at_mut(half);
    while let Some(first) = unknown_probes().next() {
        let mut under_way = Some(first);
        let work = || {
            helper::set_own_limit(Resource::Nofile, 0);
            let dies_alone = dies_alone();
            for probe in unknown_probes() {
                // SAFETY: it is a valid place. The store must not be put off past a call that kills.
                unsafe { (&raw mut under_way).write_volatile(Some(probe)) };
                let has_survived = match dies_alone {
                    true => {
                        probe.make_calls();
                        Ok(true)
                    }
                    false => helper::start(inner_stack, CLONE_FILES, || probe.make_calls())
                        .map(|child| helper::reap(child) == 0),
                };
                match has_survived {
                    Ok(true) => probe.settle(SURVIVED),
                    Ok(false) => probe.settle(KILLED),
                    Err(_) => break,
                }
            }
            under_way = None;
        };
        let Ok(child) = helper::start(stack, CLONE_FILES | helper::LIKE_VFORK, work) else {
            return;
        };
        if REAP_HELPER.verdict() == SURVIVED {
            helper::reap(child);
        }
        let Some(fatal) = under_way else { return };
        fatal.settle(KILLED);
    }
}

/// rustix's `open` is another system call than the loader's.
fn open(path: &CStr) -> Option<Descriptor> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::openat(CWD, path, flags, Mode::empty());
    file.map(Descriptor::transient).ok()
}

/// libc's `fstat` makes the same system call as its loader.
fn inode_at(path: &CStr) -> Option<u64> {
    let (file, mut status) = (open(path)?, MaybeUninit::uninit());
    // SAFETY: libc fills the record if it succeeds.
    unsafe {
        (libc::fstat(file.as_raw_fd(), status.as_mut_ptr()) == 0)
            .then(|| status.assume_init().st_ino)
    }
}

fn are_children_elsewhere() -> bool {
    match inode_at(c"/proc/thread-self/ns/pid") {
        Some(own) => inode_at(c"/proc/thread-self/ns/pid_for_children") != Some(own),
        None => crate::namespaces::has_sent_children_elsewhere(),
    }
}

/// `PR_GET_SECCOMP` is faster than `/proc`, but a filter may kill for it.
fn is_filtered() -> bool {
    read_is_filtered().unwrap_or_else(|| {
        // SAFETY: it takes no pointer.
        unsafe { real::syscall(SYS_prctl, PR_GET_SECCOMP as usize, 0, 0, 0, 0, 0) != 0 }
    })
}

fn read_is_filtered() -> Option<bool> {
    const FIELD: &[u8] = b"\nSeccomp:\t";
    let mut space = Box::<[u8]>::new_uninit_slice(4096);
    let status = open(c"/proc/thread-self/status")?;
    let space: &mut [MaybeUninit<u8>] = &mut space;
    let (text, _) = rustix::io::read(&status, space).ok()?;
    let mut windows = text.windows(FIELD.len() + 1);
    windows.find_map(|window| Some(window.strip_prefix(FIELD)? != b"0"))
}

/// Before Linux 5.16, `SIGSYS` ends every process that shares the victim's memory.
fn dies_alone() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_str().unwrap_or_default();
    let numbers = release
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    numbers.ge([5, 16])
}
