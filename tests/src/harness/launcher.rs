//! Finds a fresh release build of the product, and starts programs with it or without it.

use super::{Finished, Job};
use crate::LIBRARY;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

const BUILD_TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

/// The ways to start a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    KernelTcp,
    LdPreload,
    RsocketRun,
}

impl Launcher {
    /// A command that inherits none of the caller's own settings for the library.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match self {
            Self::RsocketRun => {
                let mut command = Command::new(rsocket_command());
                command.args(["run", "--"]).arg(program);
                command
            }
            Self::KernelTcp | Self::LdPreload => Command::new(program),
        };
        for (name, _) in env::vars_os() {
            if name == "LD_PRELOAD" || name.as_encoded_bytes().starts_with(b"RSOCKET_") {
                command.env_remove(name);
            }
        }
        // Cargo points this at its debug builds.
        command.env_remove("LD_LIBRARY_PATH");
        if self == Self::LdPreload {
            command.env("LD_PRELOAD", library());
        }
        command
    }

    /// A command from a line whose words are separated by spaces.
    pub fn command_line(self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().expect("a program"));
        command.args(words);
        command
    }
}

pub fn library() -> PathBuf {
    built(LIBRARY)
}

pub fn rsocket_command() -> PathBuf {
    built("rsocket")
}

/// Cargo's target directory, wherever it was put. A program is in `TARGET/PROFILE`, and a test in
/// `deps` below that.
pub(super) fn target_directory() -> PathBuf {
    let executable = env::current_exe().expect("the test's own path");
    let mut folders = executable
        .ancestors()
        .skip(1)
        .skip_while(|folder| folder.ends_with("deps"));
    folders
        .nth(1)
        .expect("a program in cargo's target directory")
        .to_owned()
}

fn built(name: &str) -> PathBuf {
    // The lab's hosts cannot run cargo, so `tests/run` builds beforehand.
    if env::var_os("TEST_PREBUILT").is_none() {
        build();
    }
    let path = target_directory().join("release").join(name);
    assert!(
        path.exists(),
        "the release build left no {}",
        path.display()
    );
    path
}

/// A second build, in which the `fault_point!` and `fault_version!` macros are live.
pub fn library_with_fault_points() -> PathBuf {
    static BUILD: OnceLock<Finished> = OnceLock::new();
    let folder = target_directory().join("fault-points");
    let build = BUILD.get_or_init(|| {
        let mut cargo = cargo_build(&folder);
        cargo.envs([
            ("RUSTFLAGS", "--cfg fault_points"),
            ("CARGO_PROFILE_RELEASE_LTO", "off"),
            ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1"),
            ("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16"),
        ]);
        Job::start(&mut cargo).finish_within(BUILD_TIME_LIMIT)
    });
    build.assert_success();
    folder.join("release").join(LIBRARY)
}

fn cargo_build(folder: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "-p", "rsocket-preload"]);
    cargo
        .env("CARRIED_LIBRARY", "")
        .arg("--target-dir")
        .arg(folder);
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")));
    cargo
}

fn build() {
    static BUILD: OnceLock<Finished> = OnceLock::new();
    let build = BUILD.get_or_init(|| {
        let mut cargo = cargo_build(&target_directory());
        Job::start(cargo.args(["-p", "rsocket-cli"])).finish_within(BUILD_TIME_LIMIT)
    });
    build.assert_success();
}
