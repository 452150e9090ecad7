//! Turns the flags into what a run measures: its cases (a workload with a size and a number of
//! connections), and the transports of each.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use itertools::{Itertools, iproduct};

use crate::options::Options;
use crate::transport::Transport;
use crate::workload::{self, Case, Parameters, Workload};

/// Lists the cases to run. Missing programs and unfit flags are found now, not minutes into a run.
pub fn cases(options: &Options, warnings: &mut Vec<String>) -> Result<Vec<Case>> {
    let wanted: &[_] = match options.workloads.as_slice() {
        [] if options.all => &workload::ALL,
        [] => &workload::DEFAULT,
        named => named,
    };
    check_flags_apply(wanted, options)?;
    let mut chosen = Vec::new();
    for &workload in wanted.iter().unique_by(|workload| workload.name) {
        let name = workload.name;
        match cases_of(workload, options) {
            Ok(mut cases) => {
                let left_out = cases.iter().filter_map(|case| left_out(case, options));
                warnings.extend(left_out.dedup().map(|words| format!("{name} {words}")));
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
    let parameters = parameters_of(workload, options)?.into_iter().unique();
    let cases = Vec::from_iter(parameters.map(|parameters| Case {
        workload,
        parameters,
    }));
    if cases.iter().all(|it| transports(it, options).is_empty()) {
        bail!("it {}", left_out(&cases[0], options).unwrap_or_default());
    }
    Ok(cases)
}

/// A flag that suits only some of the workloads is meant for those, but it must suit one.
fn check_flags_apply(workloads: &[&Workload], options: &Options) -> Result<()> {
    let has_sizes = workloads.iter().any(|it| it.sizes.is_some());
    let has_counts = workloads.iter().any(|it| it.connections.is_some());
    let names = workloads.iter().map(|it| it.name).join(" or ");
    for (flag, is_given, applies) in [
        ("--sizes", !options.sizes.is_empty(), has_sizes),
        ("--sweep", options.sweep, has_sizes),
        ("--connections", !options.connections.is_empty(), has_counts),
    ] {
        ensure!(applies || !is_given, "{flag} does not apply to {names}");
    }
    Ok(())
}

/// The workload's own cases, crossed with any counts and sizes that the flags give.
fn parameters_of(workload: &Workload, options: &Options) -> Result<Vec<Parameters>> {
    let mut sizes = in_range("--sizes", &options.sizes, &workload.sizes)?;
    if let (true, Some(allowed)) = (options.sweep, &workload.sizes) {
        // From 16 bytes to 1 MiB.
        sizes = (2..=10).map(|power| 4usize.pow(power)).collect();
        sizes.retain(|size| allowed.contains(size));
    }
    let counts = in_range("--connections", &options.connections, &workload.connections)?;

    let mut cases = workload.cases.to_vec();
    if !options.all {
        cases.truncate(1);
    }
    cases.retain(|case| !case.one_core || options.client.is_none());
    if options.one_core {
        cases = cases.into_iter().map(Parameters::on_one_core).collect();
    }
    if !counts.is_empty() {
        cases = Vec::from_iter(iproduct!(cases, counts).map(|(case, count)| case.times(count)));
    }
    if !sizes.is_empty() {
        cases = Vec::from_iter(iproduct!(cases, sizes).map(|(case, size)| case.with_size(size)));
    }
    Ok(cases)
}

/// Checks a flag's values. Returns none of them if the workload does not take the flag.
fn in_range(
    flag: &str,
    values: &[usize],
    allowed: &Option<RangeInclusive<usize>>,
) -> Result<Vec<usize>> {
    let Some(allowed) = allowed else {
        return Ok(Vec::new());
    };
    if let Some(unfit) = values.iter().find(|&value| !allowed.contains(value)) {
        let (least, most) = (allowed.start(), allowed.end());
        bail!("it takes {flag} from {least} to {most}, and not {unfit}");
    }
    Ok(values.to_vec())
}

/// The transports that a case runs on, in the order in which they take turns.
pub fn transports(case: &Case, options: &Options) -> Vec<Transport> {
    use Transport::{ClientOnly, Direct, Librdmacm, Native, Rsocket, ServerOnly, Tcp, Verbs};
    let supported = case.workload.transports;
    let is_part_of_all = |transport: &Transport| match transport {
        Native | Librdmacm => false,
        ClientOnly | ServerOnly => case.workload.programs.are_built_in(),
        _ => true,
    };
    let mut chosen = match options.transports.as_slice() {
        [] if options.client.is_some() => vec![Tcp, Rsocket, Native, Direct, Librdmacm],
        [] if options.all => supported.iter().copied().filter(is_part_of_all).collect(),
        [] => supported[..2].to_vec(),
        named => named.to_vec(),
    };
    // No flag can name `Verbs`. It stays only for the one workload that supports it.
    chosen.push(Verbs);
    chosen.retain(|&it| case.runs_on(it) && (it.crosses_hosts() || !options.leaves_loopback()));
    chosen.into_iter().sorted().dedup().collect()
}

/// Says which of `--transports` a case does not run on, and its parameters if they are the cause.
fn left_out(case: &Case, options: &Options) -> Option<String> {
    let (running, mut left_out) = (transports(case, options), options.transports.clone());
    left_out.retain(|transport| !running.contains(transport));
    let is_unfit = |&it: &Transport| case.workload.transports.contains(&it) && !case.runs_on(it);
    let mut words = format!("does not run on {}", names(&left_out));
    if left_out.iter().any(is_unfit) {
        words += &format!(" with {}", case.parameters);
    }
    (!left_out.is_empty()).then_some(words)
}

fn names(transports: &[Transport]) -> String {
    transports.iter().map(|it| it.name()).join(" or ")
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
        assert_eq!(described("stream --sweep").unwrap().len(), 9);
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
