//! A private copy of the command beside a stub library, and ways to run it with a time-out.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const LIBRARY: &str = "librsocket_preload.so";
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Install {
    root: TempDir,
    pub program: PathBuf,
    pub library: PathBuf,
}

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Install {
    pub fn new() -> Self {
        Self::in_folders("bin", "bin")
    }

    pub fn in_folders(for_program: &str, for_library: &str) -> Self {
        let root = TempDir::new().unwrap();
        let [program, library] =
            [(for_program, "rsocket"), (for_library, LIBRARY)].map(|(folder, name)| {
                let folder = root.path().join(folder);
                fs::create_dir_all(&folder).unwrap();
                folder.canonicalize().unwrap().join(name)
            });
        copy_executable(Path::new(env!("CARGO_BIN_EXE_rsocket")), &program);
        compile_library(&library, "");
        Self {
            root,
            program,
            library,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Writes an executable file into the installation's folder.
    pub fn script(&self, name: &str, text: &str) -> PathBuf {
        let (draft, script) = (self.path("draft"), self.path(name));
        fs::write(&draft, text).unwrap();
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
        copy_executable(&draft, &script);
        script
    }

    pub fn rsocket(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.program);
        command.args(arguments);
        command
    }

    /// A command with none of the caller's settings.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.root.path())
            .env("XDG_CACHE_HOME", self.path("cache"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }
}

/// Copies in another process. A file that this one had open for writing could be inherited by
/// another test's child, and executing it would then fail with `ETXTBSY`.
fn copy_executable(from: &Path, to: &Path) {
    assert!(finish(Command::new("cp").args([from, to])).status.success());
}

pub fn compile_library(path: &Path, source: &str) {
    let source_path = path.with_extension("c");
    fs::write(&source_path, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]);
    assert!(finish(compiler.args([path, &source_path])).status.success());
}

pub fn finish(command: &mut Command) -> Ended {
    wait(command.spawn().unwrap())
}

pub fn wait(child: Child) -> Ended {
    let pid = Pid::from_child(&child);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    let Ok(output) = receiver.recv_timeout(TIMEOUT) else {
        kill_process(pid, Signal::KILL).unwrap();
        panic!("the command did not end in {TIMEOUT:?}");
    };
    Ended {
        status: output.status,
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

impl Ended {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn output(&self) -> &str {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        &self.stdout
    }

    #[track_caller]
    pub fn assert_failed(&self, status: i32, words: &str) {
        assert_eq!(self.status.code(), Some(status), "{}", self.stderr);
        assert!(self.stderr.contains(words), "{}", self.stderr);
        assert_eq!(self.stdout, "");
    }
}
