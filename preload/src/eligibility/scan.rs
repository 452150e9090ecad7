//! Schedules the scan of the program's code for inline system calls, which no hook would see.
//!
//! The scan starts when a connection first qualifies. It runs in slices within the program's own calls, and at once
//! inside `dlopen` after a connection may have upgraded.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rsocket_core::config::settings::InlineCalls;
use rsocket_intercept::audit::{Audit, AuditFinding, TimeSlice};
use rsocket_intercept::{Object, loader};
use rsocket_sys::generation::generation;

use crate::runtime::clock::{self, MICROSECOND, MILLISECOND, Nanos};
use crate::runtime::local::local;
use crate::runtime::lock::{Lock, LockGuard};
use crate::runtime::{config, sandbox, stack};
use crate::share::holders::fork_tree;
use crate::stats::coverage::{self, BlindSpot, IS_CODE_CLEAN};
use crate::stats::reason::Reason;
use crate::sys;

/// How long a slice of the scan runs, give or take its last step. Two slices stay under a millisecond.
const SLICE: Nanos = 300 * MICROSECOND;
/// A thread scans one slice for each turn of its event loop. If it never waits, it scans the next after
/// the long pause, or after the short one if it keeps using one socket.
const SHORT_PAUSE: Nanos = 250 * MICROSECOND;
const LONG_PAUSE: Nanos = 10 * MILLISECOND;
/// More calls than an event loop makes on a socket in passing.
const MANY_CALLS: u8 = 4;

struct Scanner {
    /// `None` until start-up.
    audit: Option<Audit>,
    /// Takes every connection off its rings, for a blind spot that has been recorded.
    fall_back: fn(),
    /// The loader reports its events to [`on_loader_event`].
    is_watching: bool,
    /// The loader is adding or removing objects, so none may be read.
    is_loading: bool,
}

/// This lock comes after a socket's and the loader's, and a fork holds it.
static SCANNER: Lock<Scanner> = Lock::new(Scanner {
    audit: None,
    fall_back: || (),
    is_watching: false,
    is_loading: false,
});

/// Counts the program's calls on one socket since the last slice ended.
#[derive(Default)]
pub struct CallsSinceSlice {
    slice_ended: Nanos,
    count: u8,
}

/// Call this at start-up. The objects in `hooked` are intercepted at their functions.
pub fn prepare(hooked: impl Iterator<Item = Object>, fall_back: fn()) {
    let mut scanner = SCANNER.lock();
    (scanner.audit, scanner.fall_back) = (Some(Audit::new(hooked)), fall_back);
    let is_trusted = config::settings().inline_calls == InlineCalls::Trust;
    IS_CODE_CLEAN.store(is_trusted, SeqCst);
}

/// Notes that the calling thread has waited, which ends a turn of its event loop.
#[inline]
pub fn note_wait() {
    local().slice_ended.set(0);
}

/// Fails until the connection on `fd` may upgrade, and meanwhile moves the scan on.
pub fn check(fd: RawFd, calls: &mut CallsSinceSlice) -> Result<(), Reason> {
    Reason::check_coverage()?;
    if !IS_CODE_CLEAN.load(SeqCst) && is_due(fd, calls) && !SCANNER.is_held() {
        let (mut scanner, start) = (SCANNER.lock(), clock::now());
        scanner.watch_loader()?;
        // Nothing has upgraded yet, so a finding needs no fall-back.
        let scanned = scanner.take_slice(start, false);
        scanned.map_err(|finding| Reason::BlindSpot(coverage::record(finding.into())))?;
        (calls.slice_ended, calls.count) = (clock::now(), MANY_CALLS);
        local().slice_ended.set(calls.slice_ended);
    }
    let is_clean = IS_CODE_CLEAN.load(SeqCst);
    is_clean.then_some(()).ok_or(Reason::Scanning)
}

