//! What `select` means, in `poll`'s terms.

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, c_ulong};

pub const WORD_BITS: usize = c_ulong::BITS as usize;

/// For reading, writing and exceptions: what to ask `poll` for, and what then counts as ready.
pub const MEANINGS: [(i16, i16); 3] = [
    (POLLIN, POLLIN | POLLHUP | POLLERR),
    (POLLOUT, POLLOUT | POLLERR),
    (POLLPRI, POLLPRI),
];
