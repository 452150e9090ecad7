//! Other holders and other readers: `fork`, `exec`, `SCM_RIGHTS` and stdio.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use libc::{F_SETFD, FD_CLOEXEC, SIGKILL, STDIN_FILENO, c_int};
use rsocket_tests::sys::process::{exit_at_once, fork};
use rsocket_tests::sys::{Fd, RecvCall};

use crate::bulk::take_by;
use crate::calls::{self, Unbuffered, kill_this_process, watchdog};
use crate::model::End;
use crate::player::{Player, skip};
use crate::quiescence::timeout;

/// Makes this program read and check so many bytes of an inherited descriptor.
pub const READER: &str = "--read";

pub fn run_reader(descriptor: usize, offset: usize, length: usize) {
    watchdog(timeout());
    take_by(offset, length, |buffer| {
        calls::read(descriptor as c_int, buffer)
    });
}

impl Player {
    /// Runs `child` once `parent` has let go of what it will, and waits for it.
    fn in_turn(
        &mut self,
        parent: impl FnOnce(&mut Self),
        child: impl FnOnce(&mut Self),
    ) -> ExitStatus {
        self.model.fallbacks += 1;
        let (gate, bar) = Fd::pipe();
        let mut ends = Some((gate, bar));
        let forked = fork(|| {
            let (gate, bar) = ends.take().expect("the pipe");
            drop(bar);
            assert_eq!(gate.recv_by(RecvCall::Read, &mut [0]), Ok(0));
            drop(gate);
            self.has_parent = true;
            child(self);
        });
        parent(self);
        drop(ends);
        watchdog(Duration::ZERO);
        let status = forked.wait();
        watchdog(2 * timeout());
        // The child has changed the model, which the compiler cannot know.
        std::hint::black_box(&mut *self.model);
        status
    }

    /// A child takes the next `count` steps. If it is `left` an end, that closes when the child ends.
    pub fn fork(&mut self, left: Option<End>, ending: &str, count: usize, rest: &mut &[&str]) {
        let left = left.filter(|_| !self.in_child);
        let steps = rest.split_off(..count.min(rest.len())).expect("steps");
        let let_go = |parent: &mut Self| {
            if let Some(end) = left {
                parent.copies[end as usize].clear();
            }
        };
        let status = self.in_turn(let_go, |child| {
            child.in_child = true;
            child.play(steps);
            if let Some(end) = left {
                child.before_last_close(end);
            }
            child.end_process(ending, left);
        });
        println!("  the child has ended");
        let killed = ending == "kill" && status.signal() == Some(SIGKILL);
        assert!(status.success() || killed, "the child: {status}");
        for end in End::BOTH {
            self.note_closed_copies(end);
        }
        if let Some(end) = left {
            self.await_removal_from_sets(end);
            self.after_last_close(end);
        }
    }

    fn end_process(&mut self, ending: &str, left: Option<End>) {
        match (ending, left) {
            ("exit", _) => std::process::exit(0),
            ("_exit", _) => exit_at_once(0),
            ("kill", _) => kill_this_process(),
            ("exec", None) => panic!("exec: {}", Command::new("/bin/true").exec()),
            ("exec", Some(end)) => {
                self.drain_floods();
                let (number, length) = (self.socket(end).number(), self.model.unread(end));
                self.socket(end).fcntl(F_SETFD, 0).expect("F_SETFD");
                let mut reader = self.reader(end, number, length);
                self.model[end].received += length;
                panic!("exec: {}", reader.exec());
            }
            _ => panic!("no such ending: {ending}"),
        }
    }

    /// The parent closes everything, and the child takes all the remaining steps.
    pub fn move_to_child(&mut self, rest: &mut &[&str]) {
        if self.in_child {
            return skip("the parent waits for this process");
        }
        let let_go =
            |parent: &mut Self| (parent.copies, parent.dead, parent.sets) = Default::default();
        let status = self.in_turn(let_go, |child| child.play_to_the_end(rest));
        assert!(status.success(), "the child: {status}");
        std::process::exit(0);
    }

    fn reader(&self, end: End, descriptor: c_int, length: usize) -> Command {
        let mut reader = Command::new(std::env::current_exe().expect("this program's path"));
        let numbers = [descriptor as usize, self.model[end].received, length];
        reader
            .arg(READER)
            .args(numbers.map(|number| number.to_string()));
        reader
    }

    /// Another program reads some of the unread bytes, and this one goes on after it.
    pub fn exec(&mut self, end: End, how: &str, library: &str, length: usize) {
        let length = self.model.readable(end, length);
        let number = match how {
            "stdin" => STDIN_FILENO,
            _ => self.socket(end).number(),
        };
        let mut reader = self.reader(end, number, length);
        if library == "plain" {
            reader.env_remove("LD_PRELOAD");
        }
        self.excuse();
        let socket = self.socket(end);
        let status = if how == "spawn" {
            socket.fcntl(F_SETFD, 0).expect("F_SETFD");
            let status = reader.status().expect("the reader");
            socket.fcntl(F_SETFD, FD_CLOEXEC).expect("F_SETFD");
            status
        } else {
            let child = fork(|| {
                socket.dup2(number).expect("dup2").leak();
                if number == socket.number() {
                    socket.fcntl(F_SETFD, 0).expect("F_SETFD");
                }
                panic!("exec: {}", reader.exec());
            });
            child.wait()
        };
        assert!(status.success(), "the reader: {status}");
        self.model[end].received += length;
        self.note_read_from_flood(end, length);
    }

    /// Later steps use the copy that arrives.
    pub fn pass(&mut self, end: End) {
        self.excuse();
        self.model[end].was_passed = true;
        let (sender, receiver) = Fd::unix_pair();
        let passed = sender.pass_descriptor(self.socket(end), &receiver);
        self.add_copy(end, passed.expect("SCM_RIGHTS"));
    }

    pub fn fdopen(&mut self, end: End, length: usize) {
        self.excuse();
        let length = self.model.readable(end, length);
        let stream = Unbuffered::open(self.socket(end).dup().expect("dup"));
        take_by(self.model[end].received, length, |buffer| {
            stream.fread(buffer)
        });
        drop(stream);
        self.model[end].received += length;
        self.note_read_from_flood(end, length);
    }
}
