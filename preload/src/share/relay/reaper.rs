//! Hides relays (the helper processes behind proxy sockets) from a subreaper or process 1, which adopt orphans.
//!
//! Such a process starts its own relays as children with no exit signal, which a plain `wait` does not see. But
//! Linux gives every orphan `SIGCHLD` as its exit signal, and also sends that for any child that ends after its
//! parent's `exec`. The waits and the signal are therefore filtered here, and relays are reaped. A child's
//! *event* is an exit, a stop or a continuation that `waitid` can report.
//!
//! The statics are lock-free. Those that hold pids mean nothing to a forked child, and do it no harm.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::{mem, ptr};

use libc::{
    __WALL, __WCLONE, P_ALL, P_PGID, P_PID, WCONTINUED, WEXITED, WNOHANG, WNOWAIT, WSTOPPED,
    idtype_t, siginfo_t,
};
use rustix::io::{Errno, Result};

use super::addresses;
use super::children::Children;
use crate::fd::open;
use crate::runtime::clock::{MILLISECOND, Nanos, SECOND};
use crate::runtime::kernel_poll::poll_timeout;
use crate::runtime::signals::SignalGuard;
use crate::runtime::{clock, config, process, sandbox, stack};
use crate::share::withhold::withhold;
use crate::sys::signal::action_of;
use crate::sys::syscall::syscall;

/// How long process 1 puts off its exit, for relays whose connections something keeps open.
const EXIT_TIMEOUT: Nanos = SECOND;

/// The pid of this process, once it has been a subreaper or had a relay as its child.
static RELAYS_PARENT: AtomicI32 = AtomicI32::new(0);
/// How many relays this process has started as its children, and not yet reaped by their count.
static OWN_RELAYS: AtomicUsize = AtomicUsize::new(0);
/// A child of the program's. While it lasts, `/proc` need not be searched for another.
static KNOWN_CHILD: AtomicI32 = AtomicI32::new(0);
/// The program's own zombie that [`reap_ended`] last stopped at.
static LAST_ZOMBIE: AtomicI32 = AtomicI32::new(0);
/// The relays that were reaped last, whose `SIGCHLD` may still be pending.
static REAPED: [AtomicI32; 64] = [const { AtomicI32::new(0) }; 64];
static REAPED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Whether the orphans of this process's children become its own.
pub fn adopts_orphans() -> bool {
    process::current_pid() == 1 || rustix::process::child_subreaper().is_ok_and(|is| is.is_some())
}

/// Call this at start-up, and whenever the process may have become a subreaper.
pub fn note_if_subreaper() {
    if config::is_on() && !sandbox::may_have_kill_filter() && adopts_orphans() {
        expect_relays();
    }
}

pub(super) fn note_own_relay() {
    OWN_RELAYS.fetch_add(1, Relaxed);
    expect_relays();
}

fn expect_relays() {
    if !process::is_vfork_child() {
        RELAYS_PARENT.store(process::owner_pid(), Relaxed);
    }
}

/// Whether a child of this process may be a relay. The answer takes no system call.
pub fn may_have_relays() -> bool {
    [1, RELAYS_PARENT.load(Relaxed)].contains(&process::owner_pid())
        && config::is_on()
        && !process::is_forking()
        && !sandbox::may_have_kill_filter()
}

/// Records a child of the program's own.
pub fn note_child(pid: i32) {
    KNOWN_CHILD.store(pid, Relaxed);
}

/// `waitid`, with no wait. `None` if there are such children, but none has an event.
fn poll(kind: idtype_t, id: i32, options: c_int) -> Result<Option<siginfo_t>> {
    // SAFETY: zeros are a valid record, which the kernel fills.
    unsafe {
        let mut info: siginfo_t = mem::zeroed();
        syscall!(libc::SYS_waitid, kind, id, &raw mut info, options | WNOHANG)?;
        Ok((pid_in(&info) != 0).then_some(info))
    }
}

pub fn pid_in(info: &siginfo_t) -> i32 {
    // SAFETY: the field is a plain number, whatever the signal.
    unsafe { info.si_pid() }
}

fn has_child(kind: idtype_t, id: i32, options: c_int) -> bool {
    poll(kind, id, options | WEXITED | WNOWAIT).is_ok()
}

fn was_reaped(pid: i32) -> bool {
    REAPED.iter().any(|reaped| reaped.load(Relaxed) == pid) && !has_child(P_PID, pid, __WALL)
}

fn is_relay(pid: i32) -> bool {
    Children::of_this_process().is_some_and(|children| children.is_relay(pid)) || was_reaped(pid)
}

/// Takes a relay's event, which reaps it if it has ended.
fn reap(pid: i32) {
    REAPED[REAPED_COUNT.fetch_add(1, Relaxed) % REAPED.len()].store(pid, Relaxed);
    let _ = poll(P_PID, pid, WEXITED | WSTOPPED | WCONTINUED | __WALL);
}

/// The children that a wait with these options is for, and whether each is a relay.
fn list_children(options: c_int) -> Vec<(i32, bool)> {
    let list = |children: Children| children.list(|pid| has_child(P_PID, pid, options));
    Children::of_this_process().map_or(Vec::new(), list)
}

fn relays() -> Vec<i32> {
    let children = list_children(__WALL).into_iter();
    let relays = children.filter_map(|(pid, is_relay)| is_relay.then_some(pid));
    relays.collect()
}

