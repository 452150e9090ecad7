//! Translates between `select`'s three fd sets and `poll`'s events, as Linux does.

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, c_ulong};

/// The number of fds in each word of an `fd_set`.
pub const WORD_BITS: usize = c_ulong::BITS as usize;

/// For reading, writing and exceptions: what to ask `poll` for, and what then counts as ready.
pub const SET_EVENTS: [(i16, i16); 3] = [
    (POLLIN, POLLIN | POLLHUP | POLLERR),
    (POLLOUT, POLLOUT | POLLERR),
    (POLLPRI, POLLPRI),
];
