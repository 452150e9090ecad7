//! Child processes that cannot outlive their test, and directories that do not either.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::sys::process;

pub(super) const TIME_LIMIT: Duration = Duration::from_secs(90);

/// An empty directory, removed on drop.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn create() -> Self {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let serial = CREATED.fetch_add(1, Ordering::Relaxed);
        let name = format!("rsocket-test-{}-{serial}", std::process::id());
        let path = std::env::temp_dir().join(name);
        // An interrupted run with the same process id may have left one.
        let _ = fs::remove_dir_all(&path);
        fs::create_dir(&path).expect("a scratch directory");
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn read(&self, name: &str) -> String {
        let contents =
            fs::read(self.0.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        String::from_utf8_lossy(&contents).into()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A running program. Its process group is killed on drop.
pub struct Job {
    child: Child,
    command: String,
    /// Holds the output, since files never fill up as pipes do.
    files: Scratch,
}

impl Job {
    pub fn run(command: &mut Command) -> Finished {
        Self::start(command).finish()
    }

    pub fn start(command: &mut Command) -> Self {
        Self::start_with_input(command, "")
    }

    pub fn start_with_input(command: &mut Command, input: &str) -> Self {
        let files = Scratch::create();
        let path = |name| files.path().join(name);
        fs::write(path("stdin"), input).expect("the input file");
        let child = process::isolate(command)
            .stdin(File::open(path("stdin")).expect("the input file"))
            .stdout(File::create(path("stdout")).expect("the output file"))
            .stderr(File::create(path("stderr")).expect("the error file"))
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot start {command:?}: {error} (tests/run installs what the tests need)")
            });
        Self {
            child,
            command: format!("{command:?}"),
            files,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&self) -> bool {
        process::exit_status(self.child.id()).is_none()
    }

    /// What the program has written so far.
    pub fn stdout(&self) -> String {
        self.files.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.files.read("stderr")
    }

    pub fn finish(self) -> Finished {
        self.finish_within(TIME_LIMIT)
    }

    /// Kills the program if it is still running after `limit`.
    pub fn finish_within(self, limit: Duration) -> Finished {
        let start = Instant::now();
        while self.is_running() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(2));
        }
        assert!(
            !self.is_running(),
            "still running after {limit:?}: {}",
            self.describe()
        );
        Finished {
            description: self.describe(),
            stdout: self.files.read("stdout"),
            stderr: self.files.read("stderr"),
            status: process::exit_status(self.child.id()).expect("the program has exited"),
        }
    }

    /// The command and the end of its output.
    pub fn describe(&self) -> String {
        let tail = |name| {
            let text = self.files.read(name);
            let lines: Vec<_> = text.lines().collect();
            lines[lines.len().saturating_sub(40)..].join("\n")
        };
        format!(
            "{}\n--- stdout\n{}\n--- stderr\n{}",
            self.command,
            tail("stdout"),
            tail("stderr")
        )
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        process::kill_group(self.child.id());
        let _ = self.child.wait();
    }
}

/// What a program left behind.
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    description: String,
}

impl Finished {
    #[track_caller]
    pub fn assert_success(&self) {
        assert!(
            self.status.success(),
            "{}: {}",
            self.status,
            self.description
        );
    }

    /// The output of a program that must have succeeded.
    #[track_caller]
    pub fn output(self) -> String {
        self.assert_success();
        self.stdout
    }
}
