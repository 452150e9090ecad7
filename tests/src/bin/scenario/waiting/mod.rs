//! Scenarios of `poll`, `select` and epoll.

pub mod epoll;
pub mod readiness;

pub const SCENARIOS: &[(&str, fn())] = rsocket_tests::waiting_catalog!(table);
