//! The server and the client of every built-in workload, which run as `rsocket bench-endpoint`.
//!
//! The workloads are generic over their socket type, and only that type knows of rsocket.

mod bare;
mod connection;
mod idle;
mod in_place;
mod latency;
mod overhead;
mod pattern;
mod ping_pong;
mod plan;
mod requests;
mod slow_readers;
mod stream;
mod verbs;

use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use self::connection::{Connection, add_providers, with_nodelay};
pub use self::plan::{CONNECTED, LISTENED, UPGRADE_WAIT_OVER};
use self::plan::{Plan, tell_parent};
use self::requests::AsyncConnection;
use crate::metric::Metric;
use crate::sample::Sample;
use crate::traffic::KernelSockets;
use crate::transport::{End, Transport};

/// One end of a built-in workload. Only `rsocket bench` starts it.
#[derive(clap::Args)]
pub struct Endpoint {
    workload: BuiltIn,
    transport: Transport,
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 30))]
    message_bytes: u32,
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    connections: u32,
    role: End,
    /// Where the server listens
    address: SocketAddr,
    #[arg(required_if_eq("role", "client"))]
    round_nanos: Option<u64>,
    upgrade_wait_nanos: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum BuiltIn {
    PingPong,
    Stream,
    Messages,
    Tokio,
    Verbs,
    Connect,
    Idle,
    SlowReaders,
    Calls,
    StartUp,
}

impl Endpoint {
    /// The name of the hidden subcommand that must lead to [`Self::run`].
    pub const COMMAND: &str = "bench-endpoint";

    /// Runs this end of the round. A client then prints its sample, as one line of JSON.
    pub fn run(&self) -> Result<()> {
        type KernelAsync = tokio::net::TcpStream;
        match self.transport {
            Transport::Unix => self.run_on::<UnixStream, KernelAsync>(),
            Transport::Bare => self.run_on::<bare::Rings, KernelAsync>(),
            Transport::Direct => self.run_on::<rsocket::Stream, rsocket::tokio::Stream>(),
            Transport::InPlace => self.run_on::<in_place::InPlace, rsocket::tokio::Stream>(),
            _ => self.run_on::<TcpStream, KernelAsync>(),
        }
    }

    fn run_on<Blocking: Connection, Async: AsyncConnection>(&self) -> Result<()> {
        match self.role {
            End::Server => self.serve::<Blocking, Async>(),
            End::Client => tell_parent(serde_json::to_string(&self.drive::<Blocking, Async>()?)?),
        }
    }

    fn serve<Blocking: Connection, Async: AsyncConnection>(&self) -> Result<()> {
        let (address, size, count) = (self.address, self.message_bytes as usize, self.connections);
        let listen = || self.listen::<Blocking>();
        match self.workload {
            BuiltIn::PingPong => {
                let accept = listen()?;
                ping_pong::serve(with_nodelay(accept()?)?, size)
            }
            BuiltIn::Stream | BuiltIn::Messages => {
                let accept = listen()?;
                stream::serve(&mut open_many(count, &accept)?, size)
            }
            BuiltIn::Connect => overhead::serve_connections(listen()?, size),
            BuiltIn::Idle => idle::serve(self.listen()?, count),
            BuiltIn::SlowReaders => slow_readers::serve(self.listen()?, count),
            BuiltIn::Calls | BuiltIn::StartUp => bail!("this workload has no server"),
            BuiltIn::Tokio => requests::runtime()?.block_on(async {
                let accept = self.announce(Async::listen(address).await)?;
                requests::serve(accept, count, size).await
            }),
            BuiltIn::Verbs => {
                let listener = self.announce(verbs::listen(address))?;
                ping_pong::serve(verbs::accept(listener, self.message_bytes)?, size)
            }
        }
    }

    fn drive<Blocking: Connection, Async: AsyncConnection>(&self) -> Result<Sample> {
        let (server, size, count) = (self.address, self.message_bytes as usize, self.connections);
        let cannot_connect = || format!("cannot connect to {server}");
        let connect = || Blocking::connect(server).with_context(cannot_connect);
        let connect_on_tcp = || Connection::connect(server).with_context(cannot_connect);
        let stream = |metric| {
            let mut sockets = open_many(count, connect)?;
            let sample = stream::drive(&mut sockets, size, metric, &self.connected()?)?;
            add_providers(sample, sockets.iter().filter_map(Blocking::usage))
        };
        match self.workload {
            BuiltIn::PingPong => {
                let mut socket = with_nodelay(connect()?)?;
                let sample = ping_pong::drive(&mut socket, size, &self.connected()?)?;
                add_providers(sample, socket.usage())
            }
            BuiltIn::Stream => stream(Metric::Throughput),
            BuiltIn::Messages => stream(Metric::MessageRate),
            BuiltIn::Connect => overhead::time_connections(connect, size, &self.connected()?),
            BuiltIn::Idle => {
                idle::EpollSet::open_all(count, connect_on_tcp)?.drive(&self.connected()?)
            }
            BuiltIn::SlowReaders => {
                let sockets = open_many(1 + count, connect_on_tcp)?;
                slow_readers::drive(sockets, size, &self.connected()?)
            }
            BuiltIn::Calls => overhead::time_calls(self.connected()?.duration),
            BuiltIn::StartUp => overhead::time_start_up(self.connected()?.duration),
            BuiltIn::Tokio => {
                let runtime = requests::runtime()?;
                let connecting = requests::Clients::<Async>::connect(server, count, size);
                let clients = runtime.block_on(connecting).with_context(cannot_connect)?;
                clients.drive(&runtime, &self.connected()?)
            }
            BuiltIn::Verbs => {
                let link =
                    verbs::connect(server, self.message_bytes).with_context(cannot_connect)?;
                let device = Some(link.device_name.clone());
                let sample = ping_pong::drive(link, size, &self.connected()?)?;
                Ok(Sample { device, ..sample })
            }
        }
    }

    /// Returns a function that accepts the next connection.
    fn listen<Socket: Connection>(&self) -> Result<impl Fn() -> Result<Socket>> {
        let accept = self.announce(Socket::listen(self.address))?;
        Ok(move || accept().context("cannot accept"))
    }

    /// Tells the parent process a new listener's port, and returns the listener.
    fn announce<T>(&self, listening: Result<(T, u16), impl Into<anyhow::Error>>) -> Result<T> {
        let cannot_listen = || format!("cannot listen on {}", self.address.ip());
        let (listener, port) = listening.map_err(Into::into).with_context(cannot_listen)?;
        tell_parent(format_args!("{LISTENED} {port}"))?;
        Ok(listener)
    }

    /// Tells the parent process that the client has connected, and returns the plan of its round.
    fn connected(&self) -> Result<Plan> {
        let tcp = KernelSockets::to_port(self.address.port())?;
        tell_parent(CONNECTED)?;
        Ok(Plan {
            duration: Duration::from_nanos(self.round_nanos.unwrap_or_default()),
            upgrade_wait: self.upgrade_wait_nanos.map(Duration::from_nanos),
            tcp,
        })
    }
}

fn open_many<Socket>(count: u32, open: impl Fn() -> Result<Socket>) -> Result<Vec<Socket>> {
    (0..count).map(|_| open()).collect()
}
