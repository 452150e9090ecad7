//! Starting programs.

use std::ffi::CStr;

use libc::{FILE, c_char, c_int, c_void, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use rsocket_intercept::program::Program;

use super::stdio;
use crate::lifecycle::all_sockets::Start;
use crate::lifecycle::exec::{
    Environment, FileActions, NewProgram, while_executing, while_spawning,
};
use crate::runtime::real;
use crate::runtime::real::Strings;
use crate::sys;

const WRDE_NOCMD: c_int = 1 << 2;

unsafe extern "C" {
    static mut environ: Strings;
}

/// How a call finds the file that its string names.
#[derive(Clone, Copy)]
enum Lookup {
    Path,
    At(c_int),
    Search,
}

unsafe fn c_string<'a>(string: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the program gave this string, if any.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) })
}

/// Calls `start` with the environment that the program should get.
unsafe fn with_environment<T>(
    lookup: Lookup,
    name: *const c_char,
    actions: FileActions<'_>,
    environment: Strings,
    mut start: impl FnMut(Strings, NewProgram<'_>) -> T,
) -> T {
    // SAFETY: the program gave the name and one environment, and libc keeps the other.
    let (name, given, own) = unsafe {
        (
            c_string(name),
            Environment::new(environment),
            Environment::new(environ),
        )
    };
    let program = name.map(|name| match lookup {
        Lookup::Path | Lookup::At(libc::AT_FDCWD) => Program::Path(name),
        Lookup::At(dir) => Program::At(sys::borrow(dir), name),
        Lookup::Search => Program::Search(name, own.path()),
    });
    let new = NewProgram {
        program,
        environment: given,
        actions,
    };
    given.adapt_to(program, actions, |environment| start(environment, new))
}

/// Runs a call that replaces the program.
unsafe fn execute<T>(
    lookup: Lookup,
    name: *const c_char,
    environment: Strings,
    exec: impl Fn(Strings) -> T,
) -> T {
    let start = |environment, new: NewProgram<'_>| {
        while_executing(|| new.start(Start::Exec, || exec(environment)))
    };
    // SAFETY: the program gave these to the call.
    unsafe { with_environment(lookup, name, FileActions::default(), environment, start) }
}

unsafe fn spawn(
    lookup: Lookup,
    name: *const c_char,
    actions: *const posix_spawn_file_actions_t,
    environment: Strings,
    spawn: impl Fn(Strings) -> c_int,
) -> c_int {
    // SAFETY: the program gave these to the call.
    unsafe {
        let actions = FileActions::new(actions);
        let start = |environment, new: NewProgram<'_>| {
            while_spawning(actions.copied(), || {
                new.start(Start::Child, || spawn(environment))
            })
        };
        with_environment(lookup, name, actions, environment, start)
    }
}

/// Runs a call that starts the shell.
fn with_shell<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: libc keeps the environment.
    let shell = NewProgram::shell(unsafe { Environment::new(environ) });
    while_spawning(Vec::new(), || shell.start(Start::Child, spawn))
}

fn has_command_substitution(words: &CStr) -> bool {
    let words = words.to_bytes();
    words.contains(&b'`') || words.windows(2).any(|pair| pair == b"$(")
}

hooks! {
    in Exec;

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        execute(Lookup::Path, path, environment, |environment| real::execve(path, arguments, environment))
    }

    fn execv(path: *const c_char, arguments: Strings) -> c_int {
        execute(Lookup::Path, path, environ, |environment| real::execve(path, arguments, environment))
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        execute(Lookup::Search, file, environ, |environment| real::execvpe(file, arguments, environment))
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        execute(Lookup::Search, file, environment, |environment| real::execvpe(file, arguments, environment))
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        execute(Lookup::At(fd), c"".as_ptr(), environment, |environment| real::fexecve(fd, arguments, environment))
    }

    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        execute(Lookup::At(folder), path, environment, |environment| real::execveat(folder, path, arguments, environment, flags))
    }

    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        spawn(Lookup::Path, path, actions, environment, |environment| real::posix_spawn(child, path, actions, attributes, arguments, environment))
    }

    fn posix_spawn__old(child: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        spawn(Lookup::Path, path, actions, environment, |environment| real::posix_spawn__old(child, path, actions, attributes, arguments, environment))
    }

    fn posix_spawnp(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        spawn(Lookup::Search, file, actions, environment, |environment| real::posix_spawnp(child, file, actions, attributes, arguments, environment))
    }

    fn posix_spawnp__old(child: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        spawn(Lookup::Search, file, actions, environment, |environment| real::posix_spawnp__old(child, file, actions, attributes, arguments, environment))
    }

    fn pidfd_spawn(pidfd: *mut c_int, path: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        spawn(Lookup::Path, path, actions, environment, |environment| real::pidfd_spawn(pidfd, path, actions, attributes, arguments, environment))
    }

    fn pidfd_spawnp(pidfd: *mut c_int, file: *const c_char, actions: *const posix_spawn_file_actions_t, attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings) -> c_int {
        spawn(Lookup::Search, file, actions, environment, |environment| real::pidfd_spawnp(pidfd, file, actions, attributes, arguments, environment))
    }
}

hooks! {
    fn system(command: *const c_char) -> c_int {
        with_shell(|| real::system(command))
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        stdio::opening(|| with_shell(|| real::popen(command, mode)))
    }

    fn wordexp(words: *const c_char, result: *mut c_void, flags: c_int) -> c_int {
        let expand = || real::wordexp(words, result, flags);
        match flags & WRDE_NOCMD == 0 && c_string(words).is_some_and(has_command_substitution) {
            true => with_shell(expand),
            false => expand(),
        }
    }
}
