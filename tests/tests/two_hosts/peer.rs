//! Drives `c/peer`, whose steps are listed there, alone and in connected pairs.

use std::time::{Duration, Instant};

use crate::host::{Family, Host, fresh_port};
use crate::library::{Provider, Settings};
use crate::program::{Program, TIME_LIMIT};

pub const MIB: u64 = 1 << 20;

/// More than any test waits for.
pub const ENDLESS: u64 = 1 << 50;

pub struct Peer {
    pub program: Program,
}

impl Peer {
    pub fn start(host: Host, settings: &Settings) -> Self {
        let program = host.start_words(settings, &[env!("PEER_PROGRAM")]);
        Self { program }
    }

    /// Starts a list of steps, and does not wait for them.
    pub fn begin(&mut self, steps: &str) {
        self.program.type_line(steps);
    }

    /// The numbers that the oldest unanswered list reports, or the cause of its failure.
    #[track_caller]
    pub fn outcome(&mut self, limit: Duration) -> Result<Vec<u64>, String> {
        let answer = self.program.next_line("> ", limit);
        let mut words = answer.split(' ').skip(1);
        match words.next() {
            Some("ok") => Ok(words.map(|word| word.parse().expect("a number")).collect()),
            _ => Err(words.next().expect("a cause").to_owned()),
        }
    }

    #[track_caller]
    pub fn finish(&mut self) -> Vec<u64> {
        self.outcome(TIME_LIMIT).expect("the peer's steps failed")
    }

    #[track_caller]
    pub fn run(&mut self, steps: &str) -> Vec<u64> {
        self.begin(steps);
        self.finish()
    }

    #[track_caller]
    pub fn assert_fails(&mut self, steps: &str, cause: &str) {
        self.begin(steps);
        assert_eq!(self.outcome(TIME_LIMIT), Err(cause.to_owned()));
    }

    /// By the kernel's count.
    #[track_caller]
    pub fn written_to_tcp(&mut self) -> u64 {
        self.run("tcp")[0]
    }

    #[track_caller]
    pub fn exit(&mut self) {
        self.begin("exit");
        self.program.succeeds();
    }
}

/// A client on the near host and its server on the far one.
pub struct Pair {
    pub client: Peer,
    pub server: Peer,
    pub port: u16,
    /// The client's port, as the server sees it.
    pub source_port: u16,
}

impl Pair {
    /// What [`Self::chat`] sends, both directions together.
    pub const CHAT_BYTES: u64 = 2 * 50 * 64;

    pub fn start(client: &Settings, server: &Settings) -> Self {
        Self {
            server: Peer::start(Host::Far, server),
            client: Peer::start(Host::Near, client),
            port: fresh_port(),
            source_port: 0,
        }
    }

    #[track_caller]
    pub fn connect(mut self, family: Family) -> Self {
        let address = format!("{} {}", Host::Far.address(family), self.port);
        self.server.run(&format!("listen {address}"));
        self.server.begin("accept");
        self.client.run(&format!("connect {address}"));
        self.source_port = self.server.finish()[0] as u16;
        self
    }

    /// In auto mode, and still on TCP.
    #[track_caller]
    pub fn auto(provider: Provider, family: Family) -> Self {
        let settings = provider.auto(family);
        Self::start(&settings, &settings).connect(family)
    }

    #[track_caller]
    pub fn upgraded(provider: Provider) -> Self {
        let mut pair = Self::auto(provider, Family::V4);
        pair.upgrade(provider);
        pair
    }

    #[track_caller]
    pub fn native(provider: Provider) -> Self {
        Self::start(&provider.native(), &provider.native()).connect_by_rdma(Family::V4)
    }

    /// Proves that it is RDMA: librspreload.so falls back on TCP without a word.
    #[track_caller]
    pub fn connect_by_rdma(self, family: Family) -> Self {
        let pair = self.connect(family);
        assert!(
            Host::Near.has_rdma_port("CONNECT", pair.port),
            "the kernel knows of no RDMA connection to port {}",
            pair.port
        );
        pair
    }

    /// Runs steps at both ends at once, and returns what each reports.
    #[track_caller]
    pub fn run(&mut self, client: &str, server: &str) -> [Vec<u64>; 2] {
        self.client.begin(client);
        self.server.begin(server);
        // The client might wait in vain for a server whose steps have failed.
        let (start, poll_interval) = (Instant::now(), Duration::from_millis(500));
        while !self.client.program.has_next_line("> ", poll_interval) {
            if self.server.program.has_next_line("> ", Duration::ZERO) {
                let server = self.server.finish();
                return [self.client.finish(), server];
            }
            assert!(start.elapsed() < TIME_LIMIT, "neither end has finished");
        }
        [self.client.finish(), self.server.finish()]
    }

    /// Makes small round trips, and returns how long the slowest took.
    #[track_caller]
    pub fn chat(&mut self) -> Duration {
        let [client, _] = self.run("ping 50 64", "pong 50 64");
        Duration::from_millis(client[0])
    }

    /// Sends so many bytes from the client, and then as many back.
    #[track_caller]
    pub fn exchange(&mut self, bytes: u64) {
        self.run(&format!("ping 1 {bytes}"), &format!("pong 1 {bytes}"));
    }

    /// By the kernel's count, both directions together.
    #[track_caller]
    pub fn written_to_tcp(&mut self) -> u64 {
        self.client.written_to_tcp() + self.server.written_to_tcp()
    }

    /// How many bytes `work` adds to TCP.
    #[track_caller]
    pub fn on_tcp_during(&mut self, work: impl FnOnce(&mut Self)) -> u64 {
        let before = self.written_to_tcp();
        work(self);
        self.written_to_tcp() - before
    }

    /// Keeps the connection busy until nothing more crosses TCP in either direction.
    #[track_caller]
    pub fn upgrade(&mut self, provider: Provider) {
        let chat = |pair: &mut Self| pair.on_tcp_during(|pair| _ = pair.chat());
        if provider == Provider::KernelTcp {
            return assert_eq!(chat(self), Self::CHAT_BYTES);
        }
        let start = Instant::now();
        while chat(self) > 0 {
            assert!(
                start.elapsed() < TIME_LIMIT / 2,
                "the bytes still cross TCP"
            );
        }
        for end in [&mut self.client, &mut self.server] {
            assert_ne!(
                end.program.count(&provider.upgraded()),
                0,
                "the log is silent"
            );
        }
    }

    /// Requires that nothing is left over, and that both ends finish in good order.
    #[track_caller]
    pub fn close(&mut self) {
        self.run("close", "eof close");
        self.client.exit();
        self.server.exit();
    }
}
