//! Benchmarks that compare TCP and rsocket in one run.
