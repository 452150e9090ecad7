//! What every way of waiting shares: spinning, and waking another thread.

pub mod bell;
pub mod cookie;
pub mod flood;
pub mod select;
pub mod settle;
pub mod spin;

use rsocket_sys::clock::{MICROSECOND, Nanos};

/// A wait that has ring events to report asks the kernel about other descriptors this often.
pub const ASK_WHEN_BUSY: Nanos = 100 * MICROSECOND;
/// A wait that is spinning asks this often.
pub const ASK_WHEN_SPINNING: Nanos = 10 * MICROSECOND;
