//! Two programs that take one connection through every stage, and what must hold when one dies.

use std::cell::Cell;
use std::fs;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use rsocket_tests::harness::process_info::ProcessInfo;
use rsocket_tests::harness::{Job, Launcher, Scratch};
use rsocket_tests::sys::process::exit_status;
use rsocket_tests::sys::signal::send_to_process;
use rsocket_tests::wait_until;
use rustix::process::{Pid, Signal, kill_process};

/// The steps of `c/peer` for each end, side by side.
const STAGES: [[&str; 2]; 10] = [
    ["ping 400 64", "pong 200 64 tcp pong 200 64 tcp"],
    // The small ring spills and grows, and then the large one fills.
    ["send 100000 receive 1", "receive 100000 send 1"],
    ["send 1500000 receive 1", "pause 15 receive 1500000 send 1"],
    // The reader sleeps, and is woken.
    ["pause 2 ping 20 40000", "pong 20 40000"],
    // A fork, and then a proxy socket, with bytes unread.
    [
        "send 1 await-input fork-and-stay receive 500",
        "receive 1 piece 500 send 500 piece 0",
    ],
    // Such small messages use up credits before windows.
    ["ping 500 4", "pong 500 4"],
    [
        "send 1 await-input pass-through-a-relay receive 500",
        "receive 1 piece 500 send 500 piece 0",
    ],
    ["pause 5 ping 600 64", "pong 600 64"],
    ["send 300000 shutdown", "receive 300000 eof"],
    ["receive 3000 eof exit", "send 3000"],
];

/// What a list of steps came to, as `c/peer` tells it.
fn cause(answer: &str) -> &str {
    answer
        .strip_prefix("> failed ")
        .map_or("ok", |rest| rest.split(' ').next().unwrap_or(rest))
}

fn numbers(answer: &str) -> Vec<u64> {
    answer.split(' ').flat_map(str::parse).collect()
}

pub struct PeerPair {
    /// The end that forks and starts programs, and the other.
    pub ends: [Job; 2],
    pub folder: Scratch,
    has_forked: Cell<bool>,
}

impl PeerPair {
    /// If it `execs`, the new program takes the first end's place, and the rest is on TCP.
    /// `prepare` gets each end's index and command, and the folder.
    pub fn start(
        launcher: Launcher,
        execs: bool,
        prepare: impl Fn(usize, &mut Command, &Scratch),
    ) -> Self {
        let folder = Scratch::create();
        // A private copy of the program tells this pair's processes from all others.
        let program = folder.path().join("peer");
        if fs::hard_link(env!("PEER_PROGRAM"), &program).is_err() {
            Job::run(Command::new("cp").arg(env!("PEER_PROGRAM")).arg(&program)).assert_success();
        }
        let start = |end: usize, opening: String| {
            let ledger = folder.path().join(format!("ledger{end}"));
            fs::write(&ledger, [0; 24]).unwrap();
            let mut command = launcher.command(&program);
            command.env("LEDGER", ledger).env("RSOCKET_LOG", "info");
            command
                .current_dir(folder.path())
                .env("TMPDIR", folder.path());
            prepare(end, &mut command, &folder);
            let steps = STAGES.map(|stage| stage[end]).join(" ");
            let steps = if execs {
                steps.replace("pass-through-a-relay", "exec")
            } else {
                steps
            };
            let input =
                format!("{opening}\n{steps}\nuse-blocking shutdown\ndrain\nclose\nholdings\n");
            Job::start_with_input(&mut command, &input)
        };
        loop {
            let port = TcpListener::bind("127.0.0.1:0")
                .unwrap()
                .local_addr()
                .unwrap()
                .port();
            // The kernel's choice of port also draws which end accepts, and how the second one waits.
            let accepter = usize::from(port / 2 % 2);
            let waits = ["", ["", "use-poll", "use-epoll"][usize::from(port % 3)]];
            let accept = format!("listen 127.0.0.1 {port} holdings say listening accept");
            let server = start(accepter, format!("{accept} {}", waits[accepter]));
            wait_until("it listens", || !server.stdout().is_empty());
            if server.stdout().starts_with("listening") {
                assert_eq!(ProcessInfo::running(&program), [ProcessInfo(server.id())]);
                let connect = format!("holdings connect 127.0.0.1 {port} {}", waits[1 - accepter]);
                let mut ends = [server, start(1 - accepter, connect)];
                wait_until("both have the connection", || {
                    ends.iter().all(|end| end.stdout().contains("> "))
                });
                ends.rotate_left(accepter);
                return Self {
                    ends,
                    folder,
                    has_forked: Cell::new(false),
                };
            }
        }
    }

    fn program(&self) -> PathBuf {
        self.folder.path().join("peer")
    }

    pub fn is_running(&self) -> bool {
        self.ends.iter().any(Job::is_running)
    }

    fn status(&self, end: usize) -> ExitStatus {
        exit_status(self.ends[end].id()).expect("it has ended")
    }

