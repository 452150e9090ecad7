//! A program on either host, which cannot outlive its test and shows its output if the test fails.

use std::io::{BufRead, BufReader, Write, pipe};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rsocket_tests::TIMEOUT;
use rsocket_tests::supervision::{ENDED, INPUT, SIGNAL, SIGNALLED};

use crate::host::Host;

/// For any one thing that a program is asked to do, on emulated processors.
pub const TIME_LIMIT: Duration = Duration::from_secs(90);

pub struct Program {
    name: String,
    supervisor: Child,
    arrivals: Receiver<String>,
    output: Vec<String>,
    /// How much of `output` [`Self::next_line`] has passed.
    seen: usize,
    status: Option<ExitStatus>,
    /// Both directions, with the time of each line.
    transcript: Vec<String>,
    started: Instant,
}

impl Program {
    pub fn start(host: Host, mut command: Command, words: &[&str]) -> Self {
        let (reader, writer) = pipe().expect("a pipe");
        let supervisor = command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone().expect("a descriptor"))
            .stderr(writer)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot reach the {host:?} host: {error}"));
        let (sender, arrivals) = channel();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            }
        });
        let program = words.iter().find(|word| !word.contains('='));
        let program = program.and_then(|path| path.rsplit('/').next());
        let mut started = Self {
            name: format!("{} on the {host:?} host", program.expect("a program")),
            supervisor,
            arrivals,
            output: Vec::new(),
            seen: 0,
            status: None,
            transcript: Vec::new(),
            started: Instant::now(),
        };
        started.tell_supervisor(&words.join("\t"));
        started
    }

    pub fn type_line(&mut self, line: &str) {
        self.tell_supervisor(&format!("{INPUT}{line}"));
    }

    #[track_caller]
    pub fn signal(&mut self, signal: libc::c_int) {
        let acknowledged = self.count(SIGNALLED);
        self.tell_supervisor(&format!("{SIGNAL}{signal}"));
        let deadline = Instant::now() + TIME_LIMIT;
        while self.count(SIGNALLED) == acknowledged {
            assert!(self.take_line(deadline), "{} was not signalled", self.name);
        }
    }

    /// Every line so far.
    pub fn output(&mut self) -> &[String] {
        while self.take_line(Instant::now()) {}
        &self.output
    }

    /// How many lines so far contain `text`.
    pub fn count(&mut self, text: &str) -> usize {
        let lines = self.output().iter();
        lines.filter(|line| line.contains(text)).count()
    }

    /// Makes [`Self::next_line`] pass over every line so far.
    pub fn skip_output(&mut self) {
        self.seen = self.output().len();
    }

    /// Whether [`Self::next_line`] would return or fail at once, after waiting up to `limit`.
    pub fn has_next_line(&mut self, text: &str, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            let mut unseen = self.output[self.seen..].iter();
            if unseen.any(|line| line.contains(text)) || self.status.is_some() {
                return true;
            }
            if !self.take_line(deadline) {
                return false;
            }
        }
    }

    /// Waits for a line with `text` after the one that this last returned.
    #[track_caller]
    pub fn next_line(&mut self, text: &str, limit: Duration) -> String {
        let deadline = Instant::now() + limit;
        loop {
            while let Some(line) = self.output.get(self.seen) {
                self.seen += 1;
                if line.contains(text) {
                    return line.clone();
                }
            }
            if let Some(status) = self.status {
                panic!("{} ended without printing {text:?}: {status}", self.name);
            }
            assert!(
                self.take_line(deadline),
                "{} did not print {text:?} (the limit was {limit:?})",
                self.name
            );
        }
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        self.output();
        assert_eq!(self.status, None, "{} has ended", self.name);
    }

    #[track_caller]
    pub fn succeeds(&mut self) {
        let deadline = Instant::now() + TIME_LIMIT;
        while self.status.is_none() {
            assert!(self.take_line(deadline), "{} did not end", self.name);
        }
        let status = self.status.expect("a status");
        assert!(status.success(), "{}: {status}", self.name);
    }

    fn tell_supervisor(&mut self, line: &str) {
        self.record("<-", line);
        let input = self.supervisor.stdin.as_mut().expect("a pipe");
        // If it has gone, the wait for its answer fails, and shows why.
        let _ = input.write_all(format!("{line}\n").as_bytes());
    }

    fn take_line(&mut self, deadline: Instant) -> bool {
        let limit = deadline.saturating_duration_since(Instant::now());
        let Ok(line) = self.arrivals.recv_timeout(limit) else {
            return false;
        };
        self.record("  ", &line);
        // The program's last line may lack its end.
        match line.split_once(ENDED) {
            Some((last, status)) => {
                self.output
                    .extend((!last.is_empty()).then(|| last.to_owned()));
                self.status = Some(ExitStatus::from_raw(status.parse().expect("a status")));
            }
            None => self.output.push(line),
        }
        true
    }

    fn record(&mut self, direction: &str, line: &str) {
        let seconds = self.started.elapsed().as_secs_f32();
        self.transcript
            .push(format!("{seconds:7.2} {direction} {line:.400}"));
    }

    /// The command, every message of the library, and the last lines.
    fn show(&mut self) {
        self.output();
        println!("--- {}", self.name);
        let tail = self.transcript.len().saturating_sub(16);
        for (index, line) in self.transcript.iter().enumerate() {
            if index == 0 || index >= tail || line.contains(" rsocket") {
                println!("{line}");
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show();
        }
        // The supervisor kills the program when its input ends, and the output ends after both.
        drop(self.supervisor.stdin.take());
        let deadline = Instant::now() + TIMEOUT;
        while self.take_line(deadline) {}
        let _ = self.supervisor.kill();
        let _ = self.supervisor.wait();
    }
}
