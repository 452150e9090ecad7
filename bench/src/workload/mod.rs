//! The list of workloads. Each says how to start a server and a client, and how to read what the
//! client measured.

mod built_in;
mod definition;
pub mod external;
mod iperf3;
mod nginx;
mod pgbench;
mod redis;
mod sockperf;
mod ucx;

pub use definition::{Case, Parameters, Setup, Workload, size_in_words};

pub static DEFAULT: [&Workload; 2] = [&built_in::PING_PONG, &built_in::STREAM];

pub static ALL: [&Workload; 15] = [
    &built_in::PING_PONG,
    &built_in::STREAM,
    &built_in::MESSAGES,
    &built_in::TOKIO,
    &built_in::VERBS,
    &built_in::CONNECT,
    &built_in::IDLE,
    &built_in::SLOW_READERS,
    &built_in::CALLS,
    &built_in::START_UP,
    &sockperf::WORKLOAD,
    &iperf3::WORKLOAD,
    &redis::WORKLOAD,
    &nginx::WORKLOAD,
    &pgbench::WORKLOAD,
];

pub fn named(name: &str) -> Option<&'static Workload> {
    ALL.into_iter().find(|known| known.name == name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Transport;

    #[test]
    fn each_workload_allows_its_own_cases() {
        for workload in ALL {
            for case in workload.cases {
                let (sizes, counts) = (workload.sizes.as_ref(), workload.connections.as_ref());
                assert!(sizes.is_none_or(|sizes| sizes.contains(&case.size())));
                assert!(counts.is_none_or(|counts| counts.contains(&case.connections)));
            }
            let names_ucx = workload.transports.contains(&Transport::Ucx);
            assert_eq!(workload.ucx.is_some(), names_ucx, "{}", workload.name);
        }
    }
}
