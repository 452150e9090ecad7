//! The doctor's test program: an ordinary TCP echo that runs under the library. It goes on until
//! the connection has left TCP, and then each end reads its own status and sends it to the other.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::output::{self, escape};
use crate::ss::snapshot::Snapshot;

pub const PORT: u16 = 18531;
/// The limit on any one step. An emulated host takes seconds to find its peer.
pub const TIMEOUT: Duration = Duration::from_secs(20);

const GREETING: &[u8; 17] = b"rsocket doctor 1\n";
const ECHO: u8 = b'e';
const STATUS: u8 = b's';
const END: u8 = b'.';
const SMALL: usize = 64;
const LARGE: usize = 64 << 10;
/// Small round trips between two status checks, enough to make a connection count as busy.
const BATCH: usize = 64;
/// Large round trips that follow, to prove that the data takes the rings.
const PROOF: usize = 16;
pub const PROOF_BYTES: u64 = (PROOF * LARGE) as u64;
/// Codes of the reasons for staying on TCP that the next batch may clear.
const TRANSIENT: [&str; 3] = ["not-busy", "no-answer", "input-on-tcp"];

#[derive(clap::Args)]
pub struct Probe {
    role: Role,
    address: SocketAddr,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    Client,
    Server,
    Both,
}

#[derive(Default, Serialize, Deserialize)]
pub struct EndStatus {
    pub provider: Option<String>,
    /// The code and the text of the reason for being on TCP.
    pub cause: Option<(String, String)>,
    /// The bytes sent and received through the rings.
    on_ring: [u64; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// This end's status, then the peer's.
    pub ends: [EndStatus; 2],
    pub has_left_tcp: bool,
}

impl Probe {
    pub const COMMAND: &str = "doctor-probe";

    pub fn run(&self) -> Result<()> {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        let outcome = self.exchange().map_err(|error| format!("{error:#}"));
        output::print(serde_json::to_string(&outcome)?)
    }

    fn exchange(&self) -> Result<Outcome> {
        let connect = |address| {
            let stream = TcpStream::connect_timeout(&address, TIMEOUT).context("cannot connect")?;
            Session::new(stream)?.run_client()
        };
        if let Role::Client = self.role {
            return connect(self.address);
        }
        let cannot_listen = || format!("cannot listen on {}", self.address);
        let listener = TcpListener::bind(self.address).with_context(cannot_listen)?;
        let address = listener.local_addr()?;
        let serve = move || Session::new(listener.accept()?.0)?.run_server();
        if let Role::Both = self.role {
            std::thread::spawn(serve);
            return connect(address);
        }
        output::print_error(format_args!("waiting on {address}"));
        let command = format_args!("rsocket doctor THIS_HOST:{}", address.port());
        output::print_error(format_args!("run `{command}` on the other host"));
        serve()
    }
}

/// A connection between two probes. A message is a type byte, a 32-bit length and a body.
struct Session(BufReader<TcpStream>);

impl Session {
    fn new(mut stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.write_all(GREETING)?;
        let mut greeting = [0; GREETING.len()];
        let is_doctor = stream.read_exact(&mut greeting).is_ok() && greeting == *GREETING;
        let complaint = "the other end is not an rsocket doctor of this release";
        ensure!(is_doctor, complaint);
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        let len = (body.len() as u32).to_be_bytes();
        let message = [&[kind], &len[..], body].concat();
        self.0.get_mut().write_all(&message)
    }

    fn receive(&mut self) -> Result<(u8, Vec<u8>)> {
        ensure!(!self.0.fill_buf()?.is_empty(), "the other end has gone");
        let mut header = [0; 5];
        self.0.read_exact(&mut header)?;
        let [kind, len @ ..] = header;
        let len = u32::from_be_bytes(len) as usize;
        ensure!(len <= LARGE, "the other end sent a message of {len} bytes");
        let mut body = vec![0; len];
        self.0.read_exact(&mut body)?;
        Ok((kind, body))
    }

