//! The program's own `fcntl` record locks on a socket. The library locks the bytes from [`FIRST_OFFSET`] on
//! to find the processes that share a socket, so the program's locks are cut short of them.

use libc::{c_int, off_t};

use crate::lifecycle::inherited;
use crate::registry::table;
use crate::runtime::{real, sandbox};
use crate::share::holders::FIRST_OFFSET;
use crate::share::relay::addresses;
use crate::{eligibility, sys};

pub fn is_lock(command: c_int) -> bool {
    use libc::{F_GETLK, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_SETLK, F_SETLKW};
    matches!(command, F_GETLK | F_SETLK | F_SETLKW)
        || matches!(command, F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW)
}

/// Whether `fd` is a socket from another program, which may have left locks of ours on it.
pub fn is_inherited_socket(fd: c_int) -> bool {
    sys::errno::kept(|| {
        inherited::has_any() && !sandbox::has_kill_filter() && sys::inode(fd).is_some()
            || addresses::is_proxy(fd)
    })
}

fn reaches_ours(start: off_t, len: off_t) -> bool {
    len == 0 || len > FIRST_OFFSET - start
}

/// Runs a lock command with any range that would reach ours cut short, and reports such a range as having no
/// end.
pub unsafe fn lock(fd: c_int, command: c_int, given: *mut libc::flock) -> c_int {
    // SAFETY: the program gave this record, and a query gave it to be filled.
    unsafe {
        let asked = given.read_unaligned();
        let mut lock = asked;
        if (0..FIRST_OFFSET).contains(&lock.l_start) && reaches_ours(lock.l_start, lock.l_len) {
            lock.l_len = FIRST_OFFSET - lock.l_start;
        }
        let result = real::fcntl(fd, command, &raw mut lock as usize);
        if result == 0 && matches!(command, libc::F_GETLK | libc::F_OFD_GETLK) {
            if c_int::from(lock.l_type) == libc::F_UNLCK {
                lock.l_len = asked.l_len;
            } else if lock.l_start.checked_add(lock.l_len) == Some(FIRST_OFFSET) {
                lock.l_len = 0;
            }
            given.write_unaligned(lock);
        }
        result
    }
}

hooks!(
    fn lockf(fd: c_int, command: c_int, len: off_t) -> c_int {
        eligibility::note_record_lock(fd);
        let is_cut = reaches_ours(0, len) && (table::is_socket(fd) || is_inherited_socket(fd));
        real::lockf(fd, command, if is_cut { FIRST_OFFSET } else { len })
    }
);
