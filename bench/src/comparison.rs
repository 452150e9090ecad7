//! The whole run: chooses the workloads and transports, alternates the rounds, and shows progress.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::machine::Machine;
use crate::options::Options;
use crate::remote::RemoteServers;
use crate::report::{Measurement, Report, Skipped};
use crate::round::{Conditions, Sample};
use crate::server::{LocalServers, Servers};
use crate::transport::{Environment, NO_LIBRDMACM, PreloadLists, Transport};
use crate::workload::{self, Kind, Workload};
use crate::{sys, table};

pub struct Findings {
    /// The table or the JSON, for standard output.
    pub text: String,
    /// For standard error.
    pub warnings: Vec<String>,
}

struct Run<'a> {
    options: &'a Options,
    conditions: Conditions,
    report: Report,
    /// Why librdmacm cannot run, if that is known beforehand.
    librdmacm_missing: Option<String>,
}

/// Runs the comparison. Children die with the calling thread, so call it from the main one.
pub fn compare(options: &Options, preload: &PreloadLists) -> Result<Findings> {
    let mut warnings = Vec::new();
    let workloads = choose(options, &mut warnings)?;
    let mut run = Run::prepare(options, preload)?;
    sys::keep_child_statuses();

    let sides = workloads
        .iter()
        .flat_map(|workload| transports(workload, options));
    // Draws only on a terminal, and only between rounds.
    let progress = ProgressBar::new(sides.count() as u64 * u64::from(options.rounds))
        .with_style(ProgressStyle::with_template("[{bar:30}] {msg}")?.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear);
    for workload in workloads {
        run.measure(workload, &progress)?;
    }

    warnings.extend(run.report.warnings());
    let text = if options.json {
        serde_json::to_string_pretty(&run.report)? + "\n"
    } else {
        table::render(&run.report)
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
        match check_runnable(workload, options) {
            Ok(()) if chosen.iter().any(|earlier| earlier.name == name) => {}
            Ok(()) => chosen.push(workload),
            Err(missing) if options.all => warnings.push(format!("skipped {name}: {missing}")),
            Err(missing) => bail!("cannot measure {name}: {missing}"),
        }
    }
    Ok(chosen)
}

fn check_runnable(workload: &Workload, options: &Options) -> Result<()> {
    if workload.kind == Kind::External {
        ensure!(
            options.client.is_none() && options.bind.is_none(),
            "only the built-in workloads run with --client or --bind"
        );
        ensure!(
            options
                .transports
                .iter()
                .all(|&transport| workload.runs_on(transport)),
            "only the built-in workloads run on native or librdmacm"
        );
    }
    workload.check_installed()
}

fn transports(workload: &Workload, options: &Options) -> Vec<Transport> {
    use Transport::{Librdmacm, Native, Rsocket, Tcp, Verbs};
    let mut chosen = match options.transports.as_slice() {
        [] if options.client.is_some() => vec![Tcp, Rsocket, Native, Librdmacm],
        [] => vec![Tcp, Rsocket],
        named => named.to_vec(),
    };
    chosen.push(Verbs);
    chosen.retain(|&transport| workload.runs_on(transport));
    chosen.sort();
    chosen.dedup();
    chosen
}

impl<'a> Run<'a> {
    fn prepare(options: &'a Options, preload: &PreloadLists) -> Result<Self> {
        let machine = Machine::inspect()?;
        let mut report = Report::new(machine.clone(), options);
        let mut environment = Environment::new(preload, options.librdmacm.as_deref())?;
        let mut librdmacm_missing = (!environment.has_librdmacm()).then(|| NO_LIBRDMACM.to_owned());
        let (address, servers): (SocketAddr, Box<dyn Servers>) = match &options.client {
            Some(host) => {
                let remote = RemoteServers::connect(host, options.port)?;
                let address = remote.address;
                environment.peer = Some(address.ip());
                report.describe_server(&remote.host, address.ip(), remote.is_this_host);
                if !remote.host.has_librdmacm {
                    librdmacm_missing = Some(format!("on the server, {NO_LIBRDMACM}"));
                }
                (address, Box::new(remote))
            }
            None => {
                environment.peer = options.bind.map(|address| address.to_canonical());
                let address = environment.peer.unwrap_or(Ipv4Addr::LOCALHOST.into());
                let local = LocalServers::new(environment.clone(), machine.server_cpu);
                ((address, 0).into(), Box::new(local))
            }
        };
        if let Some(reason) = &librdmacm_missing
            && options.transports.contains(&Transport::Librdmacm)
        {
            bail!("cannot measure librdmacm: {reason}");
        }
        let conditions = Conditions {
            servers,
            address,
            upgrade_wait: environment.peer.map(|_| options.upgrade_wait),
            environment,
            client_cpu: machine.client_cpu,
            duration: options.duration,
        };
        Ok(Self {
            options,
            conditions,
            report,
            librdmacm_missing,
        })
    }

    /// The transports take turns, so that a drift in the machine's speed touches all alike.
    fn measure(&mut self, workload: &Workload, progress: &ProgressBar) -> Result<()> {
        let (name, rounds) = (workload.name, self.options.rounds);
        let transports = transports(workload, self.options).into_iter();
        let mut sides: Vec<_> = transports
            .map(|transport| (transport, Vec::new()))
            .collect();
        for round in 1..=rounds {
            for (transport, samples) in &mut sides {
                let step = format!("{name} on {}, round {round} of {rounds}", transport.name());
                progress.set_message(step.clone());
                let sample = self.sample(workload, *transport, round == 1);
                samples.extend(sample.map_err(|error| error.context(step))?);
                progress.inc(1);
            }
            sides.retain(|(_, samples)| !samples.is_empty());
        }
        let mut results: Vec<_> = sides
            .iter()
            .map(|(transport, samples)| Measurement::new(workload, *transport, samples))
            .collect();
        Measurement::compare(&mut results);
        self.report.results.extend(results);
        Ok(())
    }

    /// `None` if the transport needs RDMA, was not asked for by name, and cannot connect at all.
    fn sample(
        &mut self,
        workload: &Workload,
        transport: Transport,
        is_first: bool,
    ) -> Result<Option<Sample>> {
        let is_optional = match transport {
            Transport::Tcp | Transport::Rsocket => false,
            Transport::Native | Transport::Librdmacm => self.options.transports.is_empty(),
            Transport::Verbs => self.options.all,
        };
        let reason = match &self.librdmacm_missing {
            Some(reason) if transport == Transport::Librdmacm => reason.clone(),
            _ => match self.conditions.run_round(workload, transport) {
                Ok(sample) => return Ok(Some(sample)),
                Err(failure) if is_optional && is_first && !failure.had_connected => {
                    self.conditions.servers.check_alive()?;
                    format!("{:#}", failure.error)
                }
                Err(failure) => return Err(failure.error),
            },
        };
        self.report.skipped.push(Skipped {
            workload: workload.name,
            transport,
            reason,
        });
        Ok(None)
    }
}
