//! Runs the whole comparison: every case, with its transports taking turns in each round.

use std::collections::BTreeMap;
use std::fs;
use std::fs::Permissions;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::fs::{Access, access};
use tempfile::TempDir;

use crate::environment::{Environment, Machine, NO_LIBRDMACM, PreloadLists};
use crate::measurement::Measurement;
use crate::options::Options;
use crate::remote::client::RemoteServers;
use crate::report::{Report, Skipped};
use crate::round::{LocalServers, RoundRunner, ServerControl};
use crate::sample::Sample;
use crate::selection::{self, transports};
use crate::transport::Transport;
use crate::workload::{Case, Setup};
use crate::{interruption, plot, sys, table};

struct Run<'a> {
    options: &'a Options,
    runner: RoundRunner,
    /// The servers' address. Each round chooses its own port.
    address: SocketAddr,
    report: Report,
    /// Why a transport cannot run, where that is known beforehand.
    missing: BTreeMap<Transport, String>,
}

/// Runs the comparison. Children die with the calling thread, so call it from the main one.
/// `show` gets the table or the JSON, and the warnings, even if a later case or `--save` failed.
pub fn compare(
    options: &Options,
    preload: &PreloadLists,
    show: fn(&str, &[String]) -> Result<()>,
) -> Result<()> {
    let mut warnings = Vec::new();
    let cases = selection::cases(options, &mut warnings)?;
    if let Some(folder) = &options.save {
        prepare_save_folder(folder)?;
    }
    let mut run = Run::prepare(options, preload, &cases)?;
    sys::prepare_for_children();
    interruption::install_handlers();

    let turns = cases.iter().flat_map(|case| transports(case, options));
    // The bar draws only on a terminal, and only between rounds.
    let progress = ProgressBar::new(turns.count() as u64 * u64::from(options.rounds))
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
        let can_go_on = interruption::check().and_then(|()| run.runner.servers.check_alive());
        if !options.all || can_go_on.is_err() {
            break;
        }
    }
    if run.report.results.is_empty() {
        std::mem::replace(&mut outcome, Ok(()))?;
    }

    warnings.extend(run.report.warnings());
    if run.report.ends_share_a_cpu() && !options.one_core {
        warnings.push("only one CPU is available, so both ends shared it".to_owned());
    }
    let text = match options.json {
        true => run.report.to_json()?,
        false => table::render(&run.report),
    };
    let save = |folder| save(folder, &run.report);
    let saved = options.save.as_deref().map_or(Ok(()), save);
    // Clears the bar, and frees any server half, before printing can block.
    drop((progress, run));
    show(&text, &warnings).and(outcome).and(saved)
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
        if environment.librdmacm.is_none() {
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
        let (address, servers): (SocketAddr, Box<dyn ServerControl>) = match &options.client {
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
            runner: RoundRunner {
                servers,
                environment,
                machine,
                has_connected: false,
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
            workload: case.workload,
            address: self.address,
            transport,
            parameters: case.parameters,
            duration: self.options.duration,
            // Through a NIC, an upgrade runs in the background and may take long.
            upgrade_wait: self.options.leaves_loopback().then_some(wait),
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
        let mut series: Vec<_> = transports
            .map(|transport| (self.setup(case, transport, &folder), Vec::new()))
            .collect();
        for round in 1..=rounds {
            for (setup, samples) in &mut series {
                let step = format!(
                    "{name} on {}, round {round} of {rounds}{}",
                    setup.transport.name(),
                    case.parameters.in_brackets()
                );
                progress.set_message(step.clone());
                let sample = self.run_or_skip(setup, round == 1).context(step)?;
                samples.extend(sample);
                progress.inc(1);
            }
            series.retain(|(_, samples)| !samples.is_empty());
        }
        let mut results: Vec<_> = series
            .iter()
            .map(|(setup, samples)| Measurement::new(case, setup.transport, samples))
            .collect();
        Measurement::add_gains(&mut results);
        self.report.results.extend(results);
        Ok(())
    }

    /// Runs one round. Records the transport as skipped, and returns `None`, if it is missing, or
    /// if it needs RDMA, was not asked for by name and cannot connect in the first round.
    fn run_or_skip(&mut self, setup: &Setup, is_first: bool) -> Result<Option<Sample>> {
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
            None => match self.runner.run(setup) {
                Ok(sample) => return Ok(Some(sample)),
                Err(error) if is_optional && is_first && !self.runner.has_connected => {
                    interruption::check()?;
                    self.runner.servers.check_alive()?;
                    format!("{error:#}")
                }
                Err(error) => return Err(error),
            },
        };
        let skipped = Skipped {
            workload: setup.workload.name,
            transport,
            reason,
        };
        if !self.report.skipped.contains(&skipped) {
            self.report.skipped.push(skipped);
        }
        Ok(None)
    }
}

/// Makes the folder for `--save` before the run, and fails if it is not writable or already holds files.
fn prepare_save_folder(folder: &Path) -> Result<()> {
    let cannot = || format!("cannot save to {}", folder.display());
    fs::create_dir_all(folder).with_context(cannot)?;
    access(folder, Access::WRITE_OK).with_context(cannot)?;
    let is_empty = fs::read_dir(folder).with_context(cannot)?.next().is_none();
    ensure!(is_empty, "{}: the folder is not empty", cannot());
    Ok(())
}

/// Writes the table, the JSON and the plots into one folder.
fn save(folder: &Path, report: &Report) -> Result<()> {
    let write = |name: &str, contents: String| {
        let path = folder.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    };
    write("results.json", report.to_json()?)?;
    write("results.txt", table::render(report))?;
    for group in report.results.chunk_by(|a, b| a.workload == b.workload) {
        write(&format!("{}.svg", group[0].workload), plot::render(group)?)?;
    }
    Ok(())
}
