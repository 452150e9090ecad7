//! Starting processes and programs. `fork` also runs our `pthread_atfork` handlers.

use libc::{FILE, c_char, c_int, c_void, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use crate::exec::{while_executing, while_spawning};
use crate::fork::{self, Preparation};
use crate::holders::family;
use crate::process;
use crate::runtime::real::{self, CloneStart, Strings};
use crate::sys::errno;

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

/// The descriptors that a spawn's `dup2` actions give the child, even if they are close-on-exec.
/// A program may keep its actions for many spawns, so they are read from glibc's own list.
unsafe fn copied_by(actions: *const posix_spawn_file_actions_t) -> Vec<c_int> {
    const DUP2: c_int = 1;
    #[repr(C)]
    struct List {
        _allocated: c_int,
        used: c_int,
        actions: *const Action,
    }
    #[repr(C)]
    struct Action {
        kind: c_int,
        _padding: c_int,
        fd: c_int,
        _rest: [c_int; 5],
    }
    // SAFETY: the program gave this list, if any, and it has `used` actions.
    unsafe {
        let Some(list) = actions.cast::<List>().as_ref() else {
            return Vec::new();
        };
        let all = (0..list.used.max(0) as usize).map(|index| list.actions.add(index));
        all.filter(|&action| (*action).kind == DUP2)
            .map(|action| (*action).fd)
            .collect()
    }
}

hooks! {
    fn fork | __fork() -> pid_t {
        fork::around(|| real::fork())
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

    /// Registering ours first makes them the innermost, so that no other handler runs, and waits for
    /// a lock of its own, while we hold all of ours.
    fn __register_atfork(prepare: *mut c_void, parent: *mut c_void, child: *mut c_void, library: *mut c_void) -> c_int {
        process::start();
        real::__register_atfork(prepare, parent, child, library)
    }

    fn clone | __clone(start: Option<CloneStart>, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut pid_t, tls: *mut c_void, child_id: *mut pid_t) -> c_int {
        let kernel = |start, argument| real::clone(start, stack, flags, argument, parent_id, tls, child_id);
        let Some(start) = start.filter(|_| is_like_fork(flags) && errno::kept(process::owns_memory)) else {
            return kernel(start, argument);
        };
        let mut call: Call = (start, argument, Preparation::begin());
        let child = with_locks(|| kernel(Some(start_child), (&raw mut call).cast()));
        family::note_child(child.into());
        call.2.into_iter().for_each(Preparation::end);
        child
    }

    fn _exit | _Exit(status: c_int) {
        process::before_exit();
        real::_exit(status);
    }

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        while_executing(|| real::execve(path, arguments, environment))
    }

    fn execv(path: *const c_char, arguments: Strings) -> c_int {
        while_executing(|| real::execv(path, arguments))
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        while_executing(|| real::execvp(file, arguments))
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        while_executing(|| real::execvpe(file, arguments, environment))
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        while_executing(|| real::fexecve(fd, arguments, environment))
    }

    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        while_executing(|| real::execveat(folder, path, arguments, environment, flags))
    }

    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        while_spawning(copied_by(actions), || real::posix_spawn(child, path, actions, attributes, arguments, environment))
    }

    fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        while_spawning(copied_by(actions), || real::posix_spawnp(child, file, actions, attributes, arguments, environment))
    }

    fn system(command: *const c_char) -> c_int {
        while_spawning(Vec::new(), || real::system(command))
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        while_spawning(Vec::new(), || real::popen(command, mode))
    }
}