/// The first event of a child of the program's own, which is left for it to take. Reaps any relays before it.
fn first_program_event(options: c_int) -> Result<Option<siginfo_t>> {
    loop {
        match poll(P_ALL, 0, options | WNOWAIT)? {
            Some(info) if is_relay(pid_in(&info)) => reap(pid_in(&info)),
            event => return Ok(event),
        }
    }
}

fn has_only_relays(options: c_int) -> bool {
    // A relay has left our process group, which most children stay in.
    if has_child(P_PGID, 0, options) || has_child(P_PID, KNOWN_CHILD.load(Relaxed), options) {
        return false;
    }
    let children = list_children(options);
    let own = children.iter().find(|(_, is_relay)| !is_relay);
    own.inspect(|(pid, _)| note_child(*pid)).is_none() && !children.is_empty()
}

/// What `waitid` would find among all children with these options if there were no relays: a pid, or `None` if
/// it would have to wait. Reaps the relays that have ended.
#[inline(never)]
pub fn next_child(options: c_int) -> Result<Option<i32>> {
    stack::run(|| {
        reap_own_relays();
        match first_program_event(options)? {
            None if has_only_relays(options) => Err(Errno::CHILD),
            event => Ok(event.as_ref().map(pid_in)),
        }
    })
}

/// The children to sleep on when [`next_child`] has found no event, as `waitid` names them.
///
/// If children leave no zombies, a wait for any of them lasts until the last has gone, relays included.
#[inline(never)]
pub fn children_to_await(options: c_int) -> (idtype_t, i32) {
    let own_child = || {
        let known = KNOWN_CHILD.load(Relaxed);
        let search = || list_children(options).into_iter().find(|child| !child.1);
        if has_child(P_PID, known, options) {
            return Some(known);
        }
        match search() {
            Some((pid, _)) => Some(pid),
            // The program's children have just gone. A wait for its own pid, which is no child, ends at once.
            None => has_only_relays(options).then(process::owner_pid),
        }
    };
    stack::run(|| {
        // A wait for one child would miss another's stop or continuation.
        let is_for_exits = options & (WSTOPPED | WCONTINUED) == 0;
        let child = (is_for_exits && leaves_no_zombies()).then(own_child);
        child.flatten().map_or((P_ALL, 0), |pid| (P_PID, pid))
    })
}

fn leaves_no_zombies() -> bool {
    action_of(libc::SIGCHLD).is_some_and(|action| {
        action.sa_sigaction == libc::SIG_IGN || action.sa_flags & libc::SA_NOCLDWAIT != 0
    })
}

/// Reaps the relays that have ended, for a program that may never wait for just any child.
#[inline(never)]
pub fn reap_ended() {
    stack::run(|| {
        reap_own_relays();
        // A zombie that the program leaves hides those behind it.
        if let Ok(Some(zombie)) = first_program_event(WEXITED)
            && LAST_ZOMBIE.swap(pid_in(&zombie), Relaxed) == pid_in(&zombie)
        {
            relays().into_iter().for_each(reap);
        }
    });
}

/// Reaps the relays that have no exit signal. With no `/proc`, that is all that they are known by.
fn reap_own_relays() {
    let count_down = || OWN_RELAYS.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    while let Ok(Some(zombie)) = first_program_event(WEXITED | __WCLONE)
        && Children::of_this_process().is_none()
        && count_down().is_ok()
    {
        reap(pid_in(&zombie));
    }
}

/// Returns whether a signal is about relays alone, which it reaps, and so must be dropped. One `SIGCHLD` can
/// stand for several children, so if another has an event, `info` is changed to that. No lock may be held.
#[inline(never)]
pub fn filter_sigchld(info: &mut siginfo_t) -> bool {
    if info.si_signo != libc::SIGCHLD || info.si_code <= 0 || !may_have_relays() {
        return false;
    }
    stack::run(|| {
        if !is_relay(pid_in(info)) {
            return false;
        }
        reap(pid_in(info));
        let event = first_program_event(WEXITED | WSTOPPED | WCONTINUED).unwrap_or(None);
        event.map(|event| *info = event).is_none()
    })
}

fn is_init() -> bool {
    process::owner_pid() == 1
        && may_have_relays()
        && !SignalGuard::is_held()
        && process::check_is_owner()
}

/// In process 1, closes the proxy sockets and waits for the relays to finish. Its exit would kill every relay in
/// its namespace, and lose what they have yet to send.
pub fn before_exit() {
    if is_init() {
        stack::run(await_relays);
    }
}

fn await_relays() {
    let (mut relays, mut proxies) = (relays(), Vec::new());
    if relays.is_empty() {
        return;
    }
    let _ = open::each_socket(|fd, _| proxies.extend(addresses::is_proxy(fd).then_some(fd)));
    withhold(proxies);
    let deadline = clock::now() + EXIT_TIMEOUT;
    while !relays.is_empty() && clock::now() < deadline {
        poll_timeout(&mut [], Some(MILLISECOND));
        relays.retain(|&pid| matches!(poll(P_PID, pid, WEXITED | __WALL), Ok(None)));
    }
}

/// For the library's destructor: has [`before_exit`] run after all other destructors, and after stdio's last writes.
pub fn after_destructors() {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        safe fn fcloseall() -> c_int;
    }
    extern "C" fn finish(_: c_int, _: *mut c_void) {
        // In glibc this is the flush that `exit` is about to make. It closes nothing.
        fcloseall();
        before_exit();
    }
    if is_init() && stack::run(|| !relays().is_empty()) {
        // SAFETY: the function ignores its argument, and the library is never unloaded.
        unsafe { on_exit(finish, ptr::null_mut()) };
    }
}
