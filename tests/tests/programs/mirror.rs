//! Builds and drives the mirrors that `tests/programs/README.md` describes.

use crate::site::{SOURCES, Site, noise};
use rsocket_tests::harness::{Job, Launcher, Turn};
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

const BUILT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/mirrors");
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// About 2,000 messages, of which the first 50 or so come before the upgrade.
const FILE_BYTES: usize = 16 << 20;
const CONNECTIONS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Asyncio,
    GoWithCgo,
    GoWithoutCgo,
    Java,
    Node,
    StaticC,
    Tokio,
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
            Self::Asyncio | Self::Node | Self::Tokio => return None,
        };
        let (before, after) = line.split_once("OUT")?;
        let mut compiler = Launcher::KernelTcp.command_line(before);
        compiler
            .arg(self.binary())
            .arg(after.trim())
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
        let program: &[&str] = match self.runtime {
            Runtime::Asyncio => &["/usr/bin/python3", &format!("{SOURCES}/mirror.py")],
            Runtime::Java => &["java", "-cp", &binary, "Mirror"],
            Runtime::Node => &["node", &format!("{SOURCES}/mirror.js")],
            Runtime::Tokio => &[env!("CARGO_BIN_EXE_tokio_mirror")],
            Runtime::GoWithCgo | Runtime::GoWithoutCgo | Runtime::StaticC => &[&binary],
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
