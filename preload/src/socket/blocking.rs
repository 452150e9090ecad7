//! How signals and time-outs end a blocking read or write, which Linux treats alike.

use rustix::io::{Errno, Result};

use super::Hold;
use crate::runtime::clock::{Deadline, Nanos};
use crate::runtime::signals::Shield;

/// A call that has moved bytes reports them in place of an error.
pub fn partial(moved: usize, otherwise: Errno) -> Result<usize> {
    if moved > 0 { Ok(moved) } else { Err(otherwise) }
}

/// How long a call that has `moved` bytes may go on waiting, or the error that ends it. If the call
/// is to be restarted, the waiting handlers run here, so no lock may be held.
pub fn time_left(
    shield: &Shield,
    deadline: &mut Deadline,
    moved: usize,
    hold: &mut Option<Hold<'_>>,
) -> Result<Option<Nanos>> {
    if shield.is_signalled() {
        if moved > 0 || *deadline != Deadline::Never || !shield.may_restart() {
            return Err(Errno::INTR);
        }
        // A handler may never return, and a restarted call looks its descriptor up again.
        *hold = None;
        shield.run_handlers();
    }
    match deadline.left() {
        Some(0) => Err(Errno::AGAIN),
        left => Ok(left),
    }
}
