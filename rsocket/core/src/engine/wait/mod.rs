//! The parts that every way of waiting shares, in the APIs and in the preloaded library: spinning,
//! pacing, retrying and waking another thread.

pub mod epoll_tag;
pub mod event_fd;
pub mod pacing;
pub mod retry;
pub mod select;
pub mod spin;

use rsocket_sys::clock::{MICROSECOND, Nanos};

/// How often a wait that keeps finding ring events also polls the kernel for its other fds.
pub const KERNEL_POLL_WHEN_BUSY: Nanos = 100 * MICROSECOND;
/// How often a spinning wait polls the kernel for its other fds.
pub const KERNEL_POLL_WHEN_SPINNING: Nanos = 10 * MICROSECOND;
