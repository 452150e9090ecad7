//! Calls that lock the process's memory, or limit it.

use libc::{__rlimit_resource_t, c_int, pid_t, rlimit};

use crate::memory_limits::{lock_all, note_new_limit};
use crate::runtime::real;
use crate::sys::errno::to_c;

hooks! {
    fn mlockall(flags: c_int) -> c_int {
        to_c(|| lock_all(flags).map(|()| 0)) as c_int
    }

    fn setrlimit(resource: __rlimit_resource_t, limit: *const rlimit) -> c_int {
        let result = real::setrlimit(resource, limit);
        if result == 0 {
            note_new_limit(resource);
        }
        result
    }

    fn prlimit(process: pid_t, resource: __rlimit_resource_t, new: *const rlimit, old: *mut rlimit) -> c_int {
        let result = real::prlimit(process, resource, new, old);
        if result == 0 && !new.is_null() {
            note_new_limit(resource);
        }
        result
    }
}
