//! The server end of each round, which runs on this host or under the server half on another.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::endpoint::LISTENED;
use crate::environment::Environment;
use crate::listener::{self, START_LIMIT};
use crate::process::Process;
use crate::transport::End;
use crate::workload::{Setup, Workload};

/// Runs one server at a time.
pub trait Servers {
    /// Returns the server's port, once it listens.
    fn start(&mut self, workload: &Workload, setup: &Setup) -> Result<u16>;
    /// Leaves what the server has used so far out of its processor time.
    fn restart_cpu_time(&mut self) -> Result<()>;
    fn stop(&mut self, client_failed: bool) -> Result<Stopped>;
    /// Fails if no further server can be started, on any transport.
    fn check_alive(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Stopped {
    pub cpu_ns: u64,
    /// The end of its standard error, quoted.
    pub complaints: String,
}

pub struct LocalServers {
    environment: Environment,
    cpu: usize,
    running: Option<Process>,
}

const NO_ROUND: &str = "no round is running";

impl LocalServers {
    pub fn new(environment: Environment, cpu: usize) -> Self {
        Self {
            environment,
            cpu,
            running: None,
        }
    }
}

impl Servers for LocalServers {
    fn start(&mut self, workload: &Workload, setup: &Setup) -> Result<u16> {
        self.running = None;
        let programs = workload.programs_for(setup.transport);
        let recipe = programs.server.context("the workload has no server")?;
        let mut setup = setup.clone();
        setup.address.set_port(match programs.are_built_in() {
            true => 0,
            false => listener::free_port()?,
        });
        let mut command = (recipe.command)(&setup);
        self.environment
            .apply(setup.transport.at(End::Server), &mut command)?;
        let mut server = Process::spawn("server", command, self.cpu, recipe.stop)?;
        let port = if !programs.are_built_in() {
            listener::await_port(&mut server, recipe.ready)?
        } else {
            let port = server.await_word(LISTENED, START_LIMIT)?;
            port.parse().context("the server announced no port")?
        };
        self.running = Some(server);
        Ok(port)
    }

    fn restart_cpu_time(&mut self) -> Result<()> {
        self.running.as_mut().context(NO_ROUND)?.restart_cpu_time()
    }

    fn stop(&mut self, client_failed: bool) -> Result<Stopped> {
        let mut server = self.running.take().context(NO_ROUND)?;
        if client_failed {
            // A server that fails closes its socket first, and says why only afterwards.
            server.ends_within(Duration::from_secs(2))?;
        }
        ensure!(
            !server.has_logged("cannot be preloaded"),
            "the server ran without the library, which its user must be able to read{}",
            server.last_complaints()
        );
        let complaints = server.last_complaints();
        Ok(Stopped {
            cpu_ns: server.cpu_time().as_nanos() as u64,
            complaints,
        })
    }
}
