//! Tests of the `rsocket` command beside a library that does nothing, but for `bench_rdma`.

mod bench;
mod bench_cases;
mod bench_direct;
mod bench_halves;
mod bench_rdma;
mod devices;
mod finding;
mod install;
mod keygen;
mod manners;
mod run;
