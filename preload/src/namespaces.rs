//! Moves to other namespaces, after which a relay could not be started or reached.
//!
//! A relay is a child, so it would start in a new PID namespace as its process 1, or die with that.
//! Its name is known in one network namespace only. So unread ring bytes go to a relay before the
//! move, and no connection upgrades where it could not have another.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use libc::{CLONE_NEWNET, CLONE_NEWPID};
use rsocket_sys::Descriptor;
use rustix::fs::RawDir;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::descriptors::each_socket;
use crate::runtime::{config, process, stack};
use crate::stats::reason::Reason;
use crate::sys::network::namespace_of;
use crate::sys::{self, sandbox};
use crate::{service, socket};

const MOVING: Reason = Reason::Interrupted("changed a namespace, or made one for a child");

/// Moves that are under way. A forked child has none.
static MOVES: AtomicU32 = AtomicU32::new(0);
/// Whether one thread of several has changed its network namespace. A forked child has one thread.
static HAS_MOVED_THREAD: AtomicBool = AtomicBool::new(false);
/// Which PID namespace this process's children start in. It outlasts `exec`, and so starts unknown.
static CHILDREN: AtomicU8 = AtomicU8::new(UNKNOWN);
const UNKNOWN: u8 = 0;
const HERE: u8 = 1;
const ELSEWHERE: u8 = 2;

/// No connection upgrades while this lasts.
pub struct Move(());

impl Move {
    /// `None` if these `clone` flags leave relays unharmed, or the caller is a `vfork` child.
    pub fn begin(flags: c_int) -> Option<Self> {
        if flags & (CLONE_NEWNET | CLONE_NEWPID) == 0 || !may_act() {
            return None;
        }
        stack::run(|| {
            let started = process::owns_memory().then(Self::count);
            socket::relay_unread_bytes(MOVING);
            started
        })
    }

    fn count() -> Self {
        MOVES.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Move {
    fn drop(&mut self) {
        let _ = MOVES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

fn may_act() -> bool {
    config::is_on() && !config::is_native() && !sandbox::is_deadly() && !process::is_forking()
}

/// Runs `unshare` or `setns` for the namespaces that `flags` name.
pub fn moving<T: Copy + Into<i64>>(flags: c_int, call: impl FnOnce() -> T) -> T {
    let started = Move::begin(flags);
    let result = call();
    if started.is_some() && flags & CLONE_NEWNET != 0 && result.into() == 0 {
        HAS_MOVED_THREAD.fetch_or(!sys::is_single_threaded(), SeqCst);
    }
    if started.is_some() && flags & CLONE_NEWPID != 0 && result.into() == 0 {
        CHILDREN.store(stack::run(find_children).unwrap_or(ELSEWHERE), SeqCst);
    }
    result
}

/// Before a call that the kernel refuses to a process with several threads.
pub fn end_service_thread() {
    stack::run(|| {
        if config::may_use_service() && may_act() && process::owns_memory() {
            let _no_upgrades = Move::count();
            crate::socket::leave_cards(MOVING);
            service::await_end();
        }
    });
}

/// `None` with no `/proc`.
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

/// `None` with no `/proc`.
fn do_threads_share_network() -> Option<bool> {
    let own = rustix::fs::readlink(c"/proc/thread-self/ns/net", Vec::new()).ok()?;
    let tasks = sys::proc::open_to_read(c"/proc/self/task").ok()?;
    let mut buffer = [MaybeUninit::uninit(); 512];
    let mut entries = RawDir::new(&tasks, &mut buffer);
    while let Some(entry) = entries.next() {
        let link = [entry.ok()?.file_name().to_bytes(), b"/ns/net"].concat();
        // A thread that has ended has no link.
        if rustix::fs::readlinkat(&tasks, link, Vec::new()).is_ok_and(|theirs| theirs != own) {
            return Some(false);
        }
    }
    Some(true)
}

/// Fails, with the reason, if bytes that are taken from the kernel now might find no relay later.
pub fn check_relay() -> Result<(), Reason> {
    if MOVES.load(SeqCst) > 0 {
        Err(MOVING)
    } else if are_children_elsewhere() {
        Err(Reason::ChildrenElsewhere)
    } else if HAS_MOVED_THREAD.load(SeqCst) && do_threads_share_network() != Some(true) {
        Err(Reason::ThreadsElsewhere)
    } else {
        Ok(())
    }
}

/// Fails, with the reason, if namespaces keep the socket on TCP. Its peer would be looked for in
/// the calling thread's network namespace, where its addresses may be another connection's.
pub fn check_upgrade(fd: RawFd) -> Result<(), Reason> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let probe = net::socket_with(family, SocketType::DGRAM, flags, None).map(Descriptor::transient);
    let own = probe.ok().and_then(|probe| namespace_of(probe.as_raw_fd()));
    match own.zip(namespace_of(fd)) {
        Some((own, sockets)) if own != sockets => Err(Reason::OtherNetwork),
        _ => check_relay(),
    }
}

/// In a forked child.
pub fn leave_parent() {
    HAS_MOVED_THREAD.store(false, SeqCst);
    let (moves, children) = (MOVES.swap(0, SeqCst), CHILDREN.swap(HERE, SeqCst));
    // A parent in another PID namespace has no id in this one.
    if (moves > 0 || children == ELSEWHERE) && may_act() && rustix::process::getppid().is_none() {
        each_socket(|state| {
            if !state.is_listener {
                state.hand_back(Reason::OlderThanNamespace);
            }
        });
    }
}
