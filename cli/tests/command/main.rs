//! Tests of the `rsocket` command beside a library that does nothing.

mod bench;
mod finding;
mod install;
mod run;
