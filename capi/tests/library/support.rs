//! The built library, an installed copy of it, and C programs that are compiled against that.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Scratch};

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: see tests/run --help"))
}

/// A command with none of the caller's own settings.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    Launcher::KernelTcp.command(program)
}

pub fn library() -> PathBuf {
    rsocket_tests::harness::c_library()
}

/// A prefix that `capi/install` has filled.
pub struct Installed(Scratch);

impl Installed {
    pub fn new() -> Self {
        let prefix = Scratch::create();
        Job::run(command(source("install")).arg(prefix.path()).arg(library())).assert_success();
        Self(prefix)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn pkg_config(&self, questions: &[&str]) -> String {
        let mut pkg_config = command("pkg-config");
        pkg_config.env("PKG_CONFIG_PATH", self.path("lib/pkgconfig"));
        Job::run(pkg_config.args(questions).arg("rsocket")).output()
    }

    /// Compiles a file of this crate as `name`. `compiler` is a program and its options.
    pub fn compile(&self, compiler: &str, file: &str, name: &str) -> PathBuf {
        let mut compile = Launcher::KernelTcp.command_line(compiler);
        compile.args(["-Wall", "-Wextra", "-Werror", "-pthread"]);
        compile.arg(source(file)).arg("-o").arg(self.path(name));
        compile.args(self.pkg_config(&["--cflags", "--libs"]).split_whitespace());
        compile.arg(format!("-Wl,-rpath,{}", self.path("lib").display()));
        Job::run(&mut compile).assert_success();
        self.path(name)
    }
}
