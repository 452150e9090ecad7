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
    check_flags_apply(wanted, options)?;
    let mut chosen: Vec<Case> = Vec::new();
    for &workload in wanted {
        let name = workload.name;
        if chosen.iter().any(|earlier| earlier.workload.name == name) {
            continue;
        }
        match cases_of(workload, options) {
            Ok(mut cases) => {
                warnings.extend(transports_left_out(&cases, options));
                cases.retain(|case| !transports(case, options).is_empty());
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
    let cases = Vec::from_iter(cases.map(|parameters| Case {
        workload,
        parameters,
    }));
    let has_no_way = |case: &Case| transports(case, options).is_empty();
    if let Some(case) = cases.first().filter(|_| cases.iter().all(has_no_way)) {
        bail!("it {}", refusal(case, &options.transports));
    }
    Ok(cases)
}

/// A flag that suits only some of the workloads is meant for those, but it must suit one.
fn check_flags_apply(workloads: &[&Workload], options: &Options) -> Result<()> {
    let has_sizes = workloads.iter().any(|workload| workload.sizes.is_some());
    let has_counts = workloads
        .iter()
        .any(|workload| workload.connections.is_some());
    for (flag, is_given, applies) in [
        ("--sizes", !options.sizes.is_empty(), has_sizes),
        ("--sweep", options.sweep, has_sizes),
        ("--connections", !options.connections.is_empty(), has_counts),
    ] {
        let names = Vec::from_iter(workloads.iter().map(|workload| workload.name));
        ensure!(
            applies || !is_given,
            "{flag} does not apply to {}",
            names.join(" or ")
        );
    }
    Ok(())
}

fn parameters_of(workload: &Workload, options: &Options) -> Result<Vec<Parameters>> {
    let mut sizes = choose("--sizes", &options.sizes, &workload.sizes)?;
    if options.sweep {
        let fit = |size: &usize| {
            workload
                .sizes
                .as_ref()
                .is_some_and(|all| all.contains(size))
        };
        sizes = SWEEP.into_iter().filter(fit).collect();
    }
    let counts = choose("--connections", &options.connections, &workload.connections)?;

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
) -> Result<Vec<usize>> {
    let Some(allowed) = allowed else {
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

fn transports_left_out(cases: &[Case], options: &Options) -> Vec<String> {
    let mut warnings = Vec::from_iter(cases.iter().filter_map(|case| {
        let (running, mut left_out) = (transports(case, options), options.transports.clone());
        left_out.retain(|way| !running.contains(way));
        (!left_out.is_empty())
            .then(|| format!("{} {}", case.workload.name, refusal(case, &left_out)))
    }));
    warnings.dedup();
    warnings
}

/// It names the case's parameters if they are the cause.
fn refusal(case: &Case, ways: &[Transport]) -> String {
    let is_unfit = |&way: &Transport| case.workload.transports.contains(&way) && !case.runs_on(way);
    match ways.iter().any(is_unfit) {
        true => format!("does not run on {} with {}", names(ways), case.parameters),
        false => format!("does not run on {}", names(ways)),
    }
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
                "stream: it does not run on UCX with 128 KiB, 2 connections",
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
    fn nothing_that_was_asked_for_is_dropped_in_silence() {
        let refused =
            ["ping-pong connect -P 2", "calls --sweep"].map(|line| described(line).unwrap_err());
        let expected = [
            "--connections does not apply to ping-pong or connect",
            "--sweep does not apply to calls",
        ];
        assert_eq!(refused, expected);
        let mut warnings = Vec::new();
        let cases = cases(&options("stream -P 1,2 --transports ucx"), &mut warnings);
        assert_eq!(cases.unwrap().len(), 1);
        assert_eq!(
            warnings,
            ["stream does not run on UCX with 128 KiB, 2 connections"]
        );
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
