//! Waiting: spin while that pays, then sleep.

pub mod census;
pub mod poll;
pub mod select;
pub mod settle;
pub mod spin;

use crate::runtime::clock::{MICROSECOND, Nanos};

/// A wait that has ring events to report asks the kernel about other descriptors this often.
pub const ASK_WHEN_BUSY: Nanos = 100 * MICROSECOND;
/// A wait that is spinning asks this often.
pub const ASK_WHEN_SPINNING: Nanos = 10 * MICROSECOND;
