//! Turns the flags into what a run measures: its cases, and the transports of each.

use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

use crate::options::Options;
use crate::transport::Transport;
use crate::workload::{self, Case, Parameters, Workload};

const SWEEP: [usize; 9] = [
    16,
    64,
    256,
    1 << 10,
    4 << 10,
    16 << 10,
    64 << 10,
    256 << 10,
    1 << 20,
];

/// Looks for missing programs and unfit flags now, not minutes into the run.
pub fn cases(options: &Options, warnings: &mut Vec<String>) -> Result<Vec<Case>> {
    let wanted: &[_] = match options.workloads.as_slice() {
        [] if options.all => &workload::ALL,
        [] => &workload::DEFAULT,
        named => named,
    };
    let mut chosen: Vec<Case> = Vec::new();
    for &workload in wanted {
        let name = workload.name;
        if chosen.iter().any(|earlier| earlier.workload.name == name) {
            continue;
        }
        match cases_of(workload, options) {
            Ok(cases) => {
                warnings.extend(transports_left_out(&cases, options));
                chosen.extend(cases);
            }
            Err(reason) if options.all => warnings.push(format!("skipped {name}: {reason}")),
            Err(reason) => bail!("cannot measure {name}: {reason}"),
        }
    }
    ensure!(!chosen.is_empty(), "no workload can run with these flags");
    Ok(chosen)
}

fn cases_of(workload: &'static Workload, options: &Options) -> Result<Vec<Case>> {
    ensure!(
        workload.crosses_hosts || !options.leaves_loopback(),
        "it does not run with --client or --bind"
    );
    workload.programs.check_installed()?;
    let cases = parameters_of(workload, options)?.into_iter();
    let mut cases: Vec<_> = cases
        .map(|parameters| Case {
            workload,
            parameters,
        })
        .collect();
    cases.retain(|case| !transports(case, options).is_empty());
    ensure!(
        !cases.is_empty(),
        "it does not run on {}",
        names(&options.transports)
    );
    Ok(cases)
}

fn parameters_of(workload: &Workload, options: &Options) -> Result<Vec<Parameters>> {
    // A flag that suits only some of several workloads is meant for those.
    let is_alone = options.workloads.len() == 1;
    let mut sizes = choose("--sizes", &options.sizes, &workload.sizes, is_alone)?;
    if options.sweep {
        let fit = |size: &usize| {
            workload
                .sizes
                .as_ref()
                .is_some_and(|all| all.contains(size))
        };
        sizes = SWEEP.into_iter().filter(fit).collect();
        ensure!(!is_alone || !sizes.is_empty(), "it takes no --sweep");
    }
    let counts = choose(
        "--connections",
        &options.connections,
        &workload.connections,
        is_alone,
    )?;

    let usual = if options.all {
        workload.cases
    } else {
        &workload.cases[..1]
    };
    let usual = usual
        .iter()
        .filter(|case| !case.one_core || options.client.is_none());
    let mut chosen = Vec::new();
    for case in usual {
        for connections in or_usual(counts.iter().copied(), case.connections) {
            for message_bytes in or_usual(sizes.iter().copied().map(Some), case.message_bytes) {
                let one_core = case.one_core || options.one_core;
                let parameters = Parameters {
                    message_bytes,
                    connections,
                    one_core,
                };
                if !chosen.contains(&parameters) {
                    chosen.push(parameters);
                }
            }
        }
    }
    Ok(chosen)
}

fn or_usual<T>(chosen: impl Iterator<Item = T>, usual: T) -> Vec<T> {
    let chosen: Vec<_> = chosen.collect();
    if chosen.is_empty() {
        vec![usual]
    } else {
        chosen
    }
}

fn choose(
    flag: impl Display,
    asked: &[usize],
    allowed: &Option<RangeInclusive<usize>>,
    must_apply: bool,
) -> Result<Vec<usize>> {
    let Some(allowed) = allowed else {
        ensure!(asked.is_empty() || !must_apply, "it takes no {flag}");
        return Ok(Vec::new());
    };
    if let Some(unfit) = asked.iter().find(|&value| !allowed.contains(value)) {
        let (least, most) = (allowed.start(), allowed.end());
        bail!("it takes {flag} from {least} to {most}, and not {unfit}");
    }
    Ok(asked.to_vec())
}