    fn echo(&mut self, times: usize, len: usize) -> Result<()> {
        for time in 0..times {
            let message: Vec<_> = (0..len).map(|at| ((at + time) % 251) as u8).collect();
            self.send(ECHO, &message)?;
            let is_intact = self.receive()? == (ECHO, message);
            ensure!(is_intact, "the data came back changed");
        }
        Ok(())
    }

    fn own_status(&self) -> Result<EndStatus> {
        let inode = rustix::fs::fstat(self.0.get_ref())?.st_ino;
        let mut sockets = Snapshot::of([std::process::id()]).sockets.into_iter();
        let socket = sockets.find(|socket| socket.inode == inode);
        let socket = socket.context("the library did not load, or /proc does not show it")?;
        let counts = socket.counts.unwrap_or_default();
        Ok(EndStatus {
            provider: socket.provider,
            cause: socket.cause.map(|cause| (cause.code, cause.text)),
            on_ring: [counts.ring_sent, counts.ring_received],
        })
    }

    fn exchange_status(&mut self) -> Result<[EndStatus; 2]> {
        let ours = self.own_status()?;
        self.send(STATUS, &serde_json::to_vec(&ours)?)?;
        Ok([ours, EndStatus::parse(&self.receive()?.1)?])
    }

    fn run_client(mut self) -> Result<Outcome> {
        let start = Instant::now();
        let before = loop {
            self.echo(BATCH, SMALL)?;
            let ends = self.exchange_status()?;
            let mut causes = ends.iter().filter_map(|end| end.cause.as_ref());
            let is_final = causes.clone().next().is_none()
                || causes.any(|(code, _)| !TRANSIENT.contains(&code.as_str()));
            if is_final || start.elapsed() > TIMEOUT {
                break ends[0].on_ring;
            }
        };
        self.echo(PROOF, LARGE)?;
        let ends = self.exchange_status()?;
        let has_left_tcp = ends[0].has_carried_proof_since(before);
        self.send(END, &[has_left_tcp.into()])?;
        Ok(Outcome { ends, has_left_tcp })
    }

    fn run_server(mut self) -> Result<Outcome> {
        let (start, mut ends) = (Instant::now(), [EndStatus::default(), EndStatus::default()]);
        while start.elapsed() < 4 * TIMEOUT {
            match self.receive()? {
                (ECHO, message) => self.send(ECHO, &message)?,
                (STATUS, theirs) => {
                    ends = [self.own_status()?, EndStatus::parse(&theirs)?];
                    self.send(STATUS, &serde_json::to_vec(&ends[0])?)?;
                }
                (_, verdict) => {
                    let has_left_tcp = verdict == [1] && ends[0].has_carried_proof_since([0; 2]);
                    return Ok(Outcome { ends, has_left_tcp });
                }
            }
        }
        bail!("the other end did not finish")
    }
}

impl EndStatus {
    /// Half of the bytes suffice, since a busy host may send a part by TCP.
    fn has_carried_proof_since(&self, before: [u64; 2]) -> bool {
        let half = PROOF_BYTES / 2;
        (self.on_ring.iter().zip(before)).all(|(now, before)| now.saturating_sub(before) > half)
    }

    /// Parses the peer's status, and escapes its untrusted text.
    fn parse(text: &[u8]) -> Result<Self> {
        let status = serde_json::from_slice::<Self>(text).ok();
        let mut status = status.context("the other end's status is garbled")?;
        status.provider = status.provider.map(escape);
        status.cause = status.cause.map(|it| (escape(it.0), escape(it.1)));
        Ok(status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proof_needs_the_ring_in_both_directions() {
        let mut end = EndStatus::default();
        let has_carried = |on_ring| {
            end.on_ring = on_ring;
            end.has_carried_proof_since([1 << 20, 0])
        };
        let counts = [[2 << 20, 1 << 20], [3 << 20, 0], [1 << 20, 2 << 20]];
        assert_eq!(counts.map(has_carried), [true, false, false]);
    }
}
