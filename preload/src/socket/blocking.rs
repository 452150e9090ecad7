//! How signals and time-outs end a blocking read or write, which Linux treats alike.

use rustix::io::{Errno, Result};

use crate::runtime::clock::{Deadline, Nanos};
use crate::runtime::signals::{Shield, call};

/// A call that has moved bytes reports them in place of an error.
pub fn partial(moved: usize, otherwise: Errno) -> Result<usize> {
    if moved > 0 { Ok(moved) } else { Err(otherwise) }
}

/// How long a call that has `moved` bytes may go on waiting, or the error that ends it.
pub fn time_left(shield: &Shield, deadline: &mut Deadline, moved: usize) -> Result<Option<Nanos>> {
    if shield.is_signalled() {
        let restarts = moved == 0 && *deadline == Deadline::Never && shield.may_restart();
        return Err(if restarts {
            call::restart()
        } else {
            Errno::INTR
        });
    }
    match deadline.left() {
        Some(0) => Err(Errno::AGAIN),
        left => Ok(left),
    }
}
