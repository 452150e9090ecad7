//! One round: a fresh server and a fresh client of one workload, on one transport.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::machine::Machine;
use crate::metric::Metric;
use crate::process::{self, Process};
use crate::traffic::{PortWatch, Source, TcpCount};
use crate::transport::{PreloadLists, Transport};
use crate::workload::{Outcome, Setup, Workload};
use crate::{listener, sys};

/// What one round measured.
pub struct Sample {
    pub figures: BTreeMap<Metric, f64>,
    /// The bytes that the programs moved, both ways.
    pub payload_bytes: u64,
    pub tcp: TcpCount,
}

/// What all rounds have in common.
pub struct Conditions<'a> {
    pub machine: &'a Machine,
    pub preload: &'a PreloadLists,
    pub duration: Duration,
}

impl Conditions<'_> {
    pub fn run_round(&self, workload: &Workload, transport: Transport) -> Result<Sample> {
        let start = |role, mut command: Command, cpu| {
            transport.apply(&mut command, self.preload);
            Process::spawn(role, command, cpu)
        };
        let cpu_before = sys::reaped_cpu_time()?;
        let mut setup = Setup {
            port: listener::free_port()?,
            duration: self.duration,
        };
        let command = (workload.server)(&setup);
        let mut server = start("server", command, self.machine.server_cpu)?;
        setup.port = listener::await_port(&mut server)?;
        let watch = PortWatch::start(setup.port)?;

        let client = start("client", (workload.client)(&setup), self.machine.client_cpu)?;
        let outcome = self.outcome_of(client, workload, &setup);
        if outcome.is_err() {
            // A server that fails closes its socket first, and says why only afterwards.
            server.ends_within(Duration::from_secs(2))?;
        }
        let complaints = server.last_complaints();
        let outcome = outcome.map_err(|error| match complaints.as_str() {
            "" => error,
            _ => anyhow!("{error:#}\nthe server said:{complaints}"),
        })?;

        let cpu_time = sys::reaped_cpu_time()? - cpu_before;
        let tcp = match outcome.tcp_bytes {
            Some(bytes) => TcpCount {
                bytes,
                source: Source::TcpInfo,
            },
            None => watch.finish(workload.parameters.connections)?,
        };
        let mut figures = BTreeMap::from_iter(outcome.figures);
        let (cpu_metric, units) = outcome.work.cpu_metric();
        figures.insert(cpu_metric, cpu_time.as_nanos() as f64 / units);
        Ok(Sample {
            figures,
            payload_bytes: outcome.payload_bytes,
            tcp,
        })
    }

    fn outcome_of(&self, client: Process, workload: &Workload, setup: &Setup) -> Result<Outcome> {
        // Wide, because a client that counts requests runs long on a slow machine.
        let output = client.finish(Duration::from_secs(30) + 30 * self.duration)?;
        (workload.read_outcome)(&output, setup)
            .and_then(check)
            .map_err(|error| anyhow!("{error:#}{}", process::quote_end(&output)))
    }
}

/// Every figure ends up as a divisor.
fn check(outcome: Outcome) -> Result<Outcome> {
    let usable = |value: f64| value.is_finite() && value > 0.0;
    ensure!(
        outcome.payload_bytes > 0
            && usable(outcome.work.cpu_metric().1)
            && outcome.figures.iter().all(|&(_, value)| usable(value)),
        "the client measured nothing; try more --seconds"
    );
    Ok(outcome)
}
