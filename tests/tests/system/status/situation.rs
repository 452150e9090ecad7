//! Runs `programs/situations.py`, and looks at its connection through `rsocket ss`.

use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Turn, rsocket_command};
use rsocket_tests::wait_until;
use serde_json::Value;

pub const PYTHON: &str = "/usr/bin/python3";
pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/situations.py");
/// What `chat` sends each way.
pub const CHAT_BYTES: u64 = 3000;

pub struct Situation {
    pub job: Job,
    pub inode: u64,
    _turn: Turn,
}

pub fn rsocket(words: &str) -> Command {
    let mut command = Launcher::KernelTcp.command(rsocket_command());
    command.args(words.split_whitespace());
    command
}

pub fn sockets_in(json: &str) -> Vec<Value> {
    let report: Value = serde_json::from_str(json).unwrap();
    assert_eq!(report["format_version"], 1);
    report["sockets"].as_array().unwrap().clone()
}

impl Situation {
    /// `line` is its name, after any `NAME=VALUE` settings and any program to run it under.
    pub fn new(line: &str) -> Self {
        let (wrapper, name) = line.rsplit_once(' ').unwrap_or(("", line));
        Self::start(
            &mut Launcher::LdPreload
                .command_line(&format!("env {wrapper} {PYTHON} {SCRIPT} {name}")),
        )
    }

    pub fn start(command: &mut Command) -> Self {
        let (_turn, job) = (Turn::shared(), Job::start(command));
        wait_until("the situation has come about", || {
            assert!(job.is_running(), "{}", job.describe());
            job.stdout().ends_with('\n')
        });
        let inode = job.stdout().trim().parse().unwrap();
        Self { job, inode, _turn }
    }

    /// The output of `rsocket ss` for its process.
    pub fn ss(&self, flags: &str) -> String {
        Job::run(&mut rsocket(&format!("ss --pid {} {flags}", self.job.id()))).output()
    }

    pub fn socket(&self) -> Value {
        let sockets = sockets_in(&self.ss("--json"));
        let socket = sockets.iter().find(|socket| socket["inode"] == self.inode);
        socket
            .unwrap_or_else(|| panic!("{} is not among {sockets:#?}", self.inode))
            .clone()
    }

    #[track_caller]
    pub fn assert_reason(&self, code: &str, words: &str) {
        let mut last = Value::Null;
        wait_until(&format!("the reason is {code}"), || {
            let socket = self.socket();
            if last != socket {
                println!("{socket}");
            }
            last = socket;
            last["reason"]["code"] == code
        });
        let (text, table) = (last["reason"]["text"].as_str().unwrap(), self.ss(""));
        assert!(text.contains(words), "{text}");
        assert!(table.contains(&format!("{text} [{code}]")), "{table}");
    }

    #[track_caller]
    pub fn assert_accelerated(&self) {
        let socket = self.socket();
        assert_eq!(
            (&socket["provider"], &socket["reason"]),
            (&"shm".into(), &Value::Null)
        );
        let [ring, tcp] = ["ring_sent", "tcp_sent"].map(|count| socket["bytes"][count].as_u64());
        assert!(ring > tcp, "{socket}");
    }
}
