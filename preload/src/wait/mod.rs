//! Waiting: spin while that pays, then sleep.

pub mod census;
pub mod poll;
pub mod select;

pub use rsocket_core::engine::wait::{ASK_WHEN_BUSY, ASK_WHEN_SPINNING};

use crate::runtime::clock::{self, Nanos};

pub type Spin = rsocket_core::engine::wait::spin::Spin<crate::runtime::local::Local>;

/// Cuts a sleep's timeout so that it ends by the time `timer`.
#[inline]
pub fn shorten(timeout: Option<Nanos>, timer: Option<Nanos>) -> Option<Nanos> {
    let left = timer.map(|timer| timer.saturating_sub(clock::now()));
    timeout.into_iter().chain(left).min()
}
