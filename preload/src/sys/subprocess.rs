//! Runs a function in a child process, which raises no `SIGCHLD` and which a plain `wait` does not see.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rsocket_sys::thread::without_signals;
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::rlimit::{getrlimit, hard_limit};
use super::syscall::syscall;
use super::{direct, errno};

pub const STACK_BYTES: usize = 256 << 10;
/// `clone` flags for a child that shares our memory, while this thread waits for it to end.
pub const LIKE_VFORK: c_int = libc::CLONE_VM | libc::CLONE_VFORK;

pub type ChildStack = [MaybeUninit<u128>];

/// Set at start-up under valgrind, which ends the program for such a child or gives it a copy of the memory.
pub static CANNOT_SHARE_MEMORY: AtomicBool = AtomicBool::new(false);

pub fn new_stack() -> Box<ChildStack> {
    Box::new_uninit_slice(STACK_BYTES / size_of::<u128>())
}

/// Enough for work that only makes a few system calls.
pub fn new_small_stack() -> Box<ChildStack> {
    Box::new_uninit_slice(STACK_BYTES / 8 / size_of::<u128>())
}

/// Runs `work` in a child, and waits for it. The child shares our memory, and what the `clone` flags add. `work`
/// runs with every signal blocked. It must not allocate or take any lock, since a seccomp filter may kill it,
/// which gives `ECHILD`.
pub fn run<T>(
    stack: &mut ChildStack,
    flags: c_int,
    mut work: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut result = Err(Errno::CHILD);
    without_signals(|| start(stack, flags | LIKE_VFORK, || result = work()).map(reap)).and(result)
}

/// Starts `work` in a child, and returns its pid. No signal handler may be able to run in the child.
pub fn start<Work: FnMut()>(stack: &mut ChildStack, flags: c_int, mut work: Work) -> Result<usize> {
    unsafe extern "C" fn enter<Work: FnMut()>(work: *mut c_void) -> c_int {
        // A limit of one byte also stops a core that would go to a pipe.
        set_own_limit(Resource::Core, hard_limit(Resource::Core).min(1));
        // SAFETY: `start` passed its own local, and either waits or has given us a copy.
        unsafe { (*work.cast::<Work>())() };
        // SAFETY: it ends the child alone. libc would use `exit`, which a filter may not allow.
        unsafe { syscall!(libc::SYS_exit_group, 0).map_or(-1, |_| 0) }
    }
    assert!([0, LIKE_VFORK].contains(&(flags & LIKE_VFORK)));
    if flags != 0 && CANNOT_SHARE_MEMORY.load(Relaxed) {
        return Err(Errno::NOSYS);
    }
    let (top, null) = (stack.as_mut_ptr_range().end.cast(), ptr::null_mut());
    let (enter, work) = (Some(enter::<Work> as _), (&raw mut work).cast());
    // SAFETY: this thread is suspended for as long as the child shares its memory, and the stack is the child's own.
    errno::from_c(unsafe { direct::clone(enter, top, flags, work, null, null.cast(), null) })
}

/// Waits for a child to end, and returns its status.
pub fn reap(child: usize) -> c_int {
    let mut status: c_int = -1;
    // SAFETY: the kernel writes one number there.
    let _ = unsafe { syscall!(libc::SYS_wait4, child, &raw mut status, libc::__WCLONE) };
    status
}

/// Sets a soft limit, from inside a child. It does nothing if `limit` is above the hard limit.
pub fn set_own_limit(resource: Resource, limit: u64) {
    let (current, maximum) = (Some(limit), getrlimit(resource).maximum);
    let _ = setrlimit(resource, Rlimit { current, maximum });
}
