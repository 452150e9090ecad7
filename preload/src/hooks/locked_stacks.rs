//! Keeps `mlockall` from locking the library's stacks.

use libc::c_int;

use crate::runtime::{real, stack};
use crate::sys::sandbox;

hooks! {
    in Exec;

    fn mlockall(flags: c_int) -> c_int {
        let result = real::mlockall(flags);
        if result == 0 && !sandbox::has_met_deadly_filter() {
            stack::unlock_all();
        }
        result
    }
}
