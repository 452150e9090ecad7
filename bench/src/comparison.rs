//! The whole run: chooses the workloads and transports, alternates the rounds, and shows progress.

use std::collections::BTreeMap;
use std::fmt::Display;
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

const OLD_SERVER: &str = "the server half is too old to have it";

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
    /// Why a transport cannot run, where that is known beforehand.
    missing: BTreeMap<Transport, String>,
    server_has_tokio: bool,
}

/// Runs the comparison. Children die with the calling thread, so call it from the main one.
pub fn compare(options: &Options, preload: &PreloadLists) -> Result<Findings> {
    let mut warnings = Vec::new();
    let mut workloads = choose(options, &mut warnings)?;
    let mut run = Run::prepare(options, preload)?;
    if !run.server_has_tokio {
        for workload in workloads.extract_if(.., |workload| workload.kind == Kind::Tokio) {
            skip(workload, OLD_SERVER, options, &mut warnings)?;
        }
    }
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
            Ok(()) => {
                warnings.extend(transports_left_out(workload, options));
                chosen.push(workload);
            }
            Err(missing) => skip(workload, missing, options, warnings)?,
        }
    }
    Ok(chosen)
}

/// An error, unless only `--all` asked for the workload.
fn skip(
    workload: &Workload,
    reason: impl Display,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let name = workload.name;
    ensure!(options.all, "cannot measure {name}: {reason}");
    warnings.push(format!("skipped {name}: {reason}"));
    Ok(())
}

fn transports_left_out(workload: &Workload, options: &Options) -> Option<String> {
    let named = options.transports.iter();
    let names: Vec<_> = named
        .filter(|&&transport| !workload.runs_on(transport))
        .map(|transport| transport.name())
        .collect();
    (!names.is_empty()).then(|| format!("{} does not run on {}", workload.name, names.join(" or ")))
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
            "only the built-in workloads run on native, direct or librdmacm"
        );
    }
    workload.check_installed()
}

fn transports(workload: &Workload, options: &Options) -> Vec<Transport> {
    use Transport::{Direct, Librdmacm, Native, Rsocket, Tcp, Verbs};
    let mut chosen = match options.transports.as_slice() {
        [] if options.client.is_some() => vec![Tcp, Rsocket, Native, Direct, Librdmacm],
        [] if workload.kind == Kind::Tokio => vec![Tcp, Direct],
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
        let (mut missing, mut server_has_tokio) = (BTreeMap::new(), true);
        if !environment.has_librdmacm() {
            missing.insert(Transport::Librdmacm, NO_LIBRDMACM.to_owned());
        }
        let (address, servers): (SocketAddr, Box<dyn Servers>) = match &options.client {
            Some(host) => {
                let remote = RemoteServers::connect(host, options.port)?;
                let address = remote.address;
                environment.peer = Some(address.ip());
                report.describe_server(&remote.host, address.ip(), remote.is_this_host);
                if !remote.host.has_librdmacm {
                    let reason = format!("on the server, {NO_LIBRDMACM}");
                    missing.insert(Transport::Librdmacm, reason);
                }
                if !remote.host.has_direct {
                    missing.insert(Transport::Direct, OLD_SERVER.to_owned());
                    server_has_tokio = false;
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
        for transport in &options.transports {
            if let Some(reason) = missing.get(transport) {
                bail!("cannot measure {}: {reason}", transport.name());
            }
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
            missing,
            server_has_tokio,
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
            Transport::Direct => {
                self.options.transports.is_empty()
                    && (self.options.all || self.options.client.is_some())
            }
            Transport::Verbs => self.options.all,
        };
        let reason = match self.missing.get(&transport) {
            Some(reason) => reason.clone(),
            None => match self.conditions.run_round(workload, transport) {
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
