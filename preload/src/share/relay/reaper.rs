//! Keeps relays from a program that adopts orphans: a subreaper, or process 1.
//!
//! Such a process starts its own relays as children with no exit signal, which a plain `wait` does not
//! see. But Linux gives every orphan `SIGCHLD` as its exit signal, and also sends that for any child that
//! ends after its parent's `exec`. So the waits and the signal are filtered here, and relays reaped.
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
use crate::runtime::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::runtime::signals::Shield;
use crate::runtime::{config, process, real, stack};
use crate::sys::sleep::doze;
use crate::sys::{self, errno, sandbox};

/// How long process 1 puts off its exit, for relays whose connections something keeps open.
const EXIT_TIMEOUT: Nanos = SECOND;

/// The pid of this process, once it has been a subreaper or had a relay as its child.
static RELAYS_PARENT: AtomicI32 = AtomicI32::new(0);
/// How many relays it has started as its children.
static OWN_RELAYS: AtomicUsize = AtomicUsize::new(0);
/// A child of the program's. While it lasts, `/proc` need not be searched for another.
static KNOWN_CHILD: AtomicI32 = AtomicI32::new(0);
/// The program's own zombie that the last sweep stopped at.
static LAST_ZOMBIE: AtomicI32 = AtomicI32::new(0);
/// The relays that were reaped last, whose `SIGCHLD` may still be pending.
static REAPED: [AtomicI32; 64] = [const { AtomicI32::new(0) }; 64];
static REAPED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Whether the orphans of this process's children become its own.
pub fn adopts_orphans() -> bool {
    process::this_process() == 1 || rustix::process::child_subreaper().is_ok_and(|is| is.is_some())
}

/// Call this at start-up, and whenever the process may have become a subreaper.
pub fn check_role() {
    if config::is_on() && !sandbox::has_met_deadly_filter() && adopts_orphans() {
        expect_relays();
    }
}

pub(super) fn note_own_relay() {
    OWN_RELAYS.fetch_add(1, Relaxed);
    expect_relays();
}

fn expect_relays() {
    if !process::is_guest() {
        RELAYS_PARENT.store(process::owner(), Relaxed);
    }
}

/// It makes no system call.
pub fn may_have_relays() -> bool {
    [1, RELAYS_PARENT.load(Relaxed)].contains(&process::owner())
        && config::is_on()
        && !process::is_forking()
        && !sandbox::has_met_deadly_filter()
}

pub fn note_child(pid: i32) {
    KNOWN_CHILD.store(pid, Relaxed);
}

/// `waitid`, with no wait. `None` if there are such children, but none has news.
fn poll(kind: idtype_t, id: i32, options: c_int) -> Result<Option<siginfo_t>> {
    let (kind, id, options) = (kind as usize, id as usize, (options | WNOHANG) as usize);
    // SAFETY: zeros are a valid record, which the kernel fills.
    unsafe {
        let mut info: siginfo_t = mem::zeroed();
        let info_at = &raw mut info as usize;
        let returned = real::syscall(libc::SYS_waitid, kind, id, info_at, options, 0, 0);
        errno::from_c(returned).map(|_| (pid_in(&info) != 0).then_some(info))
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

/// Takes a relay's news, which reaps it if it has ended.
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
    children
        .filter_map(|(pid, is_relay)| is_relay.then_some(pid))
        .collect()
}

/// The first news of a child of the program's own, which is left for it to take.
fn first_news(options: c_int) -> Result<Option<siginfo_t>> {
    loop {
        match poll(P_ALL, 0, options | WNOWAIT)? {
            Some(info) if is_relay(pid_in(&info)) => reap(pid_in(&info)),
            news => return Ok(news),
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

/// What `waitid` would find among all children with these options if there were no relays: a pid, or
/// `None` if it would have to wait.
#[inline(never)]
pub fn next_child(options: c_int) -> Result<Option<i32>> {
    stack::run(|| {
        reap_own_relays();
        match first_news(options)? {
            None if has_only_relays(options) => Err(Errno::CHILD),
            news => Ok(news.as_ref().map(pid_in)),
        }
    })
}

/// The children to sleep on when [`next_child`] has found no news, as `waitid` names them.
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
            // They have just gone, and a wait for a process that is no child ends at once.
            None => has_only_relays(options).then(process::owner),
        }
    };
    stack::run(|| {
        // Any of the others might stop or continue first.
        let is_for_exits = options & (WSTOPPED | WCONTINUED) == 0;
        let child = (is_for_exits && leaves_no_zombies()).then(own_child);
        child.flatten().map_or((P_ALL, 0), |pid| (P_PID, pid))
    })
}

fn leaves_no_zombies() -> bool {
    // SAFETY: zeros are a valid record, which libc fills.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        real::sigaction(libc::SIGCHLD, ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN || action.sa_flags & libc::SA_NOCLDWAIT != 0
    }
}

/// Reaps the relays that have ended, for a program that may never wait for just any child.
#[inline(never)]
pub fn sweep() {
    stack::run(|| {
        reap_own_relays();
        // A zombie that the program leaves hides those behind it.
        if let Ok(Some(zombie)) = first_news(WEXITED)
            && LAST_ZOMBIE.swap(pid_in(&zombie), Relaxed) == pid_in(&zombie)
        {
            relays().into_iter().for_each(reap);
        }
    });
}

/// Reaps those that have no exit signal. With no `/proc`, that is all that they are known by.
fn reap_own_relays() {
    while let Ok(Some(zombie)) = first_news(WEXITED | __WCLONE)
        && Children::of_this_process().is_none()
        && OWN_RELAYS
            .fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1))
            .is_ok()
    {
        reap(pid_in(&zombie));
    }
}

/// Returns whether a signal tells of relays alone, and so must be dropped. One `SIGCHLD` can stand
/// for several children, so if another has news, `info` is changed to that. No lock may be held.
#[inline(never)]
pub fn takes_signal(info: &mut siginfo_t) -> bool {
    if info.si_signo != libc::SIGCHLD || info.si_code <= 0 || !may_have_relays() {
        return false;
    }
    stack::run(|| {
        if !is_relay(pid_in(info)) {
            return false;
        }
        reap(pid_in(info));
        let news = first_news(WEXITED | WSTOPPED | WCONTINUED).unwrap_or(None);
        news.map(|news| *info = news).is_none()
    })
}

fn is_init() -> bool {
    process::owner() == 1 && may_have_relays() && !Shield::is_raised() && process::owns_memory()
}

/// The exit of process 1 kills every relay in its namespace, and what they have yet to send would be
/// lost. So it closes its proxy sockets, and lets the relays finish.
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
    let _ = sys::table::each_socket(|fd, _| proxies.extend(addresses::is_proxy(fd).then_some(fd)));
    crate::share::withhold::withhold(proxies);
    let deadline = clock::now() + EXIT_TIMEOUT;
    while !relays.is_empty() && clock::now() < deadline {
        doze(&mut [], Some(MILLISECOND));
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
