//! Starting processes and programs. `fork` itself runs our `pthread_atfork` handlers.

use libc::{FILE, c_char, c_int, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use crate::descriptors;
use crate::process::{self, before_exec, while_spawning};
use crate::reason::Reason;
use crate::runtime::real::{self, Strings};
use crate::sys::errno;

/// For a fork that runs no handlers.
pub fn around_fork<T>(fork: impl FnOnce() -> T) -> T {
    if !errno::kept(process::owns_memory) {
        return fork();
    }
    // SAFETY: both processes go on from one call to the other.
    unsafe {
        process::before_fork();
        let result = fork();
        process::after_fork();
        result
    }
}

hooks! {
    fn _Fork() -> pid_t {
        around_fork(|| real::_Fork())
    }

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        before_exec();
        real::execve(path, arguments, environment)
    }

    fn execv(path: *const c_char, arguments: Strings) -> c_int {
        before_exec();
        real::execv(path, arguments)
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        before_exec();
        real::execvp(file, arguments)
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        before_exec();
        real::execvpe(file, arguments, environment)
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        before_exec();
        real::fexecve(fd, arguments, environment)
    }

    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        before_exec();
        real::execveat(folder, path, arguments, environment, flags)
    }

    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        while_spawning(|| real::posix_spawn(child, path, actions, attributes, arguments, environment))
    }

    fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        while_spawning(|| real::posix_spawnp(child, file, actions, attributes, arguments, environment))
    }

    fn posix_spawn_file_actions_adddup2(actions: *mut posix_spawn_file_actions_t, fd: c_int, target: c_int) -> c_int {
        if let Some(socket) = descriptors::socket(fd) {
            errno::kept(|| match target {
                libc::STDOUT_FILENO | libc::STDERR_FILENO => socket.lock().hand_back(Reason::Inherited),
                _ => socket.lock().leave_hooks(Reason::Inherited),
            });
        }
        real::posix_spawn_file_actions_adddup2(actions, fd, target)
    }

    fn system(command: *const c_char) -> c_int {
        while_spawning(|| real::system(command))
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        while_spawning(|| real::popen(command, mode))
    }
}
