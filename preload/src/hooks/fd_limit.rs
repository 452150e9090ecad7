//! Changes to `RLIMIT_NOFILE`, which is also the most entries that `poll` takes.

use libc::{c_int, c_uint, pid_t, rlimit};

use crate::runtime::real;
use crate::sys::sleep::forget_poll_limit;

hooks! {
    fn setrlimit(resource: c_uint, new: *const rlimit) -> c_int {
        let result = real::setrlimit(resource, new);
        forget_poll_limit();
        result
    }

    fn prlimit(process: pid_t, resource: c_uint, new: *const rlimit, old: *mut rlimit) -> c_int {
        let result = real::prlimit(process, resource, new, old);
        forget_poll_limit();
        result
    }
}
