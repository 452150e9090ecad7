//! What the halves say to each other: one line of JSON for each request, and one for its reply.
//!
//! Unknown fields are ignored, so adding one needs no new version. `hello` and `refused` keep
//! their shape in every version.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::machine::Machine;
use crate::server::Stopped;
use crate::transport::Transport;
use crate::workload::Parameters;

/// Covers these messages and what the built-in workloads send.
pub const VERSION: u32 = 2;
const LONGEST_LINE: usize = 64 << 10;
const SEND_LIMIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "request")]
pub enum Request {
    Hello {
        version: u32,
    },
    /// The two lengths only tell the server how long to wait for the client.
    Start {
        workload: String,
        transport: Transport,
        parameters: Parameters,
        round_ms: u64,
        settle_ms: u64,
    },
    RestartCpuTime,
    Stop {
        client_failed: bool,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "reply")]
pub enum Reply {
    Welcome(Host),
    Listening {
        port: u16,
    },
    Restarted,
    Stopped(Stopped),
    /// The round's server failed. The client may ask for another round.
    Failed {
        reason: String,
    },
    /// The server hangs up after this.
    Refused {
        reason: String,
    },
}

/// What the server half says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub rsocket_version: String,
    pub machine: Machine,
    pub settings: BTreeMap<String, String>,
    pub has_librdmacm: bool,
}

pub struct Channel(BufReader<TcpStream>);

impl Channel {
    pub fn new(socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(SEND_LIMIT))?;
        Ok(Self(BufReader::new(socket)))
    }

    /// This end's address and the peer's. An IPv4-mapped one becomes IPv4.
    pub fn addresses(&self) -> Result<[SocketAddr; 2]> {
        let socket = self.0.get_ref();
        Ok(
            [socket.local_addr()?, socket.peer_addr()?].map(|mut address| {
                address.set_ip(address.ip().to_canonical());
                address
            }),
        )
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    /// `None` if the peer has hung up. `limit` is for the whole message, however it is cut up.
    pub fn receive<Message: DeserializeOwned>(
        &mut self,
        limit: Duration,
    ) -> Result<Option<Message>> {
        let deadline = Instant::now() + limit;
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            let left = deadline.saturating_duration_since(Instant::now());
            ensure!(!left.is_zero(), "no message came in {limit:.0?}");
            self.0.get_ref().set_read_timeout(Some(left))?;
            let arrived = match self.0.fill_buf() {
                Ok([]) if line.is_empty() => return Ok(None),
                Ok([]) => bail!("the connection ended inside a message"),
                Ok(arrived) => arrived,
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            let end = arrived.iter().position(|&byte| byte == b'\n');
            let length = end.map_or(arrived.len(), |end| end + 1);
            line.extend(&arrived[..length]);
            self.0.consume(length);
            ensure!(
                line.len() <= LONGEST_LINE,
                "a message is longer than {LONGEST_LINE} bytes"
            );
        }
        parse(&line).context("a message is not of the protocol of `rsocket bench`")
    }
}

fn parse<Message: DeserializeOwned>(line: &[u8]) -> Result<Option<Message>> {
    let value = printable(serde_json::from_slice(line)?);
    Ok(Some(serde_json::from_value(value)?))
}

/// For the fuzzer: a request or a reply, as we would send what we understood of it.
pub fn restate_message(line: &[u8]) -> Option<String> {
    fn restate<Message: Serialize + DeserializeOwned>(line: &[u8]) -> Option<String> {
        serde_json::to_string(&parse::<Message>(line).ok()??).ok()
    }
    restate::<Request>(line).or_else(|| restate::<Reply>(line))
}

/// The peer's words end up on a terminal.
fn printable(value: Value) -> Value {
    let clean =
        |text: String| text.replace(|letter: char| letter.is_control() && letter != '\n', " ");
    match value {
        Value::String(text) => clean(text).into(),
        Value::Array(items) => items.into_iter().map(printable).collect(),
        Value::Object(fields) => {
            let fields = fields.into_iter();
            fields
                .map(|(name, value)| (clean(name), printable(value)))
                .collect()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    fn connected() -> (TcpStream, Channel) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (peer, Channel::new(listener.accept().unwrap().0).unwrap())
    }

    #[test]
    fn a_trickle_does_not_put_off_the_time_out() {
        let (mut peer, mut channel) = connected();
        thread::spawn(move || {
            while peer.write_all(b" ").is_ok() {
                thread::sleep(Duration::from_millis(5));
            }
        });
        let error = channel.receive::<Request>(Duration::from_millis(100));
        assert_eq!(error.err().unwrap().to_string(), "no message came in 100ms");
    }

    #[test]
    fn control_characters_and_unknown_fields_are_dropped() {
        let line = br#"{"reply": "refused", "reason": "a\u001b[2J\nb", "later": 1}"#;
        let Some(Reply::Refused { reason }) = parse(line).unwrap() else {
            panic!("not a refusal");
        };
        assert_eq!(reason, "a [2J\nb");
    }
}
