//! Builds and drives the mirrors that `tests/programs/README.md` describes.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, Turn};

use crate::programs::site::{SOURCES, Site, TOOLS, noise};

const BUILT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/mirrors");
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// About 2,000 messages, of which the first 50 or so come before the upgrade.
const FILE_BYTES: usize = 16 << 20;
const CONNECTIONS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Asyncio,
    Erlang,
    GoWithCgo,
    GoWithoutCgo,
    Java,
    Liburing,
    Node,
    Node24,
    Numpy,
    Php,
    Smol,
    StaticC,
    Tokio,
    Uvloop,
}

impl Runtime {
    fn binary(self) -> String {
        format!("{BUILT}/{self:?}")
    }

    fn compiler(self) -> Option<Command> {
        let line = match self {
            Self::GoWithCgo | Self::GoWithoutCgo => "go build -o OUT mirror.go",
            Self::Java => "javac -Xlint:all -Werror -d OUT Mirror.java",
            Self::StaticC => "cc -static -O2 -Wall -Wextra -Werror -o OUT mirror.c",
            Self::Liburing => {
                "cc -DWITH_LIBURING -O2 -Wall -Wextra -Werror -o OUT mirror.c -luring"
            }
            _ => return None,
        };
        let (before, after) = line.split_once("OUT")?;
        let mut compiler = Launcher::KernelTcp.command_line(before);
        compiler
            .arg(self.binary())
            .args(after.split_whitespace())
            .current_dir(SOURCES)
            .env("GOCACHE", Path::new(BUILT).join("go-cache"))
            .env("CGO_ENABLED", u8::from(self == Self::GoWithCgo).to_string());
        Some(compiler)
    }

    /// Compiles the mirror, once in each run. No [`Site`] may be held, as this takes a turn.
    pub fn build(self) -> Mirror {
        static COMPILED: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());
        if let Some(mut compiler) = self.compiler() {
            let _turn = Turn::shared();
            let mut compiled = COMPILED.lock().expect("earlier builds to have worked");
            if !compiled.contains(&self) {
                std::fs::create_dir_all(BUILT).expect("a directory for the mirrors");
                let compiler = Job::start(&mut compiler);
                compiler.finish_within(TIME_LIMIT).assert_success();
                compiled.push(self);
            }
        }
        Mirror {
            runtime: self,
            launcher: Launcher::LdPreload,
        }
    }
}

fn node_24() -> String {
    format!("{TOOLS}/node-24/bin/node")
}

/// Whether a test of Node.js 24 is to run. If not, it says so past the test runner's capture.
/// Where micromamba could have installed it, its absence fails the test instead.
pub fn has_node_24_for(what: &str) -> bool {
    let has_micromamba = || Command::new("micromamba").arg("--version").output().is_ok();
    let is_expected = Path::new(&node_24()).exists() || has_micromamba();
    if !is_expected {
        let warning = format!("WARNING: not tested, since it needs micromamba: {what}\n");
        let _ = io::stderr().write_all(warning.as_bytes());
    }
    is_expected
}

/// A mirror that is ready to start, by default under the library.
#[derive(Clone, Copy)]
pub struct Mirror {
    runtime: Runtime,
    launcher: Launcher,
}

impl Mirror {
    pub fn without_library(self) -> Self {
        Self {
            launcher: Launcher::KernelTcp,
            ..self
        }
    }

    pub fn command(self, site: &Site, role: &str, protocol: &str, port: u16) -> Command {
        let binary = self.runtime.binary();
        let source = |name| format!("{SOURCES}/{name}");
        let python = format!("{TOOLS}/python/bin/python");
        let program: &[&str] = match self.runtime {
            Runtime::Asyncio => &["/usr/bin/python3", &source("mirror.py")],
            Runtime::Erlang => &["escript", &source("mirror.escript")],
            Runtime::Java => &["java", "-cp", &binary, "Mirror"],
            Runtime::Node => &["node", &source("mirror.js")],
            Runtime::Node24 => &[&node_24(), &source("mirror.js")],
            Runtime::Numpy => &[&python, "-B", &source("mirror_numpy.py")],
            Runtime::Php => &["php", &source("mirror.php")],
            Runtime::Smol => &[env!("CARGO_BIN_EXE_smol_mirror")],
            Runtime::Tokio => &[env!("CARGO_BIN_EXE_tokio_mirror")],
            Runtime::Uvloop => &[&python, "-B", &source("mirror_uvloop.py")],
            Runtime::GoWithCgo | Runtime::GoWithoutCgo | Runtime::Liburing | Runtime::StaticC => {
                &[&binary]
            }
        };
        let mut command = site.command(self.launcher, program);
        command.args([role, protocol, &port.to_string()]);
        command
    }

    pub fn serve(self, site: &Site, protocol: &str, port: u16) -> Job {
        site.serve(&mut self.command(site, "server", protocol, port), port)
    }

    /// Runs the client and checks what came back. Returns the payload, both ways together.
    pub fn call(self, site: &Site, protocol: &str, port: u16) -> u64 {
        let sent = noise(FILE_BYTES);
        site.write("sent", &sent);
        let client = Job::start(&mut self.command(site, "client", protocol, port));
        client.finish_within(TIME_LIMIT).assert_success();
        for number in 0..CONNECTIONS {
            site.assert_copy(&format!("returned-{number}"), &sent);
        }
        (2 * CONNECTIONS * FILE_BYTES) as u64
    }
}

/// Has `client` call `server`, and returns the site for its log.
pub fn converse(client: Mirror, server: Mirror, protocol: &str, carried: Range<f64>) -> Site {
    let site = Site::reserve();
    let port = site.free_port();
    let serving = server.serve(&site, protocol, port);
    let what = format!(
        "{protocol} from {:?} to {:?}",
        client.runtime, server.runtime
    );
    site.assert_carried(&what, carried, || client.call(&site, protocol, port));
    assert!(serving.is_running(), "{}", serving.describe());
    site
}
