//! Our connection manager and verbs against rdma-core's `rping`.
//!
//! In each round the client names a buffer, which the server reads, and then another, into which
//! the server writes the same bytes. The server sends a message after each of the two steps.

use std::net::{IpAddr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rsocket_cm::{Event, Rejection};
use rsocket_providers::ProviderKind;
use rsocket_verbs::{CompletionKind, Operation, RemoteAddress};

use crate::support::{End, Fixture, SEND, TIMEOUT, event, listen, request};

const ROUNDS: usize = 5;
/// More than two packets at any MTU.
const SIZE: usize = 9000;
/// Places in our region. Messages arrive at 0 and at 4096, in turn.
const MESSAGE: usize = 8192;
const SOURCE: usize = 16384;
const SINK: usize = 32768;

on_every_device_provider!(we_serve_rping, rping_serves_us);

/// Ends the program if the test fails first.
struct Rping(Child);

impl Rping {
    fn start(role: &[&str], address: SocketAddr) -> Self {
        let mut command = Command::new("rping");
        command.args(role).args(["-v", "-V"]);
        command.args(["-a", &address.ip().to_string()]);
        command.args(["-p", &address.port().to_string()]);
        command.args(["-S", &SIZE.to_string(), "-C", &ROUNDS.to_string()]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command.spawn().expect("this test needs rping"))
    }

    /// Waits for it to succeed, and checks the data that it printed, which fits the pipe.
    fn finish(mut self, label: &str) {
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(Some(start.elapsed()) < TIMEOUT, "rping did not end");
            std::thread::sleep(Duration::from_millis(10));
        }
        let complaints = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success(), "{complaints}");
        let output = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let printed = output.lines().filter_map(|line| line.strip_prefix(label));
        let printed: Vec<_> = printed.map(|text| format!("{text}\0")).collect();
        assert!(
            printed == (0..ROUNDS).map(ping).collect::<Vec<_>>(),
            "{output}"
        );
    }
}

impl Drop for Rping {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// What `rping` sends in a round.
fn ping(round: usize) -> String {
    let mut text = format!("rdma-ping-{round}: ");
    let letters = ('A'..='z').cycle().skip(round);
    text.extend(letters.take(SIZE - 1 - text.len()));
    text + "\0"
}

/// Runs one request at a time, beside the peer's messages, whose completions may overtake its own.
struct Player {
    end: End,
    unread: Option<Vec<u8>>,
}

impl Player {
    /// Takes one completion, and returns whether it was that of our request.
    fn step(&mut self) -> bool {
        let completion = self.end.side.completion();
        let CompletionKind::Received { bytes, .. } = completion.outcome.unwrap() else {
            return true;
        };
        let offset = (completion.id as usize - 1) * 4096;
        self.unread = Some(self.end.side.bytes(offset, bytes as usize));
        self.end.side.receive(completion.id, offset, 4096);
        false
    }

    fn run(&mut self, operation: Operation, offset: usize, len: usize) {
        self.end.side.post(9, operation, offset, len as u32);
        while !self.step() {}
    }

    fn hear(&mut self) -> RemoteAddress {
        if self.unread.is_none() {
            assert!(!self.step());
        }
        let message = self.unread.take().unwrap();
        assert_eq!(message.len(), 16);
        RemoteAddress {
            address: u64::from_be_bytes(message[..8].try_into().unwrap()),
            key: u32::from_be_bytes(message[8..12].try_into().unwrap()),
        }
    }

    fn name_buffer(&mut self, offset: usize) {
        let side = &self.end.side;
        let buffer = side.region.remote_address().offset(offset as u64);
        side.fill(MESSAGE, &buffer.address.to_be_bytes());
        side.fill(MESSAGE + 8, &buffer.key.to_be_bytes());
        side.fill(MESSAGE + 12, &(SIZE as u32).to_be_bytes());
        self.run(SEND, MESSAGE, 16);
    }
}

/// `rping` is slow to start, so the providers share the two families between them.
fn ip(fixture: Fixture) -> IpAddr {
    match fixture.0 {
        ProviderKind::Rxe => fixture.ipv6(),
        _ => fixture.ipv4(),
    }
}

fn we_serve_rping(fixture: Fixture) {
    let (mut listener, address) = listen(fixture.id(&[]), ip(fixture));
    let rping = Rping::start(&["-c"], address);
    let mut end = End::accept(request(&mut listener).0, &[]);
    expect!(end.id, Event::Established);
    let mut server = Player { end, unread: None };
    for round in 0..ROUNDS {
        let from = server.hear();
        server.run(Operation::Read { from }, SINK, SIZE);
        assert!(server.end.side.bytes(SINK, SIZE) == ping(round).as_bytes());
        server.run(SEND, MESSAGE, 16);
        let (to, immediate) = (server.hear(), None);
        server.run(Operation::Write { to, immediate }, SINK, SIZE);
        // After the last one `rping` may leave before its device has acknowledged it.
        match round + 1 {
            ROUNDS => server.end.side.post(9, SEND, MESSAGE, 16),
            _ => server.run(SEND, MESSAGE, 16),
        }
    }
    expect!(server.end.id, Event::Disconnected);
    rping.finish("ping data: ");
}

/// Calls until `rping` listens.
fn reach(fixture: Fixture, address: SocketAddr) -> End {
    let start = Instant::now();
    loop {
        let mut end = fixture.call(address, &[]);
        match event(&mut end.id) {
            Event::ConnectResponse { .. } => {
                end.id.establish(&mut end.side.pair).unwrap();
                return end;
            }
            Event::Rejected {
                reason: Rejection::NobodyListens,
                ..
            } if Some(start.elapsed()) < TIMEOUT => std::thread::sleep(Duration::from_millis(100)),
            other => panic!("expected a response, got {other:?}"),
        }
    }
}

fn rping_serves_us(fixture: Fixture) {
    // Dropping the listener leaves a port that is free.
    let address = listen(fixture.id(&[]), ip(fixture)).1;
    let rping = Rping::start(&["-s"], address);
    let end = reach(fixture, address);
    let mut client = Player { end, unread: None };
    for round in 0..ROUNDS {
        client.end.side.fill(SOURCE, ping(round).as_bytes());
        for buffer in [SOURCE, SINK] {
            client.name_buffer(buffer);
            client.hear();
        }
        assert!(client.end.side.bytes(SINK, SIZE) == ping(round).as_bytes());
    }
    client.end.disconnect();
    rping.finish("server ping data: ");
}
