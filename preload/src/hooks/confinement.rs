//! Calls that confine the process: changes of its user, groups, resource limits, namespaces and seccomp
//! filters, and `mlockall`. [`crate::lifecycle`] prepares the connections for each.

use libc::{
    CLONE_NEWUSER, CLONE_SIGHAND, CLONE_THREAD, CLONE_VM, c_char, c_int, c_long, gid_t, pid_t,
    rlimit, uid_t,
};

use super::processes;
use crate::lifecycle::confinement::{changing_credentials, changing_user, entering_sandbox};
use crate::lifecycle::{limits, memory_limits, namespaces};
use crate::runtime::{kernel_poll, process, real, sandbox, stack};
use crate::share::relay::reaper;
use crate::sys::errno;
use crate::sys::errno::to_c;

const NS_GET_NSTYPE: libc::c_ulong = 0xb703;

/// Defines hooks that only run libc's function inside `$around`.
macro_rules! wrapped_hooks {
    ($around:ident: $($name:ident $arguments:tt;)*) => {
        hooks! { $(fn $name $arguments -> c_int { $around(|| forward!()) })* }
    };
}

wrapped_hooks! {
    changing_user:
    setuid(user: uid_t);
    setreuid(real_user: uid_t, effective: uid_t);
    setresuid(real_user: uid_t, effective: uid_t, saved: uid_t);
}

wrapped_hooks! {
    changing_credentials:
    seteuid(user: uid_t);
    setgid(group: gid_t);
    setegid(group: gid_t);
    setregid(real_group: gid_t, effective: gid_t);
    setresgid(real_group: gid_t, effective: gid_t, saved: gid_t);
    setgroups(count: usize, groups: *const gid_t);
    initgroups(user: *const c_char, group: gid_t);
}

/// Runs a call that enters a seccomp `mode`, as `prctl` numbers them. Libraries pass a null filter to ask
/// what the kernel supports.
pub unsafe fn set_seccomp(mode: u32, filter: usize, kernel: impl FnOnce() -> c_long) -> c_long {
    let filter = match mode {
        libc::SECCOMP_MODE_STRICT => std::ptr::null(),
        libc::SECCOMP_MODE_FILTER if filter != 0 => filter as *const libc::sock_fprog,
        _ => return kernel(),
    };
    // SAFETY: the program gave this filter.
    unsafe { entering_sandbox(filter.as_ref(), kernel) }
}

pub fn set_subreaper(kernel: impl FnOnce() -> c_long) -> c_long {
    let result = kernel();
    errno::kept(reaper::note_if_subreaper);
    result
}

exec_hooks!(
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        let kernel = || c_long::from(forward!());
        match option {
            libc::PR_SET_SECCOMP => set_seccomp(a as u32, b, kernel) as c_int,
            libc::PR_SET_CHILD_SUBREAPER => set_subreaper(kernel) as c_int,
            _ => forward!(),
        }
    }
);

/// Runs a call that sets a limit of process `pid`, which is zero for the caller. A null `new` sets nothing.
pub unsafe fn set_limit<T>(
    pid: pid_t,
    resource: u32,
    new: *const rlimit,
    kernel: impl FnOnce() -> T,
) -> T {
    let is_own = || pid == 0 || !sandbox::may_have_kill_filter() && pid == process::current_pid();
    // SAFETY: the program gave this limit, if any.
    match unsafe { new.as_ref() } {
        Some(&new) if new.rlim_cur <= new.rlim_max && is_own() => set_own(resource, new, kernel),
        _ => kernel(),
    }
}

/// Runs a change to one of the process's own limits. The caller may be a `vfork` child, and `change` may fail.
#[inline(never)]
fn set_own<T>(resource: u32, new: rlimit, change: impl FnOnce() -> T) -> T {
    let result = limits::setting(resource, new, change);
    kernel_poll::forget_poll_limit();
    memory_limits::note_new_limit(resource);
    result
}

hooks!(
    fn mlockall(flags: c_int) -> c_int {
        to_c(|| stack::run(|| memory_limits::lock_all(flags)).map(|()| 0)) as c_int
    }

    fn setrlimit(resource: u32, new: *const rlimit) -> c_int {
        set_limit(0, resource, new, || forward!())
    }

    fn prlimit(pid: pid_t, resource: u32, new: *const rlimit, old: *mut rlimit) -> c_int {
        set_limit(pid, resource, new, || forward!())
    }

    fn unshare(flags: c_int) -> c_int {
        if flags & (CLONE_NEWUSER | CLONE_THREAD | CLONE_SIGHAND | CLONE_VM) != 0 {
            namespaces::end_service_thread();
        }
        if flags & libc::CLONE_FILES != 0 {
            stack::run(|| processes::before_unsharing_files("unshare"));
        }
        namespaces::changing(flags, || forward!())
    }

    fn setns(fd: c_int, kinds: c_int) -> c_int {
        let kind_of_fd = || real::ioctl(fd, NS_GET_NSTYPE, std::ptr::null_mut());
        let flags = match kinds {
            0 if !sandbox::has_kill_filter() => errno::kept(kind_of_fd).max(0),
            _ => kinds,
        };
        if flags & (CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWTIME) != 0 {
            namespaces::end_service_thread();
        }
        namespaces::changing(flags, || forward!())
    }
);
