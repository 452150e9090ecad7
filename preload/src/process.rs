//! Start-up, `fork`, `exec` and exit.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_long;
use rustix::io::{FdFlags, fcntl_getfd};

use crate::descriptors::{self, Handle, tags};
use crate::holders::{self, Spawn, family};
use crate::reason::Reason;
use crate::runtime::heap::{HEAP, Heap};
use crate::runtime::local::local;
use crate::runtime::lock::Guard;
use crate::runtime::signals::Shield;
use crate::runtime::{config, log, real};
use crate::service;
use crate::socket::{self, Heir, Native, Socket, State};
use crate::sys::{self, errno, sandbox};

/// What the descriptor table is to the calling thread.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Standing {
    Owner = 0,
    /// It holds every lock, so other libraries' fork handlers must go straight to libc.
    Forking,
    /// It was last seen as a `vfork` child, which shares our memory but not our descriptors.
    Guest,
}

/// The process that this memory belongs to, or zero before start-up.
static OWNER: AtomicI32 = AtomicI32::new(0);

#[cfg(not(test))]
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        start();
        if let Some(error) = errno::kept(config::error) {
            log::to_standard_error(&format!("rsocket: {error}; running on TCP\n"));
        }
        errno::kept(report_key_trouble);
        crate::inherited::note_all();
    }
    construct
};

#[cfg(not(test))]
#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn destruct() {
        before_exit();
    }
    destruct
};

#[cfg(not(test))]
fn report_key_trouble() {
    if let Err(error) = config::key() {
        let message = format_args!("{error}; connections between hosts stay on TCP");
        log::log(log::Level::Error, message);
    } else if config::is_native() && config::settings().key_file.is_some() {
        let message = format_args!("native mode does not use RSOCKET_KEY_FILE");
        log::log(log::Level::Warn, message);
    }
}

