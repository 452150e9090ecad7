//! Scenarios of `poll`, `select` and epoll.

mod closed_waits;
pub mod epoll;
mod epoll_modes;
mod nesting;
mod random_sets;
pub mod readiness;
mod shared_sets;
