//! Calls that move the caller to other namespaces.

use libc::{
    CLONE_NEWNS, CLONE_NEWTIME, CLONE_NEWUSER, CLONE_SIGHAND, CLONE_THREAD, CLONE_VM, c_int,
};

use super::processes::before_unshare;
use crate::lifecycle::namespaces::{end_service_thread, moving};
use crate::runtime::{real, sandbox};
use crate::sys::errno;

const NS_GET_NSTYPE: libc::c_ulong = 0xb703;

hooks! {
    fn unshare(flags: c_int) -> c_int {
        if flags & (CLONE_NEWUSER | CLONE_THREAD | CLONE_SIGHAND | CLONE_VM) != 0 {
            end_service_thread();
        }
        before_unshare(flags);
        moving(flags, || real::unshare(flags))
    }

    fn setns(fd: c_int, kinds: c_int) -> c_int {
        // With no kind given, the file has its own.
        let flags = match kinds {
            0 if !sandbox::has_kill_filter() => errno::kept(|| real::ioctl(fd, NS_GET_NSTYPE, std::ptr::null_mut())).max(0),
            _ => kinds,
        };
        if flags & (CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWTIME) != 0 {
            end_service_thread();
        }
        moving(flags, || real::setns(fd, kinds))
    }
}
