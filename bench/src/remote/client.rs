//! The client half's end of the control connection: it asks `rsocket bench --server`, on the other
//! host, to start and stop each round's server.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::protocol::{Channel, Reply, Request, RoundRequest, ServerHost, VERSION};
use crate::round::{GRACE_PERIOD, ServerControl, ServerExit};
use crate::workload::Setup;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const OUT_OF_TURN: &str = "the server half answered out of turn";

pub struct RemoteServers {
    pub address: SocketAddr,
    pub is_this_host: bool,
    pub host: ServerHost,
    /// The control connection, or the reason that it was lost.
    channel: Result<Channel, String>,
}

impl RemoteServers {
    pub fn connect(host: &str, port: u16) -> Result<Self> {
        let mut channel = Channel::new(connect_to_any_address(host, port)?)?;
        let [own, address] = channel.addresses()?;
        let not_free = || format!("{address} is not a server half that is free for this client");
        let greeting = exchange(&mut channel, &Request::Hello { version: VERSION });
        let Reply::Welcome(host) = greeting.with_context(not_free)? else {
            bail!(OUT_OF_TURN);
        };
        Ok(Self {
            address,
            is_this_host: own.ip() == address.ip() || address.ip().is_loopback(),
            host,
            channel: Ok(channel),
        })
    }

    fn ask(&mut self, request: &Request) -> Result<Reply> {
        let channel = self.channel.as_mut().map_err(|lost| anyhow!("{lost}"))?;
        match exchange(channel, request) {
            Ok(Reply::Failed { reason }) => bail!(reason),
            Ok(reply) => Ok(reply),
            Err(error) => {
                let lost = format!("the server half at {}: {error:#}", self.address);
                self.channel = Err(lost.clone());
                bail!(lost)
            }
        }
    }
}

fn connect_to_any_address(host: &str, port: u16) -> Result<TcpStream> {
    let bare = host.trim_start_matches('[').trim_end_matches(']');
    let addresses = (bare, port).to_socket_addrs();
    let addresses = addresses.with_context(|| format!("cannot find the host {host:?}"))?;
    let hint = "is `rsocket bench --server` running there?";
    let mut failure = anyhow!("{host:?} has no address");
    for address in addresses {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = anyhow!("cannot connect to {address}: {error}; {hint}"),
        }
    }
    Err(failure)
}

fn exchange(channel: &mut Channel, request: &Request) -> Result<Reply> {
    channel.send(request)?;
    match channel.receive(GRACE_PERIOD)?.context("it hung up")? {
        Reply::Refused { reason } => bail!("it refused: {reason}"),
        reply => Ok(reply),
    }
}

impl ServerControl for RemoteServers {
    fn start(&mut self, setup: &Setup) -> Result<u16> {
        let request = Request::Start(RoundRequest {
            workload: setup.workload.name.to_owned(),
            transport: setup.transport,
            parameters: setup.parameters,
            round_ms: setup.duration.as_millis() as u64,
            upgrade_wait_ms: setup.upgrade_wait.unwrap_or_default().as_millis() as u64,
        });
        match self.ask(&request)? {
            Reply::Listening { port } => Ok(port),
            _ => bail!(OUT_OF_TURN),
        }
    }

    fn restart_cpu_time(&mut self) -> Result<()> {
        match self.ask(&Request::RestartCpuTime)? {
            Reply::Restarted => Ok(()),
            _ => bail!(OUT_OF_TURN),
        }
    }

    fn stop(&mut self, client_failed: bool) -> Result<ServerExit> {
        match self.ask(&Request::Stop { client_failed })? {
            Reply::Stopped(stopped) => Ok(stopped),
            _ => bail!(OUT_OF_TURN),
        }
    }

    fn check_alive(&self) -> Result<()> {
        self.channel.as_ref().map_err(|lost| anyhow!("{lost}"))?;
        Ok(())
    }
}
