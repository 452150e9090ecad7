//! The program that the built-in workloads run. Only the type of its sockets knows of rsocket.

mod account;
mod async_connection;
mod bare;
mod connect;
mod connection;
mod idle;
mod in_place;
mod overhead;
mod pattern;
pub mod ping_pong;
pub mod requests;
mod settle;
mod slow_readers;
pub mod stream;
mod unix;
mod verbs;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use self::async_connection::AsyncConnection;
use self::connection::Connection;
use self::requests::Clients;
use self::settle::Plan;
use crate::metric::Metric;
use crate::options::parse_seconds;
use crate::traffic::TcpLane;

/// The server's first line, with its port. Listeners on RDMA are in no table of `/proc`.
pub const LISTENED: &str = "listened";
/// The client's first line.
pub const CONNECTED: &str = "connected";
/// The client's second line, if it was told to settle.
pub const SETTLED: &str = "settled";

/// An untimed warm-up of a tenth of the round's length comes first.
const WARM_UP_DIVISOR: u32 = 10;

/// One end of a built-in workload. Only `rsocket bench` starts it.
#[derive(clap::Args)]
pub struct Endpoint {
    exchange: Exchange,
    sockets: Sockets,
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 30))]
    message_bytes: u32,
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    connections: u32,
    #[command(subcommand)]
    role: Role,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Exchange {
    PingPong,
    Stream,
    Tokio,
    Verbs,
    Connect,
    Idle,
    SlowReaders,
    Calls,
    StartUp,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sockets {
    Tcp,
    Unix,
    Direct,
    InPlace,
    Bare,
}

#[derive(clap::Subcommand)]
enum Role {
    Server {
        address: SocketAddr,
    },
    Client {
        server: SocketAddr,
        #[arg(value_parser = parse_seconds)]
        duration: Duration,
        settle_milliseconds: Option<u64>,
    },
}

/// What a client prints. The counts include the warm-up but not the settling; the timing has neither.
#[derive(Serialize, Deserialize)]
pub struct Tally<Timing> {
    pub timing: Timing,
    pub messages: u64,
    pub payload_bytes: u64,
    pub tcp_bytes: u64,
    pub device: Option<String>,
    #[serde(default)]
    pub providers: BTreeSet<String>,
}

impl<Timing> Tally<Timing> {
    fn carried_by<Socket: Connection>(self, sockets: &[Socket]) -> Result<Self> {
        let accounts = sockets.iter().filter_map(Socket::account);
        let providers = account::providers(accounts, self.payload_bytes)?;
        Ok(Self { providers, ..self })
    }
}

/// What a client prints that works its figures out itself.
#[derive(Default, Serialize, Deserialize)]
pub struct Readings {
    pub figures: Vec<(Metric, f64)>,
    /// With the warm-up.
    pub requests: Option<u64>,
    pub payload_bytes: Option<u64>,
    pub tcp_bytes: Option<u64>,
}

impl Endpoint {
    /// The hidden subcommand that must lead to [`Self::run`].
    pub const COMMAND: &str = "bench-endpoint";

    pub fn run(&self) -> Result<()> {
        type KernelAsync = tokio::net::TcpStream;
        match self.sockets {
            Sockets::Tcp => self.run_on::<TcpStream, KernelAsync>(),
            Sockets::Unix => self.run_on::<UnixStream, KernelAsync>(),
            Sockets::Bare => self.run_on::<bare::Rings, KernelAsync>(),
            Sockets::Direct => self.run_on::<rsocket::Stream, rsocket::tokio::Stream>(),
            Sockets::InPlace => self.run_on::<in_place::InPlace, rsocket::tokio::Stream>(),
        }
    }

    fn run_on<Blocking: Connection, Async: AsyncConnection>(&self) -> Result<()> {
        match self.role {
            Role::Server { address } => self.serve::<Blocking, Async>(address),
            Role::Client {
                server,
                duration,
                settle_milliseconds,
            } => self.drive::<Blocking, Async>(
                server,
                duration,
                settle_milliseconds.map(Duration::from_millis),
            ),
        }
    }

    fn serve<Blocking: Connection, Async: AsyncConnection>(
        &self,
        address: SocketAddr,
    ) -> Result<()> {
        let size = self.message_bytes as usize;
        let listen = || announce(Blocking::listen(address), address);
        let accept = |listener: &_| Blocking::accept(listener).context("cannot accept");
        match self.exchange {
            Exchange::PingPong => ping_pong::serve(without_delay(accept(&listen()?)?)?, size),
            Exchange::Stream => {
                let listener = listen()?;
                let sockets = (0..self.connections).map(|_| accept(&listener));
                stream::serve(&mut sockets.collect::<Result<Vec<_>>>()?, size)
            }
            Exchange::Connect => connect::serve::<Blocking>(&listen()?, size),
            Exchange::Idle => {
                let listener = announce(TcpStream::listen(address), address)?;
                idle::serve(&listener, self.connections)
            }
            Exchange::SlowReaders => {
                let listener = announce(TcpStream::listen(address), address)?;
                slow_readers::serve(&listener, self.connections)
            }
            Exchange::Calls | Exchange::StartUp => bail!("this exchange has no server"),
            Exchange::Tokio => requests::runtime()?.block_on(async {
                let listener = announce(Async::listen(address).await, address)?;
                requests::serve::<Async>(listener, self.connections, size).await
            }),
            Exchange::Verbs => {
                let listener = announce(verbs::listen(address), address)?;
                ping_pong::serve(verbs::accept(listener, self.message_bytes)?, size)
            }
        }
    }

    fn drive<Blocking: Connection, Async: AsyncConnection>(
        &self,
        server: SocketAddr,
        duration: Duration,
        settle: Option<Duration>,
    ) -> Result<()> {
        let size = self.message_bytes as usize;
        let cannot_connect = || format!("cannot connect to {server}");
        let connected = || -> Result<Plan> {
            let lane = TcpLane::to_port(server.port())?;
            say(CONNECTED)?;
            Ok(Plan {
                duration,
                settle,
                lane,
            })
        };
        let connect = || Blocking::connect(server).with_context(cannot_connect);
        match self.exchange {
            Exchange::PingPong => {
                let mut socket = without_delay(connect()?)?;
                print(&ping_pong::drive(&mut socket, size, &connected()?)?.carried_by(&[socket])?)
            }
            Exchange::Stream => {
                let sockets = (0..self.connections).map(|_| connect());
                let mut sockets = sockets.collect::<Result<Vec<_>>>()?;
                print(&stream::drive(&mut sockets, size, &connected()?)?.carried_by(&sockets)?)
            }
            Exchange::Connect => print(&connect::drive(connect, size, connected()?.duration)?),
            Exchange::Idle => {
                let crowd = idle::Crowd::connect(server, self.connections);
                print(&crowd.with_context(cannot_connect)?.drive(&connected()?)?)
            }
            Exchange::SlowReaders => {
                let clients = slow_readers::Clients::connect(server, self.connections, size);
                print(&clients.with_context(cannot_connect)?.drive(&connected()?)?)
            }
            Exchange::Calls => print(&overhead::time_calls(connected()?.duration)?),
            Exchange::StartUp => print(&overhead::time_start_up(connected()?.duration)?),
            Exchange::Tokio => {
                let runtime = requests::runtime()?;
                let connecting = Clients::<Async>::connect(server, self.connections, size);
                let clients = runtime.block_on(connecting).with_context(cannot_connect)?;
                print(&clients.drive(&runtime, &connected()?)?)
            }
            Exchange::Verbs => {
                let link =
                    verbs::connect(server, self.message_bytes).with_context(cannot_connect)?;
                let device = Some(link.device_name());
                let tally = ping_pong::drive(link, size, &connected()?)?;
                print(&Tally { device, ..tally })
            }
        }
    }
}

/// Tells our parent a new listener's port.
fn announce<Listener>(
    listening: Result<(Listener, u16), impl Into<anyhow::Error>>,
    address: SocketAddr,
) -> Result<Listener> {
    let listening = listening.map_err(Into::into);
    let (listener, port) =
        listening.with_context(|| format!("cannot listen on {}", address.ip()))?;
    say(format_args!("{LISTENED} {port}"))?;
    Ok(listener)
}

fn without_delay<Socket: Connection>(socket: Socket) -> Result<Socket> {
    socket
        .send_without_delay()
        .context("cannot set TCP_NODELAY")?;
    Ok(socket)
}

fn say(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn print(tally: &impl Serialize) -> Result<()> {
    say(serde_json::to_string(tally)?)
}

/// Fills `message`, or returns false if the stream ends where it would begin.
fn read_message(socket: &mut impl Read, message: &mut [u8]) -> Result<bool> {
    let first = socket.read(message).context("cannot receive")?;
    if first > 0 {
        let rest = socket.read_exact(&mut message[first..]);
        rest.context("cannot receive the rest of a message")?;
    }
    Ok(first > 0)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    pub fn brief_plan(client: &TcpStream) -> Plan {
        Plan {
            duration: Duration::from_millis(10),
            settle: None,
            lane: TcpLane::to_port(client.peer_addr().unwrap().port()).unwrap(),
        }
    }

    /// A connected client and server, whose reads cannot hang a test.
    pub fn socket_pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        for end in [&client, &server] {
            end.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        }
        (client, server)
    }

    #[test]
    fn a_stream_may_end_between_messages_only() {
        let mut message = [0; 4];
        let mut pieces = b"ab".chain(&b"cde"[..]);
        assert!(read_message(&mut pieces, &mut message).unwrap());
        assert_eq!(&message, b"abcd");
        assert!(read_message(&mut pieces, &mut message).is_err());
        assert!(!read_message(&mut pieces, &mut message).unwrap());
    }
}
