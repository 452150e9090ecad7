//! The ordinary sockets program that the built-in workloads run. It knows nothing of rsocket.

mod pattern;
pub mod ping_pong;
pub mod stream;

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::options::parse_seconds;
use crate::{sys, traffic};

/// An untimed warm-up of a tenth of the round's length comes first.
const WARM_UP_DIVISOR: u32 = 10;

/// One end of a built-in workload. Only `rsocket bench` starts it.
#[derive(clap::Args)]
pub struct Endpoint {
    exchange: Exchange,
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 30))]
    message_bytes: u32,
    #[command(subcommand)]
    role: Role,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Exchange {
    PingPong,
    Stream,
}

#[derive(clap::Subcommand)]
enum Role {
    Server,
    Client {
        server: SocketAddr,
        #[arg(value_parser = parse_seconds)]
        duration: Duration,
    },
}

/// What a client prints. The counts include the warm-up; the timing does not.
#[derive(Serialize, Deserialize)]
pub struct Tally<Timing> {
    pub timing: Timing,
    pub messages: u64,
    pub payload_bytes: u64,
    pub tcp_bytes: u64,
}

impl Endpoint {
    /// The hidden subcommand that must lead to [`Self::run`].
    pub const COMMAND: &str = "bench-endpoint";

    pub fn run(&self) -> Result<()> {
        let size = self.message_bytes as usize;
        match self.role {
            Role::Server => {
                let (socket, _) = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.accept()?;
                match self.exchange {
                    Exchange::PingPong => ping_pong::serve(socket, size),
                    Exchange::Stream => stream::serve(socket, size),
                }
            }
            Role::Client { server, duration } => {
                let socket = TcpStream::connect(server)
                    .with_context(|| format!("cannot connect to {server}"))?;
                match self.exchange {
                    Exchange::PingPong => print(&ping_pong::drive(socket, size, duration)?),
                    Exchange::Stream => print(&stream::drive(socket, size, duration)?),
                }
            }
        }
    }
}

fn print(tally: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(tally)?)?)
}

fn bytes_on_tcp(socket: &TcpStream) -> Result<u64> {
    let info = sys::tcp_info(socket).context("cannot read TCP_INFO")?;
    traffic::bytes_in_tcp_info(&info).context("this kernel's TCP_INFO has no byte counts")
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
    use super::*;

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
