//! The whole run: alternates the rounds of each case, and shows progress.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::TempDir;

use crate::environment::{Environment, NO_LIBRDMACM, PreloadLists};
use crate::machine::Machine;
use crate::measurement::Measurement;
use crate::options::Options;
use crate::remote::RemoteServers;
use crate::report::{Report, Skipped};
use crate::round::{Conditions, Sample};
use crate::saving::Folder;
use crate::selection::{self, transports};
use crate::server::{LocalServers, Servers};
use crate::transport::Transport;
use crate::workload::{Case, Setup};
use crate::{interruption, sys, table};

pub struct Findings {
    /// The table or the JSON, for standard output.
    pub text: String,
    /// For standard error.
    pub warnings: Vec<String>,
    /// Whether every case ran, and `--save` worked. The text is worth printing either way.
    pub outcome: Result<()>,
}

struct Run<'a> {
    options: &'a Options,
    conditions: Conditions,
    /// The servers' host. The port means nothing.
    address: SocketAddr,
    report: Report,
    /// Why a transport cannot run, where that is known beforehand.
    missing: BTreeMap<Transport, String>,
}

/// Runs the comparison. Children die with the calling thread, so call it from the main one.
pub fn compare(options: &Options, preload: &PreloadLists) -> Result<Findings> {
    let mut warnings = Vec::new();
    let cases = selection::cases(options, &mut warnings)?;
    let folder = options.save.as_deref().map(Folder::claim).transpose()?;
    let mut run = Run::prepare(options, preload, &cases)?;
    sys::prepare_to_be_a_parent();
    interruption::catch();

    let sides = cases.iter().flat_map(|case| transports(case, options));
    // Draws only on a terminal, and only between rounds.
    let progress = ProgressBar::new(sides.count() as u64 * u64::from(options.rounds))
        .with_style(ProgressStyle::with_template("[{bar:30}] {msg}")?.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear);
    let mut outcome = Ok(());
    for case in &cases {
        let Err(error) = run.measure(case, &progress) else {
            continue;
        };
        if let Err(earlier) = std::mem::replace(&mut outcome, Err(error)) {
            warnings.push(format!("{earlier:#}"));
        }
        let can_go_on = interruption::check().and_then(|()| run.conditions.servers.check_alive());
        if !options.all || can_go_on.is_err() {
            break;
        }
    }
    if run.report.results.is_empty() {
        std::mem::replace(&mut outcome, Ok(()))?;
    }

    warnings.extend(run.report.warnings());
    let text = match options.json {
        true => run.report.to_json()?,
        false => table::render(&run.report),
    };
    Ok(Findings {
        text,
        warnings,
        outcome: outcome.and(folder.map_or(Ok(()), |folder| folder.save(&run.report))),
    })
}

impl<'a> Run<'a> {
    fn prepare(options: &'a Options, preload: &PreloadLists, cases: &[Case]) -> Result<Self> {
        let mut machine = Machine::inspect()?;
        if options.one_core {
            machine.client_cpu = machine.server_cpu;
        }
        let mut report = Report::new(machine.clone(), options);
        let mut environment = Environment::new(preload, options.librdmacm.as_deref())?;
        let mut missing = BTreeMap::new();
        if !environment.has_librdmacm() {
            missing.insert(Transport::Librdmacm, NO_LIBRDMACM.to_owned());
        }
        let ucx = cases.iter().find_map(|case| case.workload.ucx.as_ref());
        if let Some(Err(reason)) = ucx.map(|programs| programs.check_installed()) {
            missing.insert(Transport::Ucx, reason.to_string());
        }
        if machine.server_cpu == machine.client_cpu {
            let reason = "it never yields, and so needs a core for each end";
            missing.insert(Transport::Ucx, reason.to_owned());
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
        Ok(Self {
            options,
            conditions: Conditions {
                servers,
                environment,
                machine,
            },
            address,
            report,
            missing,
        })
    }

    fn setup(&self, case: &Case, transport: Transport, folder: &Option<TempDir>) -> Setup {
        let wait = match transport {
            Transport::Rsocket => self.options.upgrade_wait,
            _ => Default::default(),
        };
        Setup {
            address: self.address,
            transport,
            parameters: case.parameters,
            duration: self.options.duration,
            // Through a card, an upgrade runs in the background and may take long.
            settle: self.options.leaves_loopback().then_some(wait),
            folder: folder.iter().map(TempDir::path).collect(),
        }
    }

    /// The folder that the case's programs work in, if they need one.
    fn prepare_folder(&self, case: &Case) -> Result<Option<TempDir>> {
        let Some(prepare) = case.workload.programs.prepare else {
            return Ok(None);
        };
        let folder = tempfile::Builder::new()
            .prefix("rsocket-bench-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir();
        let folder = Some(folder.context("cannot make a temporary folder")?);
        prepare(&self.setup(case, Transport::Tcp, &folder))?;
        Ok(folder)
    }

    /// The transports take turns, so that a drift in the machine's speed touches all alike.
    fn measure(&mut self, case: &Case, progress: &ProgressBar) -> Result<()> {
        let (name, rounds) = (case.workload.name, self.options.rounds);
        let preparing = format!("preparing {name}");
        progress.set_message(preparing.clone());
        let folder = self.prepare_folder(case).context(preparing)?;
        let transports = transports(case, self.options).into_iter();
        let mut sides: Vec<_> = transports
            .map(|transport| (self.setup(case, transport, &folder), Vec::new()))
            .collect();
        for round in 1..=rounds {
            for (setup, samples) in &mut sides {
                let step = format!(
                    "{name} on {}, round {round} of {rounds}{}",
                    setup.transport.name(),
                    case.parameters.in_brackets()
                );
                progress.set_message(step.clone());
                let sample = self.sample(case, setup, round == 1);
                samples.extend(sample.map_err(|error| error.context(step))?);
                progress.inc(1);
            }
            sides.retain(|(_, samples)| !samples.is_empty());
        }
        let mut results: Vec<_> = sides
            .iter()
            .map(|(setup, samples)| Measurement::new(case, setup.transport, samples))
            .collect();
        Measurement::compare(&mut results);
        self.report.results.extend(results);
        Ok(())
    }

    /// `None` if the transport needs RDMA, was not asked for by name, and cannot connect at all.
    fn sample(&mut self, case: &Case, setup: &Setup, is_first: bool) -> Result<Option<Sample>> {
        let (options, transport) = (self.options, setup.transport);
        let is_optional = match transport {
            Transport::Native | Transport::Librdmacm => options.transports.is_empty(),
            Transport::Direct | Transport::InPlace => {
                options.transports.is_empty() && (options.all || options.client.is_some())
            }
            Transport::Verbs => options.all,
            _ => false,
        };
        let reason = match self.missing.get(&transport) {
            Some(reason) => reason.clone(),
            None => match self.conditions.run_round(case.workload, setup.clone()) {
                Ok(sample) => return Ok(Some(sample)),
                Err(failure) if is_optional && is_first && !failure.had_connected => {
                    interruption::check()?;
                    self.conditions.servers.check_alive()?;
                    format!("{:#}", failure.error)
                }
                Err(failure) => return Err(failure.error),
            },
        };
        let skipped = Skipped {
            workload: case.workload.name,
            transport,
            reason,
        };
        if !self.report.skipped.contains(&skipped) {
            self.report.skipped.push(skipped);
        }
        Ok(None)
    }
}
