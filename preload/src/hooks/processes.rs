//! Starting processes. `fork` also runs our `pthread_atfork` handlers.

use libc::{c_char, c_int, c_void, pid_t};

use crate::coverage::{self, BlindSpot};
use crate::fork::{self, Preparation};
use crate::runtime::real::{self, CloneStart};
use crate::runtime::{process, stack};
use crate::share::holders::family;
use crate::share::relay::reaper;
use crate::sys::{errno, proc, sandbox};
use crate::{exec, limits};

/// For a fork that runs no handlers.
pub fn around_fork<T: Copy + Into<i64>>(fork: impl FnOnce() -> T) -> T {
    if !errno::kept(process::owns_memory) {
        return fork();
    }
    fork::around(|| with_locks(fork))
}

fn with_locks<T>(fork: impl FnOnce() -> T) -> T {
    // SAFETY: both processes go on from one call to the other.
    unsafe {
        crate::fork::handlers::before_fork();
        let result = fork();
        crate::fork::handlers::after_fork();
        result
    }
}

/// Whether a child made with these flags gets its own copy of our memory and descriptors.
pub fn is_like_fork(flags: c_int) -> bool {
    flags & (libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS) == 0
}

/// Any task but a forked child, a `vfork` child and a pthread has our state without our descriptors,
/// our descriptors without our state, or another thread's part of that state.
pub fn before_clone(flags: c_int) {
    let shared =
        flags & (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_SETTLS);
    if !is_like_fork(flags) && shared != libc::CLONE_VM | libc::CLONE_VFORK {
        errno::kept(|| coverage::switch_off(BlindSpot::PartialTask("clone")));
        stack::stop_using();
    } else if shared != 0 {
        before_vfork();
    }
}

/// Returns the address of libc's `vfork`.
extern "C" fn before_vfork() -> usize {
    stack::run(|| {
        process::expect_guest();
        // The child could not take our entries out of a set as well as its parent can.
        exec::bequeath_sets(&[]);
    });
    real::vfork_address()
}

/// Ends in a jump, since the child would destroy any frame that its parent has yet to return through.
// SAFETY: the stack is aligned for the call, and is as the caller left it at the jump.
#[unsafe(naked)]
unsafe extern "C" fn vfork() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("push rax", "call {}", "pop rcx", "jmp rax", sym before_vfork);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x29, x30, [sp, #-16]!",
        "bl {}",
        "ldp x29, x30, [sp], #16",
        "mov x16, x0",
        "br x16",
        sym before_vfork,
    );
}

register!(Libc, vfork => vfork);

pub fn before_unshare(flags: c_int) {
    if flags & libc::CLONE_FILES != 0 {
        stack::run(|| before_unsharing_files("unshare"));
    }
}

/// The calling thread is about to get a table of descriptors of its own.
pub fn before_unsharing_files(call: &'static str) {
    if process::owns_memory() && (sandbox::is_deadly() || proc::has_other_threads()) {
        coverage::switch_off(BlindSpot::PartialTask(call));
    }
}

type Call = (CloneStart, *mut c_void, Option<Preparation>);

/// The child of `clone` starts here, and never returns to the hook.
unsafe extern "C" fn start_child(call: *mut c_void) -> c_int {
    // SAFETY: the hook called `before_fork`, and passed its own local, of which this is a copy.
    unsafe {
        let (start, argument, preparation) = call.cast::<Call>().read();
        crate::fork::handlers::after_fork();
        preparation.into_iter().for_each(Preparation::end);
        start(argument)
    }
}

hooks! {
    fn fork() -> pid_t {
        let errno_before = errno::get();
        let is_refused = |child| child < 0 && errno::get() == libc::EAGAIN;
        let child = limits::with_process(|| fork::around(|| real::fork()), is_refused);
        if child >= 0 {
            errno::set(errno_before);
        }
        reaper::note_child(child);
        child
    }

    fn pthread_create(thread: *mut libc::pthread_t, attributes: *const libc::pthread_attr_t, start: *const c_void, argument: *mut c_void) -> c_int {
        limits::with_process(|| real::pthread_create(thread, attributes, start, argument), |error| error == libc::EAGAIN)
    }

    fn daemon(keeps_folder: c_int, keeps_streams: c_int) -> c_int {
        // It returns only in the child, or if it has failed.
        fork::around(|| real::daemon(keeps_folder, keeps_streams))
    }

    fn forkpty(master: *mut c_int, name: *mut c_char, modes: *const c_void, size: *const c_void) -> pid_t {
        fork::around(|| real::forkpty(master, name, modes, size))
    }

    fn _Fork() -> pid_t {
        around_fork(|| real::_Fork())
    }

    fn clone(start: Option<CloneStart>, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, tls: *mut c_void, child_id: *mut pid_t) -> c_int {
        let kernel = |start, argument| real::clone(start, stack, flags, argument, parent_id, tls, child_id);
        let _move = crate::namespaces::Move::begin(flags);
        before_clone(flags);
        let Some(start) = start.filter(|_| is_like_fork(flags) && errno::kept(process::owns_memory)) else {
            return kernel(start, argument);
        };
        let mut call: Call = (start, argument, Preparation::begin());
        let child = with_locks(|| kernel(Some(start_child), (&raw mut call).cast()));
        stack::run(|| family::note_child(child.into()));
        call.2.into_iter().for_each(Preparation::end);
        child
    }

    fn _exit(status: c_int) {
        crate::exit::before_exit();
        reaper::before_exit();
        real::_exit(status);
    }
}
