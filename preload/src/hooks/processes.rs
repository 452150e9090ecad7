//! Starting processes. `fork` also runs our `pthread_atfork` handlers.

use libc::{c_char, c_int, c_void, pid_t};

use crate::lifecycle::fork::call::ForkPreparation;
use crate::lifecycle::fork::handlers::{after_fork, before_fork};
use crate::lifecycle::{blind_spots, exec, fork, limits};
use crate::runtime::real::CloneStart;
use crate::runtime::{process, real, sandbox, stack};
use crate::share::holders::fork_tree;
use crate::share::relay::reaper;
use crate::stats::coverage::BlindSpot;
use crate::sys::{errno, proc};

/// For a fork that runs no handlers.
pub fn around_fork<T: Copy + Into<i64>>(fork: impl FnOnce() -> T) -> T {
    if !errno::kept(process::check_is_owner) {
        return fork();
    }
    fork::call::around(|| with_locks(fork))
}

fn with_locks<T>(fork: impl FnOnce() -> T) -> T {
    // SAFETY: both processes go on from one call to the other.
    unsafe {
        before_fork();
        let result = fork();
        after_fork();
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
        errno::kept(|| blind_spots::switch_off(BlindSpot::PartialTask("clone")));
        stack::stop_using();
    } else if shared != 0 {
        before_vfork();
    }
}

/// Returns the address of libc's `vfork`.
extern "C" fn before_vfork() -> usize {
    stack::run(|| {
        process::prepare_for_vfork();
        // The child could not take our entries out of a set as well as its parent can.
        exec::prepare_sets(&[]);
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
    if process::check_is_owner() && (sandbox::has_kill_filter() || proc::has_other_threads()) {
        blind_spots::switch_off(BlindSpot::PartialTask(call));
    }
}

type Call = (CloneStart, *mut c_void, Option<ForkPreparation>);

/// The child of `clone` starts here, and never returns to the hook.
unsafe extern "C" fn start_child(call: *mut c_void) -> c_int {
    // SAFETY: the hook called `before_fork`, and passed its own local, of which this is a copy.
    unsafe {
        let (start, argument, preparation) = call.cast::<Call>().read();
        after_fork();
        preparation.into_iter().for_each(ForkPreparation::end);
        start(argument)
    }
}

hooks! {
    fn fork() -> pid_t {
        let errno_before = errno::get();
        let is_refused = |child| child < 0 && errno::get() == libc::EAGAIN;
        let child = limits::with_process(|| fork::call::around(|| real::fork()), is_refused);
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
        fork::call::around(|| real::daemon(keeps_folder, keeps_streams))
    }

    fn forkpty(master: *mut c_int, name: *mut c_char, modes: *const c_void, size: *const c_void) -> pid_t {
        fork::call::around(|| real::forkpty(master, name, modes, size))
    }

    fn _Fork() -> pid_t {
        around_fork(|| real::_Fork())
    }

    fn clone(start: Option<CloneStart>, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, tls: *mut c_void, child_id: *mut pid_t) -> c_int {
        let kernel = |start, argument| real::clone(start, stack, flags, argument, parent_id, tls, child_id);
        let _move = crate::lifecycle::namespaces::NamespaceChange::begin(flags);
        before_clone(flags);
        let Some(start) = start.filter(|_| is_like_fork(flags) && errno::kept(process::check_is_owner)) else {
            return kernel(start, argument);
        };
        let mut call: Call = (start, argument, ForkPreparation::begin());
        let child = with_locks(|| kernel(Some(start_child), (&raw mut call).cast()));
        stack::run(|| fork_tree::note_fork_result(child.into()));
        call.2.into_iter().for_each(ForkPreparation::end);
        child
    }

    fn _exit(status: c_int) {
        crate::lifecycle::exit::before_exit();
        reaper::before_exit();
        real::_exit(status);
    }
}
