//! An ordinary TCP program, which the doctor runs under the library: an echo that goes on until it
//! has left TCP, after which each end reads its own status and tells the other.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::output::{self, escape};
use crate::ss::survey::{Socket, Survey};

pub const PORT: u16 = 18531;
/// For any one step. An emulated host takes seconds to find its peer.
pub const PATIENCE: Duration = Duration::from_secs(20);

const GREETING: &[u8; 17] = b"rsocket doctor 1\n";
const ECHO: u8 = b'e';
const STATUS: u8 = b's';
const END: u8 = b'.';
const SMALL: usize = 64;
const LARGE: usize = 64 << 10;
/// Round trips between two looks, enough to make a connection busy; and those of the proof.
const BATCH: usize = 64;
const PROOF: usize = 16;
/// Reasons that the next batch may clear.
const PASSING: [&str; 3] = ["not-busy", "no-answer", "input-on-tcp"];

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
pub struct Status {
    pub provider: Option<String>,
    /// Its code and its words.
    pub cause: Option<(String, String)>,
    /// Sent and received.
    on_ring: [u64; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub ours: Status,
    pub theirs: Status,
    pub bytes: u64,
    pub has_left_tcp: bool,
}

impl Probe {
    pub const COMMAND: &str = "doctor-probe";

    pub fn run(&self) -> Result<()> {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        let outcome = self.converse().map_err(|error| format!("{error:#}"));
        output::print(serde_json::to_string(&outcome)?)
    }

    fn converse(&self) -> Result<Outcome> {
        let listen = || {
            TcpListener::bind(self.address)
                .with_context(|| format!("cannot listen on {}", self.address))
        };
        let call = |address| {
            let stream =
                TcpStream::connect_timeout(&address, PATIENCE).context("cannot connect")?;
            Line::new(stream)?.ask()
        };
        match self.role {
            Role::Client => call(self.address),
            Role::Server => {
                let listener = listen()?;
                let address = listener.local_addr()?;
                output::complain(format_args!("waiting on {address}"));
                output::complain(format_args!(
                    "run `rsocket doctor THIS_HOST:{}` on the other host",
                    address.port()
                ));
                Line::new(listener.accept()?.0)?.answer()
            }
            Role::Both => {
                let listener = listen()?;
                let address = listener.local_addr()?;
                std::thread::spawn(move || Line::new(listener.accept()?.0)?.answer());
                call(address)
            }
        }
    }
}

struct Line(BufReader<TcpStream>);

impl Line {
    fn new(mut stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(GREETING)?;
        let mut greeting = [0; GREETING.len()];
        let is_doctor = stream.read_exact(&mut greeting).is_ok() && greeting == *GREETING;
        ensure!(
            is_doctor,
            "the other end is not an rsocket doctor of this release"
        );
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        let len = (body.len() as u32).to_be_bytes();
        self.0
            .get_mut()
            .write_all(&[&[kind], &len[..], body].concat())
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
            ensure!(
                self.receive()? == (ECHO, message),
                "the data came back changed"
            );
        }
        Ok(())
    }

    fn own_status(&self) -> Result<Status> {
        let inode = rustix::fs::fstat(self.0.get_ref())?.st_ino;
        let mut sockets = Survey::of([std::process::id()]).sockets.into_iter();
        let Socket {
            provider,
            cause,
            counts,
            ..
        } = (sockets.find(|socket| socket.inode == inode))
            .context("the library did not load, or /proc does not show it")?;
        Ok(Status {
            provider,
            cause: cause.map(|cause| (cause.code, cause.text)),
            on_ring: counts.map_or([0; 2], |counts| [counts.ring_sent, counts.ring_received]),
        })
    }

    fn trade_status(&mut self) -> Result<[Status; 2]> {
        let ours = self.own_status()?;
        self.send(STATUS, &serde_json::to_vec(&ours)?)?;
        Ok([ours, Status::parse(&self.receive()?.1)?])
    }

    fn ask(mut self) -> Result<Outcome> {
        let start = Instant::now();
        let before = loop {
            self.echo(BATCH, SMALL)?;
            let ends = self.trade_status()?;
            let mut causes = ends.iter().filter_map(|end| end.cause.as_ref());
            let is_settled = causes.clone().next().is_none()
                || causes.any(|(code, _)| !PASSING.contains(&code.as_str()));
            if is_settled || start.elapsed() > PATIENCE {
                break ends[0].on_ring;
            }
        };
        self.echo(PROOF, LARGE)?;
        let ([ours, theirs], bytes) = (self.trade_status()?, (PROOF * LARGE) as u64);
        let has_left_tcp = ours.has_carried_proof_since(before);
        self.send(END, &[has_left_tcp.into()])?;
        Ok(Outcome {
            ours,
            theirs,
            bytes,
            has_left_tcp,
        })
    }

    fn answer(mut self) -> Result<Outcome> {
        let (start, mut ends) = (Instant::now(), [Status::default(), Status::default()]);
        loop {
            ensure!(
                start.elapsed() < 4 * PATIENCE,
                "the other end did not finish"
            );
            match self.receive()? {
                (ECHO, message) => self.send(ECHO, &message)?,
                (STATUS, theirs) => {
                    ends = [self.own_status()?, Status::parse(&theirs)?];
                    self.send(STATUS, &serde_json::to_vec(&ends[0])?)?;
                }
                (_, verdict) => {
                    let ([ours, theirs], bytes) = (ends, (PROOF * LARGE) as u64);
                    let has_left_tcp = verdict == [1] && ours.has_carried_proof_since([0; 2]);
                    return Ok(Outcome {
                        ours,
                        theirs,
                        bytes,
                        has_left_tcp,
                    });
                }
            }
        }
    }
}

impl Status {
    /// A busy host may spill a part to TCP.
    fn has_carried_proof_since(&self, before: [u64; 2]) -> bool {
        let half = (PROOF * LARGE / 2) as u64;
        (self.on_ring.iter().zip(before)).all(|(now, before)| now.saturating_sub(before) > half)
    }

    /// Its words are a stranger's.
    fn parse(text: &[u8]) -> Result<Self> {
        let status: Self = serde_json::from_slice(text)
            .ok()
            .context("the other end's status is garbled")?;
        Ok(Self {
            provider: status.provider.map(escape),
            cause: status
                .cause
                .map(|(code, text)| (escape(code), escape(text))),
            ..status
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proof_needs_the_ring_in_both_directions() {
        let has_carried = |on_ring| {
            Status {
                on_ring,
                ..Status::default()
            }
            .has_carried_proof_since([1 << 20, 0])
        };
        let counts = [[2 << 20, 1 << 20], [3 << 20, 0], [1 << 20, 2 << 20]];
        assert_eq!(counts.map(has_carried), [true, false, false]);
    }
}
