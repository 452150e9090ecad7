//! An echo server under the library, with one honest client that must never suffer.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::Command;

use rsocket_tests::harness::process_info::{Holdings, ProcessInfo};
use rsocket_tests::harness::{Job, Launcher, Turn};
use rsocket_tests::sys::process::signal_group;

use crate::rogue::{Rogue, Role, Tcp, Visitor, eventually};

pub const BYSTANDERS_SECRET: &[u8] = b"what the bystander says is its own affair";

pub struct Server {
    pub job: Job,
    pub address: SocketAddr,
    /// How much of its output and its log is about clients that have gone, whose ports may come again.
    stale: [usize; 2],
    _turn: Turn,
}

impl Server {
    /// Upgrades are eager, and the log is on.
    pub fn command(waits: &str, host: &str) -> Command {
        let mut command = Launcher::LdPreload.command(env!("ECHO_SERVER"));
        command.args([waits, host]);
        command.envs([("RSOCKET_UPGRADE", "eager"), ("RSOCKET_LOG", "info")]);
        command
    }

    pub fn start(command: &mut Command, host: &str) -> Self {
        let turn = Turn::shared();
        let job = Job::start(command);
        let port = eventually("the server listens", || {
            assert!(job.is_running(), "{}", job.describe());
            job.stdout().strip_prefix("port ")?.trim().parse().ok()
        });
        Self {
            address: SocketAddr::new(host.parse::<IpAddr>().unwrap(), port),
            job,
            stale: [0; 2],
            _turn: turn,
        }
    }

    pub fn connect(&self) -> Tcp {
        Tcp::new(TcpStream::connect(self.address).unwrap())
    }

    pub fn process_info(&self) -> ProcessInfo {
        ProcessInfo(self.job.id())
    }

    pub fn holdings(&self) -> Holdings {
        self.process_info().holdings()
    }

    #[track_caller]
    pub fn assert_says(&self, words: &str) {
        self.await_line("", words);
    }

    /// As [`Self::assert_says`], about the client with this port.
    #[track_caller]
    pub fn assert_logs(&self, port: u16, words: &str) {
        self.await_line(&format!(":{port}: "), words);
    }

    #[track_caller]
    fn await_line(&self, client: &str, words: &str) {
        eventually(&format!("the log says {words:?}"), || {
            assert!(self.job.is_running(), "the server has died");
            let is_it = |line: &str| line.contains(client) && line.contains(words);
            self.job.stderr()[self.stale[1]..]
                .lines()
                .any(is_it)
                .then_some(())
        });
    }

    pub fn while_stopped(&self, work: impl FnOnce()) {
        signal_group(self.job.id(), libc::SIGSTOP);
        eventually("it stops", || {
            self.process_info().is_stopped().then_some(())
        });
        work();
        signal_group(self.job.id(), libc::SIGCONT);
    }

    /// How the server's last call on that client ended, if it has.
    pub fn ending(&self, port: u16) -> Option<String> {
        let (output, start) = (self.job.stdout(), format!("{port} ended: "));
        let ending = output[self.stale[0]..]
            .lines()
            .find_map(|line| line.strip_prefix(&start));
        ending.map(str::to_owned)
    }

    #[track_caller]
    pub fn assert_rests(&self) {
        eventually("the server rests", || {
            assert!(self.job.is_running(), "the server has died");
            self.process_info().is_at_rest().then_some(())
        });
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!(
                "running: {}; {}",
                self.job.is_running(),
                self.job.describe()
            );
        }
    }
}

pub struct Victim {
    pub server: Server,
    pub is_native: bool,
    pub bystander: Rogue,
    at_rest: Holdings,
}

impl Victim {
    /// Takes a way to wait, which `native_` may come before.
    pub fn named(name: &str) -> Self {
        let waits = name.trim_start_matches("native_");
        let (mut command, is_native) = (Server::command(waits, "127.0.0.1"), waits != name);
        if is_native {
            command.env("RSOCKET_MODE", "native");
        }
        let server = Server::start(&mut command, "127.0.0.1");
        let bystander = visit(&server, is_native, Role::Caller).link().upgrade();
        server.assert_rests();
        Self {
            at_rest: server.holdings(),
            server,
            is_native,
            bystander,
        }
    }

    pub fn roles(&self) -> &'static [Role] {
        &[Role::Caller, Role::Listener][..if self.is_native { 1 } else { 2 }]
    }

    pub fn visit(&self, role: Role) -> Visitor {
        visit(&self.server, self.is_native, role)
    }

    pub fn upgraded_rogue(&self) -> Rogue {
        self.visit(Role::Caller).link().upgrade()
    }

    /// The server neither spins nor neglects the bystander, whatever rogues it has.
    #[track_caller]
    pub fn assert_well(&mut self) {
        self.server.assert_rests();
        self.bystander.echo(BYSTANDERS_SECRET);
    }

    /// Every rogue has gone, and must have left nothing behind.
    #[track_caller]
    pub fn assert_recovers(&mut self) {
        eventually(&format!("it holds {:?} again", self.at_rest), || {
            assert!(self.server.job.is_running(), "the server has died");
            (self.server.holdings() == self.at_rest).then_some(())
        });
        self.assert_well();
        let job = &self.server.job;
        self.server.stale = [job.stdout().len(), job.stderr().len()];
    }

    /// The program must get an error, and no end of file, while the rogue is still there.
    #[track_caller]
    pub fn assert_resets(&mut self, rogue: Rogue, reason: &str) {
        let ending = eventually(&format!("it resets for {reason:?}"), || {
            assert!(self.server.job.is_running(), "the server has died");
            self.server.ending(rogue.port)
        });
        assert_eq!(ending, "ECONNRESET", "{reason}");
        self.server.assert_logs(rogue.port, reason);
        drop(rogue);
        self.assert_recovers();
    }
}

fn visit(server: &Server, is_native: bool, role: Role) -> Visitor {
    match is_native {
        true => Visitor::native(server.address),
        false => Visitor::beside(server.address, role),
    }
}
