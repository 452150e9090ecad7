//! Starts and stops each round's server. [`LocalServers`] does so on this host, and
//! `remote::client` asks another host to.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::endpoint::LISTENED;
use crate::environment::Environment;
use crate::process::PinnedChild;
use crate::transport::End;
use crate::workload::Setup;
use crate::workload::external::{self, START_TIMEOUT};

/// Runs one server at a time.
pub trait ServerControl {
    /// Returns the server's port, once it listens.
    fn start(&mut self, setup: &Setup) -> Result<u16>;
    /// Leaves what the server has used so far out of its CPU time.
    fn restart_cpu_time(&mut self) -> Result<()>;
    fn stop(&mut self, client_failed: bool) -> Result<ServerExit>;
    /// Fails if no further server can be started, on any transport.
    fn check_alive(&self) -> Result<()> {
        Ok(())
    }
}

/// What a stopped server used and logged.
#[derive(Serialize, Deserialize)]
pub struct ServerExit {
    pub cpu_ns: u64,
    /// The end of the server's standard error, quoted.
    #[serde(rename = "complaints")]
    pub stderr: String,
}

pub struct LocalServers {
    environment: Environment,
    cpu: usize,
    running: Option<PinnedChild>,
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

impl ServerControl for LocalServers {
    fn start(&mut self, setup: &Setup) -> Result<u16> {
        self.running = None;
        let programs = setup.programs();
        let recipe = programs.server.context("the workload has no server")?;
        let setup = setup.on_port(match programs.are_built_in() {
            true => 0,
            false => external::free_port()?,
        });
        let mut command = (recipe.command)(&setup);
        let transport = setup.transport.at(End::Server);
        self.environment.apply(transport, &mut command)?;
        let mut server = PinnedChild::spawn("server", command, self.cpu, recipe.stop)?;
        let port = if !programs.are_built_in() {
            external::wait_for_port(&mut server, recipe.ready)?
        } else {
            let port = server.wait_for_line(LISTENED, START_TIMEOUT)?;
            port.parse().context("the server announced no port")?
        };
        self.running = Some(server);
        Ok(port)
    }

    fn restart_cpu_time(&mut self) -> Result<()> {
        self.running.as_mut().context(NO_ROUND)?.restart_cpu_time()
    }

    fn stop(&mut self, client_failed: bool) -> Result<ServerExit> {
        let mut server = self.running.take().context(NO_ROUND)?;
        if client_failed {
            // A server that fails closes its socket first, and says why only afterwards.
            server.ends_within(Duration::from_secs(2))?;
        }
        ensure!(
            !server.has_logged("cannot be preloaded"),
            "the server ran without the library, which its user must be able to read{}",
            server.stop_and_quote_stderr()
        );
        let stderr = server.stop_and_quote_stderr();
        Ok(ServerExit {
            cpu_ns: server.cpu_time().as_nanos() as u64,
            stderr,
        })
    }
}
