//! The whole run: chooses the workloads, alternates the rounds, and shows progress.

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::machine::Machine;
use crate::options::Options;
use crate::report::{Measurement, Report};
use crate::round::Conditions;
use crate::transport::{PreloadLists, Transport};
use crate::workload::{self, Workload};
use crate::{sys, table};

pub struct Findings {
    /// The table or the JSON, for standard output.
    pub text: String,
    /// For standard error.
    pub warnings: Vec<String>,
}

/// Runs the comparison. Children die with the calling thread, so call it from the main one.
pub fn compare(options: &Options, preload: &PreloadLists) -> Result<Findings> {
    let mut warnings = Vec::new();
    let workloads = choose(options, &mut warnings)?;
    let machine = Machine::inspect()?;
    let conditions = Conditions {
        machine: &machine,
        preload,
        duration: options.duration,
    };
    sys::keep_child_statuses();

    // Draws only on a terminal, and only between rounds.
    let progress = ProgressBar::new(workloads.len() as u64 * u64::from(options.rounds) * 2)
        .with_style(ProgressStyle::with_template("[{bar:30}] {msg}")?.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear);
    let mut results = Vec::new();
    for workload in workloads {
        results.extend(measure(workload, options.rounds, &conditions, &progress)?);
    }

    let report = Report::new(machine, options, results);
    warnings.extend(report.warnings());
    let text = if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        table::render(&report)
    };
    Ok(Findings { text, warnings })
}

/// Looks for missing programs now, not minutes into the run.
fn choose(options: &Options, warnings: &mut Vec<String>) -> Result<Vec<&'static Workload>> {
    let wanted: &[_] = match options.workloads.as_slice() {
        [] if options.all => &workload::ALL,
        [] => &workload::DEFAULT,
        named => named,
    };
    let mut chosen: Vec<&Workload> = Vec::new();
    for workload in wanted {
        let name = workload.name;
        match workload.check_installed() {
            Ok(()) if chosen.iter().any(|earlier| earlier.name == name) => {}
            Ok(()) => chosen.push(workload),
            Err(missing) if options.all => warnings.push(format!("skipped {name}: {missing}")),
            Err(missing) => bail!("cannot measure {name}: {missing}"),
        }
    }
    Ok(chosen)
}

/// The transports take turns, so that a drift in the machine's speed touches both alike.
fn measure(
    workload: &Workload,
    rounds: u32,
    conditions: &Conditions,
    progress: &ProgressBar,
) -> Result<[Measurement; 2]> {
    let mut sides = [Transport::Tcp, Transport::Rsocket].map(|transport| (transport, Vec::new()));
    for round in 1..=rounds {
        for (transport, samples) in &mut sides {
            let (name, way) = (workload.name, transport.name());
            let step = format!("{name} on {way}, round {round} of {rounds}");
            progress.set_message(step.clone());
            samples.push(conditions.run_round(workload, *transport).context(step)?);
            progress.inc(1);
        }
    }
    let [tcp, rsocket] =
        sides.map(|(transport, samples)| Measurement::new(workload, transport, &samples));
    let rsocket = rsocket.compared_with(&tcp);
    Ok([tcp, rsocket])
}
