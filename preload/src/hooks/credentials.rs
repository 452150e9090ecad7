//! Changes to what the process may do: its user, its group and its sandbox.

use libc::{c_char, c_int, c_long, gid_t, size_t, uid_t};

use crate::lifecycle::confinement::{changing_credentials, changing_user, entering_sandbox};
use crate::runtime::real;
use crate::share::relay::reaper;
use crate::sys::errno;

macro_rules! changes {
    ($around:ident: $($name:ident($($argument:ident: $kind:ty),*);)*) => {
        hooks! {$(
            fn $name($($argument: $kind),*) -> c_int {
                $around(|| real::$name($($argument),*))
            }
        )*}
    };
}

changes! {
    changing_user:
    setuid(user: uid_t);
    setreuid(real_user: uid_t, effective: uid_t);
    setresuid(real_user: uid_t, effective: uid_t, saved: uid_t);
}

changes! {
    changing_credentials:
    seteuid(user: uid_t);
    setgid(group: gid_t);
    setegid(group: gid_t);
    setregid(real_group: gid_t, effective: gid_t);
    setresgid(real_group: gid_t, effective: gid_t, saved: gid_t);
    setgroups(count: size_t, groups: *const gid_t);
    initgroups(user: *const c_char, group: gid_t);
}

/// `mode` is one of `prctl`'s. Libraries pass no filter to ask what the kernel supports.
pub unsafe fn set_seccomp(mode: u32, filter: usize, kernel: impl FnOnce() -> c_long) -> c_long {
    // SAFETY: the program gave this filter.
    unsafe {
        match mode {
            libc::SECCOMP_MODE_STRICT => entering_sandbox(None, kernel),
            libc::SECCOMP_MODE_FILTER if filter != 0 => {
                entering_sandbox((filter as *const libc::sock_fprog).as_ref(), kernel)
            }
            _ => kernel(),
        }
    }
}

pub fn set_subreaper(kernel: impl FnOnce() -> c_long) -> c_long {
    let result = kernel();
    errno::kept(reaper::note_if_subreaper);
    result
}

hooks! {
    in Exec;

    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        let kernel = || real::prctl(option, a, b, c, d);
        match option {
            libc::PR_SET_SECCOMP => set_seccomp(a as u32, b, || kernel().into()) as c_int,
            libc::PR_SET_CHILD_SUBREAPER => set_subreaper(|| kernel().into()) as c_int,
            _ => kernel(),
        }
    }
}