/// Runs once, from our constructor or from a hook that an earlier constructor calls.
pub fn start() {
    if OWNER
        .compare_exchange(0, this_process(), Relaxed, Relaxed)
        .is_err()
    {
        return;
    }
    errno::kept(|| {
        // Only cancellation may unwind out of a hook.
        #[cfg(not(test))]
        std::panic::set_hook(Box::new(|panic| {
            log::to_standard_error(&format!("rsocket: {panic}\n"));
            std::process::abort();
        }));
        real::prepare();
        rsocket_verbs::descriptor::set_keeper(&descriptors::private::KEEPER);
        // SAFETY: the three handlers are made to be called around `fork`.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    });
}

pub fn this_process() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// The process whose memory this is: the caller, or its `vfork` parent.
pub fn owner() -> i32 {
    OWNER.load(Relaxed)
}

/// Whether the caller is a `vfork` child. It costs a system call.
pub fn is_guest() -> bool {
    owner() != this_process()
}

fn is_running() -> bool {
    if OWNER.load(Relaxed) == 0 {
        start();
    }
    config::is_on()
}

/// Whether the caller may add to the table. A `vfork` child that has not shown itself by closing
/// anything may too: its parent gets an entry for a number that it does not use, which is harmless.
pub fn may_track() -> bool {
    is_running() && trusts_table()
}

/// Whether the library is on and the caller may change its state. It costs a system call.
#[inline(never)]
pub fn owns_memory() -> bool {
    if !is_running() || is_forking() {
        return false;
    }
    let owns = OWNER.load(Relaxed) == this_process();
    local().standing.set(if owns {
        Standing::Owner
    } else {
        Standing::Guest
    });
    owns
}

/// Whether the table describes the caller's descriptors. A `vfork` child's may have changed.
#[inline(always)]
pub fn trusts_table() -> bool {
    local().standing.get() == Standing::Owner || owns_memory()
}

pub fn is_forking() -> bool {
    local().standing.get() == Standing::Forking
}

/// The guards that a fork holds: the heap's, and all the others with the handles that they borrow.
struct Held(UnsafeCell<Option<Guards>>);
type Guards = (Guard<'static, Heap>, Box<dyn Any>);

// SAFETY: only the thread that holds the table's lock touches it.
unsafe impl Sync for Held {}

static HELD: Held = Held(UnsafeCell::new(None));

/// Hands every connection back to TCP, and takes every lock so that the child finds none held.
///
/// # Safety
/// The same thread must call [`after_fork`] next, in the parent and in the child.
pub unsafe extern "C" fn before_fork() {
    /// The handles are dropped after the guards that borrow from them.
    fn extend<T>(handle: &Handle<T>) -> &'static T {
        // SAFETY: see above.
        unsafe { &*std::ptr::from_ref(&**handle) }
    }
    errno::kept(|| {
        let (step, table) = (service::STEP.lock(), descriptors::TABLE.lock());
        let (sets, sockets) = (descriptors::all_sets(), descriptors::all_sockets());
        let scans: Vec<_> = sets.iter().map(|set| extend(set).lock_scan()).collect();
        let mut states: Vec<_> = sockets.iter().map(|socket| extend(socket).lock()).collect();

        if states.iter_mut().fold(false, |is_shared, state| {
            state.prepare_to_fork() | is_shared
        }) {
            family::expect_child();
        }
        let members: Vec<_> = sets
            .iter()
            .map(|set| extend(set).prepare_to_fork())
            .collect();
        let others = Box::new((
            service::lock_desk(),
            members,
            states,
            scans,
            sockets,
            sets,
            table,
            step,
        ));
        rsocket_verbs::fault_point!("fork.prepared");
        local().standing.set(Standing::Forking);
        // SAFETY: this thread holds the table's lock.
        unsafe { *HELD.0.get() = Some((HEAP.lock(), others)) };
    });
}

/// # Safety
/// The calling thread must have called [`before_fork`].
pub unsafe extern "C" fn after_fork() {
    errno::kept(|| {
        let is_child = OWNER.swap(this_process(), Relaxed) != this_process();
        let _shield = Shield::raise();
        rsocket_verbs::fault_point!("fork.forked");
        if is_child {
            tags::forget_pollers();
            holders::forget_spawns();
            tags::having(tags::PRIVATE)
                .filter(|&fd| tags::get(fd) & tags::GHOST != 0)
                .for_each(sys::thread::close_orphan);
        }
        local().standing.set(Standing::Owner);
        // SAFETY: this thread holds the table's lock until what it takes is dropped.
        drop(unsafe { (*HELD.0.get()).take() });
        // Before any other handler can close a socket, which would end the parent's connection.
        if is_child {
            rsocket_verbs::fault_point!("fork.child_started");
            descriptors::all_sockets()
                .iter()
                .for_each(|socket| socket.leave_parent());
            family::note_start();
        }
    });
}

pub fn each_socket(work: impl Fn(&mut State)) {
    for socket in descriptors::all_sockets() {
        work(&mut socket.lock());
    }
}

/// Leaves the rings as `close` would, so that peers need not find out that we have gone.
pub fn before_exit() {
    // The handler of a fault in one of our own hooks may be calling, with a lock held.
    if tags::has_had_private() && !Shield::is_raised() && owns_memory() {
        if config::may_use_service() {
            each_socket(State::start_leaving);
        }
        each_socket(State::prepare_to_exit);
    }
}

/// Runs a call after which the kernel refuses commands for the cards that are open.
pub fn changing_credentials<T>(change: impl FnOnce() -> T) -> T {
    if !errno::kept(|| config::may_use_service() && owns_memory()) {
        return change();
    }
    errno::kept(|| {
        each_socket(|state| state.leave_card(Reason::Interrupted("changed its credentials")))
    });
    let result = change();
    errno::kept(|| {
        service::replace_thread();
        each_socket(|state| _ = state.with_native(Native::renew_ids));
    });
    result
}

/// Runs a call that installs a seccomp filter, which may deny what leaving the rings needs. With no
/// filter, it enters strict mode.
///
/// # Safety
/// `filter` must be as `seccomp` takes it.
pub unsafe fn entering_sandbox(
    filter: Option<&libc::sock_fprog>,
    enter: impl FnOnce() -> c_long,
) -> c_long {
    if config::is_native() || sandbox::is_deadly() || !errno::kept(owns_memory) {
        return enter();
    }
    let warn = |denial| {
        let message = format_args!("new connections stay on TCP, because {denial}");
        log::log(log::Level::Warn, message);
    };
    // SAFETY: the caller vouches for it.
    if unsafe { sandbox::can_kill(filter) } {
        return sandbox::expect_deadly(|| {
            errno::kept(socket::leave_for_sandbox);
            errno::kept(|| warn(sandbox::Denial::Deadly));
            log::silence_by(enter)
        });
    }
    errno::kept(socket::leave_for_sandbox);
    let result = enter();
    if let Some(denial) = sandbox::probe() {
        errno::kept(|| {
            warn(denial);
            each_socket(|state| state.hand_back(Reason::Sandbox(denial)));
        });
    }
    result
}

/// The descriptors of sockets that a new program would get.
fn inheritable(copied: &[RawFd]) -> Vec<(RawFd, Handle<Socket>)> {
    let stays_open =
        |fd| fcntl_getfd(sys::borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    tags::having(tags::SOCKET)
        .filter_map(|fd| Some((fd, descriptors::socket_in_table(fd)?)))
        // A relay would otherwise keep a stand-in for us in vain.
        .inspect(|(_, socket)| socket.catch_up())
        .filter(|(fd, _)| copied.contains(fd) || stays_open(*fd))
        .collect()
}

/// Runs a call that replaces the program, and returns only if it fails.
pub fn while_executing<T>(exec: impl FnOnce() -> T) -> T {
    // A `vfork` child that succeeds would leave this in its parent's memory.
    let _spawn = (!is_guest()).then(Spawn::begin);
    errno::kept(|| {
        socket::bequeath(inheritable(&[]), Heir::Exec);
        if config::may_use_service() && owns_memory() {
            // The others are about to close, and a card's peer takes FIN with no farewell for a reset.
            each_socket(|state| {
                state.leave_card(Reason::Interrupted("tried to start another program"));
                state.with_native(Native::flush);
            });
        }
    });
    rsocket_verbs::fault_point!("exec.prepared");
    exec()
}

/// Runs a call that starts a child by itself, and gives it `copied` besides what stays open.
pub fn while_spawning<T>(copied: Vec<RawFd>, spawn: impl FnOnce() -> T) -> T {
    let _spawn = Spawn::begin();
    errno::kept(|| socket::bequeath(inheritable(&copied), Heir::Child));
    spawn()
}
