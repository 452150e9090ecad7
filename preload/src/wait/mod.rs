//! Waiting: spin while that pays, then sleep.

pub mod census;
pub mod poll;
pub mod select;

pub use rsocket::wait::{ASK_WHEN_BUSY, ASK_WHEN_SPINNING, settle};

pub type Spin = rsocket::wait::spin::Spin<crate::runtime::local::Local>;
