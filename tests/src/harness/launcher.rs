//! Finds a fresh build of the product, and starts programs with it or without it.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use super::{Finished, Job};
use crate::{C_LIBRARY, LIBRARY};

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

pub fn c_library() -> PathBuf {
    built(C_LIBRARY)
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

/// The cargo profile of the product under test: `TEST_PROFILE`, or else `quick` for a build that the
/// tests make, and `release` for one that `TEST_PREBUILT` says is there.
pub fn profile() -> String {
    let default = if is_prebuilt() { "release" } else { "quick" };
    env::var("TEST_PROFILE").unwrap_or(default.into())
}

/// The lab's hosts cannot run cargo, so `tests/run` builds beforehand.
fn is_prebuilt() -> bool {
    env::var_os("TEST_PREBUILT").is_some()
}

fn built(name: &str) -> PathBuf {
    static BUILD: OnceLock<Finished> = OnceLock::new();
    let profile = profile();
    if !is_prebuilt() {
        // The same packages as in `tests/run`: with others, cargo would choose other features and link again.
        let packages = ["-p", "rsocket-cli", "-p", "rsocket-capi"];
        let build =
            || Job::start(cargo_build(&profile).args(packages)).finish_within(BUILD_TIME_LIMIT);
        BUILD.get_or_init(build).assert_success();
    }
    let path = target_directory().join(&profile).join(name);
    assert!(
        path.exists(),
        "the {profile} build left no {}",
        path.display()
    );
    path
}

/// A second build, in which the `fault_point!` and `fault_version!` macros are live.
pub fn library_with_fault_points() -> PathBuf {
    const PROFILE: &str = "fault-points";
    static BUILD: OnceLock<Finished> = OnceLock::new();
    let build = BUILD.get_or_init(|| {
        let mut cargo = cargo_build(PROFILE);
        Job::start(cargo.env("RUSTFLAGS", "--cfg fault_points")).finish_within(BUILD_TIME_LIMIT)
    });
    build.assert_success();
    target_directory().join(PROFILE).join(LIBRARY)
}

fn cargo_build(profile: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--profile", profile, "-p", "rsocket-preload"]);
    cargo.arg("--target-dir").arg(target_directory());
    cargo.env("CARRIED_LIBRARY", "");
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")));
    cargo
}
