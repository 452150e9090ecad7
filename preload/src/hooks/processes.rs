//! `fork`, `vfork`, `clone`, `pthread_create` and `_exit`. libc's `fork` runs the library's `pthread_atfork`
//! handlers, and these hooks run them for the calls that do not.

use libc::{c_char, c_int, c_void, pid_t};

use crate::lifecycle::fork::call::ForkPreparation;
use crate::lifecycle::fork::handlers::{after_fork, before_fork};
use crate::lifecycle::{blind_spots, exec, exit, fork, limits, namespaces};
use crate::runtime::real::CloneStart;
use crate::runtime::{process, real, sandbox, stack};
use crate::share::holders::fork_tree;
use crate::share::relay::reaper;
use crate::stats::coverage::BlindSpot;
use crate::sys::{errno, proc};

/// Runs a fork that skips the `pthread_atfork` handlers, with ours around it.
pub fn around_fork<T: Copy + Into<i64>>(fork: impl FnOnce() -> T) -> T {
    if !errno::kept(process::check_is_owner) {
        return fork();
    }
    fork::call::around(|| with_locks(fork))
}

fn with_locks<T>(fork: impl FnOnce() -> T) -> T {
    // SAFETY: the same thread calls `after_fork`, in the parent and in the child.
    unsafe {
        before_fork();
        let result = fork();
        after_fork();
        result
    }
}

/// Whether a child made with these flags gets its own copy of our memory and fds.
pub fn is_like_fork(flags: c_int) -> bool {
    flags & (libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS) == 0
}

/// Prepares for a `clone`, and switches the library off unless it makes a forked or a `vfork` child. Any other task
/// would have our state without our fds, our fds without our state, or another thread's part of that state.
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

/// Prepares for a child that shares our memory. Returns the address of libc's `vfork`.
extern "C" fn before_vfork() -> usize {
    stack::run(|| {
        process::prepare_for_vfork();
        // The parent can remove the library's entries from an inherited epoll set better than the child could.
        exec::prepare_sets(&[], false);
    });
    real::vfork_address()
}

/// This hook ends in a jump, since the child would destroy any frame that its parent has yet to return through.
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

/// Switches the library off if the caller is about to stop sharing its fd table with other threads.
pub fn before_unsharing_files(call: &'static str) {
    if process::check_is_owner() && (sandbox::has_kill_filter() || proc::has_other_threads()) {
        blind_spots::switch_off(BlindSpot::PartialTask(call));
    }
}

type ChildStart = (CloneStart, *mut c_void, Option<ForkPreparation>);

/// The child of `clone` starts here, and never returns to the hook.
unsafe extern "C" fn start_child(call: *mut c_void) -> c_int {
    // SAFETY: the hook called `before_fork`, and passed its own local, of which this is a copy.
    unsafe {
        let (start, argument, preparation) = call.cast::<ChildStart>().read();
        after_fork();
        preparation.into_iter().for_each(ForkPreparation::end);
        start(argument)
    }
}

hooks!(
    fn fork() -> pid_t {
        let errno_before = errno::get();
        let is_refused = |child| child < 0 && errno::get() == libc::EAGAIN;
        let fork = || fork::call::around(|| forward!());
        let child = limits::retry_without_relays(fork, is_refused);
        if child >= 0 {
            errno::set(errno_before);
        }
        reaper::note_child(child);
        child
    }

    fn pthread_create(
        thread: *mut libc::pthread_t,
        attributes: *const libc::pthread_attr_t,
        start: *const c_void,
        argument: *mut c_void,
    ) -> c_int {
        limits::retry_without_relays(|| forward!(), |error| error == libc::EAGAIN)
    }

    fn daemon(keeps_cwd: c_int, keeps_streams: c_int) -> c_int {
        // `daemon` returns only in the child, or if it has failed.
        fork::call::around(|| forward!())
    }

    fn forkpty(
        master: *mut c_int,
        name: *mut c_char,
        modes: *const c_void,
        size: *const c_void,
    ) -> pid_t {
        fork::call::around(|| forward!())
    }

    fn _Fork() -> pid_t {
        around_fork(|| forward!())
    }

    fn clone(
        start: Option<CloneStart>,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        parent_id: *mut pid_t,
        tls: *mut c_void,
        child_id: *mut pid_t,
    ) -> c_int {
        let kernel = |start, data| real::clone(start, stack, flags, data, parent_id, tls, child_id);
        let _change = namespaces::NamespaceChange::begin(flags);
        before_clone(flags);
        let is_fork = || is_like_fork(flags) && errno::kept(process::check_is_owner);
        let Some(start) = start.filter(|_| is_fork()) else {
            return forward!();
        };
        let mut call: ChildStart = (start, argument, ForkPreparation::begin());
        let child = with_locks(|| kernel(Some(start_child), (&raw mut call).cast()));
        stack::run(|| fork_tree::note_fork_result(child.into()));
        call.2.into_iter().for_each(ForkPreparation::end);
        child
    }

    fn _exit(status: c_int) {
        exit::before_immediate_exit();
        forward!();
    }
);
