//! Whether the process's namespaces allow an upgrade, and a *relay*: the helper process that delivers
//! unread ring bytes to a reader that no hook follows.
//!
//! A relay is a child, so in a new PID namespace it would be process 1, or die with that. Its address
//! is known in one network namespace only.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use crate::stats::reason::Reason;
use crate::sys;
use crate::sys::network::namespace_of;

pub const CHANGING_NAMESPACE: Reason =
    Reason::Interrupted("changed a namespace, or made one for a child");

/// Changes of namespace that are under way. A forked child has none.
pub static CHANGES_UNDER_WAY: AtomicU32 = AtomicU32::new(0);
/// Whether one thread of several has changed its network namespace. A forked child has one thread.
pub static HAS_MOVED_THREAD: AtomicBool = AtomicBool::new(false);
/// Which PID namespace this process's children start in. It outlasts `exec`, and so starts unknown.
static CHILDREN: AtomicU8 = AtomicU8::new(UNKNOWN);
const UNKNOWN: u8 = 0;
const HERE: u8 = 1;
const ELSEWHERE: u8 = 2;

/// Reads from `/proc` whether children start [`HERE`] or [`ELSEWHERE`]. `None` with no `/proc`.
fn find_children() -> Option<u8> {
    let name = |link| rustix::fs::readlink(link, Vec::new());
    let own = name(c"/proc/thread-self/ns/pid").ok()?;
    match name(c"/proc/thread-self/ns/pid_for_children") {
        Ok(theirs) if theirs == own => Some(HERE),
        // A namespace has no name until it has a process.
        Ok(_) | Err(Errno::NOENT) => Some(ELSEWHERE),
        Err(_) => None,
    }
}

/// Whether a relay would start in another PID namespace than this process's.
pub fn are_children_elsewhere() -> bool {
    if CHILDREN.load(SeqCst) == UNKNOWN {
        let found = find_children().unwrap_or(HERE);
        let _ = CHILDREN.compare_exchange(UNKNOWN, found, SeqCst, SeqCst);
    }
    has_sent_children_elsewhere()
}

/// As [`are_children_elsewhere`], as far as that is known with no system call.
pub fn has_sent_children_elsewhere() -> bool {
    CHILDREN.load(SeqCst) == ELSEWHERE
}

/// Fails if a relay that this process started later could not last, or could not be reached.
pub fn check_relay() -> Result<(), Reason> {
    if CHANGES_UNDER_WAY.load(SeqCst) > 0 {
        Err(CHANGING_NAMESPACE)
    } else if are_children_elsewhere() {
        Err(Reason::ChildrenElsewhere)
    } else if HAS_MOVED_THREAD.load(SeqCst) && sys::proc::do_threads_share_network() != Ok(true) {
        Err(Reason::ThreadsElsewhere)
    } else {
        Ok(())
    }
}

/// Fails, with the reason, if namespaces keep the socket on TCP. Its peer would be looked for in
/// the calling thread's network namespace, where its addresses may be another connection's.
pub fn check_upgrade(fd: RawFd) -> Result<(), Reason> {
    let probe = sys::open_socket(AddressFamily::UNIX, SocketType::DGRAM);
    let own = probe.ok().and_then(|probe| namespace_of(probe.as_raw_fd()));
    match own.zip(namespace_of(fd)) {
        Some((own, sockets)) if own != sockets => Err(Reason::OtherNetwork),
        _ => check_relay(),
    }
}

/// Call this when the process has changed the PID namespace of its children.
pub fn note_new_pid_namespace() {
    CHILDREN.store(find_children().unwrap_or(ELSEWHERE), SeqCst);
}

/// Resets the state in a forked child. Returns whether the child may be in another PID namespace than its parent.
pub fn leave_parent() -> bool {
    HAS_MOVED_THREAD.store(false, SeqCst);
    let was_changing = CHANGES_UNDER_WAY.swap(0, SeqCst) > 0;
    CHILDREN.swap(HERE, SeqCst) == ELSEWHERE || was_changing
}
