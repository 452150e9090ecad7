//! The `pgbench` workload: read-only queries against a PostgreSQL cluster that is made for the run.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Signal, geteuid};
use rustix::rand::{GetRandomFlags, getrandom};

use super::definition::{Programs, Server, Setup, Workload};
use super::external::{Executable, free_port, number_after, wait_for_port, whole_seconds};
use crate::environment::Machine;
use crate::metric::Metric;
use crate::process::PinnedChild;
use crate::sample::{Sample, Work};
use crate::transport::Transport::{ClientOnly, Rsocket, ServerOnly, Tcp, Unix};

const INITDB: Executable = Executable("initdb", "postgresql");
const POSTGRES: Executable = Executable("postgres", "postgresql");
const PGBENCH: Executable = Executable("pgbench", "postgresql");

const SERVER: Server = Server {
    command: server,
    ready: Some("ready to accept connections"),
    // PostgreSQL's fast shutdown reaps its children, so that their CPU time is counted.
    stop: Signal::INT,
};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65_534;
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
/// Neither program counts bytes. The shortest query is 58 bytes, and the shortest reply 66.
const LEAST_BYTES_PER_QUERY: u64 = 124;

pub static WORKLOAD: Workload = Workload {
    // PostgreSQL accepts 100 connections by default.
    connections: Some(1..=90),
    transports: &[Tcp, Rsocket, Unix, ClientOnly, ServerOnly],
    ..Workload::new("pgbench", "pgbench -S", PROGRAMS)
};

const PROGRAMS: Programs = Programs {
    needs: &[INITDB, POSTGRES, PGBENCH],
    prepare: Some(create_cluster),
    server: Some(SERVER),
    client: |setup| {
        let (clients, seconds) = (setup.parameters.connections, whole_seconds(setup.duration));
        pgbench(setup, &format!("-S -n -c {clients} -T {seconds}"))
    },
    parse_output: |output, _| parse_output(output),
};

/// The cluster gets a password, or any local user could run commands through the server.
fn create_cluster(setup: &Setup) -> Result<()> {
    let mut secret = [0; 16];
    getrandom(&mut secret, GetRandomFlags::empty())?;
    let password = format!("{:x}", u128::from_ne_bytes(secret));
    fs::write(setup.folder.join("password"), password)?;
    if geteuid().is_root() {
        for path in [setup.folder.join("password"), setup.folder.clone()] {
            std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).context(
                "PostgreSQL does not run as root, and its folder cannot go to another user",
            )?;
        }
    }
    let cpu = Machine::inspect()?.server_cpu;
    let run = |role, it| PinnedChild::spawn(role, it, cpu, Signal::KILL)?.finish(STEP_TIMEOUT);
    let initdb = INITDB.command("-D data -U bench -A scram-sha-256 --pwfile password --no-sync");
    run("initdb command", as_owner(initdb, setup))?;

    let setup = setup.on_port(free_port()?);
    let mut postgres = PinnedChild::spawn("server", server(&setup), cpu, SERVER.stop)?;
    wait_for_port(&mut postgres, SERVER.ready)?;
    run("pgbench -i command", pgbench(&setup, "-i -q")).map(drop)
}

fn as_owner(mut command: Command, setup: &Setup) -> Command {
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(&setup.folder);
    command
}

fn server(setup: &Setup) -> Command {
    let port = setup.address.port();
    let mut command = POSTGRES.command(&format!("-D data -F -h 127.0.0.1 -p {port} -k"));
    command.arg(&setup.folder);
    as_owner(command, setup)
}

fn pgbench(setup: &Setup, flags: &str) -> Command {
    let port = setup.address.port();
    let mut command = PGBENCH.command(&format!("{flags} -U bench -p {port} -h"));
    match setup.transport {
        Unix => command.arg(&setup.folder),
        _ => command.arg("127.0.0.1"),
    };
    // If the file cannot be read, pgbench says that the password is wrong.
    let password = fs::read_to_string(setup.folder.join("password")).unwrap_or_default();
    command.arg("postgres").env("PGPASSWORD", password);
    command
}

fn parse_output(output: &str) -> Result<Sample> {
    let queries: u64 = number_after(output, "transactions actually processed:")?;
    let figures = vec![(Metric::RequestRate, number_after(output, "tps =")?)];
    let bytes = queries * LEAST_BYTES_PER_QUERY;
    Ok(Sample::new(figures, Work::Requests(queries), Some(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_and_the_rate_are_read() {
        let output = "number of transactions actually processed: 100\n\
                      tps = 99.5 (without initial connection time)\n";
        let figures = vec![(Metric::RequestRate, 99.5)];
        let expected = Sample::new(figures, Work::Requests(100), Some(12_400));
        assert_eq!(parse_output(output).unwrap(), expected);
    }
}
