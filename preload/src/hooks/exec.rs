//! Calls that start another program: the `exec` and `posix_spawn` families, and those that run a shell. Each
//! describes the program as a [`NewProgram`], which prepares the sockets and the environment that it inherits.

use std::ffi::CStr;

use libc::{FILE, c_char, c_int, c_void, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use rsocket_intercept::program::Program;

use super::stdio;
use crate::lifecycle::all_sockets::Launch;
use crate::lifecycle::exec::{Environment, FileActions, NewProgram};
use crate::runtime::real::{self, Strings};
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

unsafe fn describe<'a>(lookup: Lookup, name: *const c_char, given: Strings) -> NewProgram<'a> {
    // SAFETY: the program gave the name and one environment, and libc keeps the other.
    let (name, own) = unsafe { (c_string(name), Environment::new(environ)) };
    let program = name.map(|name| match lookup {
        Lookup::Path | Lookup::At(libc::AT_FDCWD) => Program::Path(name),
        Lookup::At(dir) => Program::At(sys::borrow(dir), name),
        Lookup::Search => Program::Search(name, own.path()),
    });
    NewProgram {
        program,
        // SAFETY: as above.
        environment: unsafe { Environment::new(given) },
        actions: FileActions::default(),
    }
}

/// Runs a call that starts the shell, with libc's own environment.
fn with_shell<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: the path is a C string, and libc keeps the environment.
    unsafe { describe(Lookup::Path, c"/bin/sh".as_ptr(), environ) }.prepare(Launch::Child);
    spawn()
}

fn has_command_substitution(words: &CStr) -> bool {
    let words = words.to_bytes();
    words.contains(&b'`') || words.windows(2).any(|pair| pair == b"$(")
}

exec_hooks!(
    fn execve(path: *const c_char, argv: Strings, envp: Strings) -> c_int {
        describe(Lookup::Path, path, envp).exec(|envp| real::execve(path, argv, envp))
    }

    fn execv(path: *const c_char, argv: Strings) -> c_int {
        execve(path, argv, environ)
    }

    fn execvpe(file: *const c_char, argv: Strings, envp: Strings) -> c_int {
        describe(Lookup::Search, file, envp).exec(|envp| real::execvpe(file, argv, envp))
    }

    fn execvp(file: *const c_char, argv: Strings) -> c_int {
        execvpe(file, argv, environ)
    }

    fn fexecve(fd: c_int, argv: Strings, envp: Strings) -> c_int {
        describe(Lookup::At(fd), c"".as_ptr(), envp).exec(|envp| real::fexecve(fd, argv, envp))
    }

    fn execveat(
        dir: c_int,
        path: *const c_char,
        argv: Strings,
        envp: Strings,
        flags: c_int,
    ) -> c_int {
        let exec = |envp| real::execveat(dir, path, argv, envp, flags);
        describe(Lookup::At(dir), path, envp).exec(exec)
    }

    #[also(posix_spawn__old, pidfd_spawn)]
    fn posix_spawn(
        child: *mut pid_t,
        path: *const c_char,
        actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t,
        argv: Strings,
        envp: Strings,
    ) -> c_int {
        let spawn = |envp| libc_function!()(child, path, actions, attributes, argv, envp);
        describe(Lookup::Path, path, envp).spawn(FileActions::new(actions), spawn)
    }

    #[also(posix_spawnp__old, pidfd_spawnp)]
    fn posix_spawnp(
        child: *mut pid_t,
        file: *const c_char,
        actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t,
        argv: Strings,
        envp: Strings,
    ) -> c_int {
        let spawn = |envp| libc_function!()(child, file, actions, attributes, argv, envp);
        describe(Lookup::Search, file, envp).spawn(FileActions::new(actions), spawn)
    }
);

hooks!(
    fn system(command: *const c_char) -> c_int {
        with_shell(|| forward!())
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        stdio::opening(|| with_shell(|| forward!()))
    }

    fn wordexp(words: *const c_char, result: *mut c_void, flags: c_int) -> c_int {
        match flags & WRDE_NOCMD == 0 && c_string(words).is_some_and(has_command_substitution) {
            true => with_shell(|| forward!()),
            false => forward!(),
        }
    }
);
