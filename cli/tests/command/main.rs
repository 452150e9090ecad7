//! Tests of the `rsocket` command. All but `bench_rdma` run it beside a stub library, which does
//! nothing, so that every connection stays on TCP.

mod bench;
mod bench_cases;
mod bench_direct;
mod bench_halves;
mod bench_rdma;
mod build_script;
mod devices;
mod install;
mod keygen;
mod library_search;
mod run;
mod usage_and_output_errors;