    pub fn was_killed(&self, end: usize) -> bool {
        self.status(end).signal() == Some(libc::SIGKILL)
    }

    /// What its calls had sent, and received, when they last returned.
    fn ledger(&self, end: usize) -> [u64; 2] {
        [0, 1].map(|index| self.ledger_word(end, index))
    }

    fn ledger_word(&self, end: usize, index: usize) -> u64 {
        let bytes = fs::read(self.folder.path().join(format!("ledger{end}"))).unwrap();
        u64::from_ne_bytes(bytes.as_chunks().0[index])
    }

    /// Makes that end fork from a signal handler, which a wait inside the library would put off.
    #[track_caller]
    pub fn assert_can_fork(&self, end: usize) {
        self.has_forked.set(true);
        wait_until("it has forked", || {
            let is_done = self.ledger_word(end, 2) > 0 || !self.ends[end].is_running();
            if !is_done && ProcessInfo(self.ends[end].id()).is_at_rest() {
                send_to_process(self.ends[end].id(), libc::SIGWINCH);
            }
            is_done
        });
    }

    /// One for each list of steps: the opening, the stages, and the four that clear up.
    fn answers(&self, end: usize) -> Vec<String> {
        let output = self.ends[end].stdout();
        output
            .lines()
            .filter(|line| line.starts_with("> "))
            .map(str::to_owned)
            .collect()
    }

    #[track_caller]
    fn await_end(&self) {
        wait_until("both ends have finished", || !self.is_running());
        wait_until("no relay or child is left", || {
            ProcessInfo::running(&self.program()).is_empty()
        });
        for file in fs::read_dir(self.folder.path()).unwrap().flatten() {
            let known = ["peer", "ledger0", "ledger1", "hits"];
            assert!(
                known.iter().any(|name| file.file_name() == *name),
                "{file:?} is left"
            );
        }
    }

    /// Every stage must have gone well. Returns the bytes that 200 round trips put on TCP.
    #[track_caller]
    pub fn assert_completes(&self) -> u64 {
        self.await_end();
        let [[sent, received], theirs] = [0, 1].map(|end| self.ledger(end));
        let answer = &self.answers(1)[1];
        assert_eq!(([received, sent], cause(answer)), (theirs, "ok"));
        assert_eq!(self.answers(0).len(), 1, "it exits in its last stage");
        self.assert_holds_nothing(1);
        numbers(answer)[4] - numbers(answer)[1]
    }

    #[track_caller]
    fn assert_holds_nothing(&self, end: usize) {
        if let [first, .., last] = &self.answers(end)[..]
            && self.answers(end).len() == 6
        {
            let [first, last] = [first, last].map(|answer| numbers(answer));
            assert_eq!(last[0], first[0], "descriptors, which alone hold names");
            // A process that has had children keeps one page in common with them all.
            assert!(
                last[1] <= first[1] + u64::from(end == 0 || self.has_forked.get()),
                "mappings"
            );
        }
    }

    /// `killed` is the end that was struck, if it was not a child or a relay. Returns whether it
    /// had nothing unread, so that all of its bytes were due.
    #[track_caller]
    pub fn assert_survives(&self, killed: Option<usize>) -> bool {
        self.await_end();
        let mut was_all_due = false;
        for end in (0..2).filter(|&end| Some(end) != killed) {
            let ([sent, received], [accepted, read]) = (self.ledger(end), self.ledger(1 - end));
            let answers = self.answers(end);
            let causes: Vec<_> = answers.iter().map(|answer| cause(answer)).collect();
            let expected = [
                "ok",
                "end-of-file",
                "ECONNRESET",
                "EPIPE",
                "ENOTCONN",
                "child-failed",
            ];
            assert!(
                causes.iter().all(|cause| expected.contains(cause)),
                "{causes:?}"
            );
            let has_exited = end == 0 && self.status(end).success();
            assert!(causes.len() == 6 || has_exited, "the survivor has died");

            let was_reset = causes
                .iter()
                .any(|cause| ["ECONNRESET", "EPIPE"].contains(cause));
            let is_all_due = killed.is_some() && read >= sent;
            assert!(
                received >= accepted || was_reset && !is_all_due,
                "{received} of {accepted} bytes came, with {read} of {sent} read: {causes:?}"
            );
            was_all_due |= is_all_due;
            self.assert_holds_nothing(end);
        }
        was_all_due
    }

    /// Whether the library's log at this end tells of an upgrade.
    pub fn has_upgraded(&self, end: usize) -> bool {
        self.ends[end].stderr().contains("upgraded, on shm")
    }
}

impl Drop for PeerPair {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.ends
                .iter()
                .for_each(|end| println!("{}", end.describe()));
            for process in ProcessInfo::running(&self.program()) {
                let id = Pid::from_raw(process.0 as i32).unwrap();
                let _ = kill_process(id, Signal::KILL);
            }
        }
    }
}