fn is_due(fd: RawFd, calls: &mut CallsSinceSlice) -> bool {
    let ended = local().slice_ended.get();
    // The count goes on while the threads of a pool take turns on one socket, as gRPC's do.
    if ended > calls.slice_ended {
        (calls.slice_ended, calls.count) = (ended, 0);
    }
    calls.count = calls.count.saturating_add(1);
    let pause = clock::now().saturating_sub(ended);
    // A thread that blocks on one socket has no other clients to keep waiting.
    pause >= LONG_PAUSE
        || calls.count >= MANY_CALLS && (pause >= SHORT_PAUSE || !sys::is_nonblocking(fd))
}

impl Scanner {
    fn watch_loader(&mut self) -> Result<(), Reason> {
        if !self.is_watching {
            loader::watch(on_loader_event)?;
            self.is_watching = true;
            self.follow_loader();
        }
        Ok(())
    }

    fn follow_loader(&mut self) {
        self.is_loading = !loader::is_list_consistent();
        if let (false, Some(audit)) = (self.is_loading, &mut self.audit) {
            // SAFETY: before it unloads anything, the loader calls `on_loader_event`, which waits
            // for our lock and then stops all scanning.
            unsafe { audit.refresh() };
        }
    }

    /// Scans for one [`SLICE`]. Returns whether there is more that could be scanned now.
    fn take_slice(&mut self, start: Nanos, may_block: bool) -> Result<bool, AuditFinding> {
        let (false, Some(audit)) = (self.is_loading, &mut self.audit) else {
            return Ok(false);
        };
        audit.advance(&TimeSlice {
            is_over: &|| clock::now() >= start + SLICE,
            may_block,
            is_locked: &is_locked,
            clean_files: fork_tree::clean_files(),
        })?;
        IS_CODE_CLEAN.fetch_or(audit.is_complete(), SeqCst);
        Ok(!audit.is_complete())
    }
}

/// The loader calls this, with its lock held, before any code of a new object has run.
extern "C" fn on_loader_event() {
    stack::run(|| {
        if !config::is_on() || sandbox::has_kill_filter() {
            return;
        }
        // With a blind spot already, another thread may not have finished the fall-back.
        if coverage::blind_spot().is_some() || scan_new_objects().map_err(coverage::record).is_err()
        {
            let fall_back = SCANNER.lock().fall_back;
            fall_back();
        }
    });
}

fn scan_new_objects() -> Result<(), BlindSpot> {
    SCANNER.lock().follow_loader();
    // The lock is dropped between slices, to let in signal handlers and forks.
    let mut has_more = true;
    while has_more && IS_CODE_CLEAN.load(SeqCst) {
        has_more = SCANNER.lock().take_slice(clock::now(), true)?;
    }
    Ok(())
}

/// A bit for each fd through which a record lock has been asked for. A lock ends with that fd, and a stale
/// bit costs only an `fstat` of whichever file has the fd now.
static LOCKED_FDS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];

pub fn note_record_lock(fd: RawFd) {
    let word = LOCKED_FDS.get(fd as usize / 64);
    word.inspect(|word| _ = word.fetch_or(1 << (fd % 64), Relaxed));
}

/// Whether the program may hold a POSIX record lock on this file. The scan must not open such a file,
/// since closing any fd of it would drop the lock.
fn is_locked(inode: u64) -> bool {
    let words = (0..).step_by(64).zip(&LOCKED_FDS);
    let words = words.map(|(first, word)| (first, word.load(Relaxed)));
    words
        .filter(|&(_, bits)| bits != 0)
        .flat_map(|(first, bits)| (first..first + 64).filter(move |fd| bits >> (fd % 64) & 1 != 0))
        .any(|fd| rustix::fs::fstat(sys::borrow(fd)).is_ok_and(|file| file.st_ino == inode))
}

/// Pauses the scan across a fork. The number is the parent's fork generation.
pub struct ForkGuard(LockGuard<'static, Scanner>, u32);

pub fn lock_for_fork() -> ForkGuard {
    ForkGuard(SCANNER.lock(), generation())
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        // The thread that was scanning inside `dlopen` does not exist in the child.
        let is_complete = self.0.audit.as_ref().is_none_or(Audit::is_complete);
        if !is_complete && self.1 != generation() {
            IS_CODE_CLEAN.store(false, SeqCst);
        }
    }
}
