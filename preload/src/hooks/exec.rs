//! Starting programs.

use libc::{FILE, c_char, c_int, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use crate::exec::{while_executing, while_spawning};
use crate::runtime::real::{self, Strings};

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
    in Exec;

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
