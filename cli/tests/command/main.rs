//! Tests of the `rsocket` command beside a library that does nothing.

mod bench;
mod bench_halves;
mod devices;
mod finding;
mod install;
mod run;
