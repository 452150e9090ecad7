//! The control protocol between `rsocket bench --client` and `--server`, which are called halves:
//! one line of JSON for each request, and one for its reply.
//!
//! Unknown fields are ignored, so adding one needs no new version. `hello` and `refused` keep
//! their shape in every version.

use std::collections::BTreeMap;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::environment::Machine;
use crate::round::ServerExit;
use crate::transport::Transport;
use crate::workload::Parameters;

/// The version covers these messages and what the built-in workloads send.
pub const VERSION: u32 = 2;
const LONGEST_LINE: usize = 64 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "request")]
pub enum Request {
    Hello { version: u32 },
    Start(RoundRequest),
    RestartCpuTime,
    Stop { client_failed: bool },
}

/// Asks for a round's server. The two durations only say how long to wait for the client.
#[derive(Serialize, Deserialize)]
pub struct RoundRequest {
    pub workload: String,
    pub transport: Transport,
    pub parameters: Parameters,
    pub round_ms: u64,
    #[serde(rename = "settle_ms")]
    pub upgrade_wait_ms: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "reply")]
pub enum Reply {
    Welcome(ServerHost),
    Listening {
        port: u16,
    },
    Restarted,
    Stopped(ServerExit),
    /// The round's server failed. The client may ask for another round.
    Failed {
        reason: String,
    },
    /// The server hangs up after this.
    Refused {
        reason: String,
    },
}

/// The server half's description of its host.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServerHost {
    pub rsocket_version: String,
    pub machine: Machine,
    pub settings: BTreeMap<String, String>,
    pub has_librdmacm: bool,
}

/// One end of the control connection.
pub struct Channel(BufReader<TcpStream>);

impl Channel {
    pub fn new(socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        Ok(Self(BufReader::new(socket)))
    }

    /// This end's address and the peer's. An IPv4-mapped one becomes IPv4.
    pub fn addresses(&self) -> Result<[SocketAddr; 2]> {
        let socket = self.0.get_ref();
        let mut ends = [socket.local_addr()?, socket.peer_addr()?];
        for end in &mut ends {
            end.set_ip(end.ip().to_canonical());
        }
        Ok(ends)
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    /// `None` if the peer has hung up. `timeout` is for the whole message, however it is cut up.
    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<Option<T>> {
        let deadline = Instant::now() + timeout;
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            let left = deadline.saturating_duration_since(Instant::now());
            ensure!(!left.is_zero(), "no message came in {timeout:.0?}");
            self.0.get_ref().set_read_timeout(Some(left))?;
            let arrived = match self.0.fill_buf() {
                Ok([]) if line.is_empty() => return Ok(None),
                Ok([]) => bail!("the connection ended inside a message"),
                Ok(arrived) => arrived,
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => continue,
                Err(error) => return Err(error.into()),
            };
            let end = arrived.iter().position(|&byte| byte == b'\n');
            let length = end.map_or(arrived.len(), |end| end + 1);
            line.extend(&arrived[..length]);
            self.0.consume(length);
            let fits = line.len() <= LONGEST_LINE;
            ensure!(fits, "a message is longer than {LONGEST_LINE} bytes");
        }
        parse(&line).context("a message is not of the protocol of `rsocket bench`")
    }
}

fn parse<Message: DeserializeOwned>(line: &[u8]) -> Result<Option<Message>> {
    let value = printable(serde_json::from_slice(line)?);
    Ok(Some(serde_json::from_value(value)?))
}

/// Parses a control message of either direction, and encodes it again. `None` if it is refused.
///
/// This is the entry point for fuzzing the parser.
pub fn restate_message(line: &[u8]) -> Option<String> {
    fn restate<Message: Serialize + DeserializeOwned>(line: &[u8]) -> Option<String> {
        serde_json::to_string(&parse::<Message>(line).ok()??).ok()
    }
    restate::<Request>(line).or_else(|| restate::<Reply>(line))
}

/// Replaces control characters in every string, since the peer's text ends up on a terminal.
fn printable(value: Value) -> Value {
    let clean =
        |text: String| text.replace(|letter: char| letter.is_control() && letter != '\n', " ");
    let clean_field = |(name, value)| (clean(name), printable(value));
    match value {
        Value::String(text) => clean(text).into(),
        Value::Array(items) => items.into_iter().map(printable).collect(),
        Value::Object(fields) => fields.into_iter().map(clean_field).collect(),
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