/// In the order of the rounds.
pub fn transports(case: &Case, options: &Options) -> Vec<Transport> {
    use Transport::{Direct, Librdmacm, Native, Rsocket, Tcp, Verbs};
    let workload = case.workload;
    let mut chosen = match options.transports.as_slice() {
        [] if options.client.is_some() => vec![Tcp, Rsocket, Native, Direct, Librdmacm],
        [] if options.all => {
            let all = workload.transports.iter().copied();
            all.filter(|way| !workload.on_request.contains(way))
                .collect()
        }
        [] => workload.transports[..2].to_vec(),
        named => named.to_vec(),
    };
    chosen.push(Verbs);
    chosen.retain(|&way| case.runs_on(way) && (way.crosses_hosts() || !options.leaves_loopback()));
    chosen.sort();
    chosen.dedup();
    chosen
}

fn transports_left_out(cases: &[Case], options: &Options) -> Option<String> {
    let runs = |way: &Transport| {
        cases
            .iter()
            .any(|case| transports(case, options).contains(way))
    };
    let left_out: Vec<_> = options
        .transports
        .iter()
        .copied()
        .filter(|way| !runs(way))
        .collect();
    let name = cases.first()?.workload.name;
    (!left_out.is_empty()).then(|| format!("{name} does not run on {}", names(&left_out)))
}

fn names(transports: &[Transport]) -> String {
    Vec::from_iter(transports.iter().map(|transport| transport.name())).join(" or ")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: Options,
    }

    fn options(line: &str) -> Options {
        Line::parse_from(format!("bench {line}").split_whitespace()).options
    }

    fn described(line: &str) -> Result<Vec<String>, String> {
        let cases = cases(&options(line), &mut Vec::new()).map_err(|error| error.to_string())?;
        let describe = |case: &Case| format!("{} {}", case.workload.name, case.parameters);
        Ok(cases.iter().map(describe).collect())
    }

    #[test]
    fn sizes_and_connections_are_crossed_where_a_workload_takes_them() {
        let expected = [
            "ping-pong 1 KiB",
            "ping-pong 5 B",
            "stream 1 KiB, 2 connections",
            "stream 5 B, 2 connections",
            "stream 1 KiB, 3 connections",
            "stream 5 B, 3 connections",
        ];
        assert_eq!(described("--sizes 1k,5,1024 -P 2,3").unwrap(), expected);
        assert_eq!(described("stream --sweep").unwrap().len(), SWEEP.len());
        assert_eq!(
            described("connect --one-core").unwrap(),
            ["connect 64 B, one core"]
        );
    }

    #[test]
    fn a_flag_that_a_workload_cannot_follow_is_refused() {
        for (line, words) in [
            ("ping-pong -P 2", "ping-pong: it takes no --connections"),
            ("calls --sweep", "calls: it takes no --sweep"),
            (
                "stream -P 129",
                "stream: it takes --connections from 1 to 128, and not 129",
            ),
            (
                "idle --bind ::1",
                "idle: it does not run with --client or --bind",
            ),
            (
                "stream -P 2 --transports ucx",
                "stream: it does not run on UCX",
            ),
            (
                "stream --bind ::1 --transports unix,bare",
                "stream: it does not run on Unix or bare",
            ),
        ] {
            assert_eq!(described(line), Err(format!("cannot measure {words}")));
        }
    }

    #[test]
    fn all_has_every_case_and_the_peers_of_each() {
        let all = described("--all").unwrap();
        for case in ["ping-pong 64 B, one core", "idle 64 B, 8000 connections"] {
            assert!(all.contains(&case.to_owned()), "{all:?}");
        }
        let options = options("--all");
        let cases = cases(&options, &mut Vec::new()).unwrap();
        assert_eq!(
            names(&transports(&cases[0], &options)),
            "TCP or Unix or rsocket or client-only or server-only or direct or UCX or bare"
        );
    }
}
