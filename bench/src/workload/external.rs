//! Finds and starts the external programs that some workloads run, such as redis, learns when a
//! server listens, and helps to read their output.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result};
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use crate::process::{POLL_INTERVAL, PinnedChild};

/// A program's name, and the Debian package that has it.
pub struct Executable(pub &'static str, pub &'static str);

impl Executable {
    pub fn check_installed(&self) -> Result<()> {
        let Self(name, package) = self;
        let missing = format!("{name} is not installed; on Debian it is in the package {package}");
        self.find().map(drop).context(missing)
    }

    /// Servers are often off a user's `PATH`: in `sbin` beside a `bin` that is on it, or, for
    /// Debian's PostgreSQL, in a folder for each version. That folder comes first, since what
    /// Debian puts on `PATH` is a script, whose start-up would be counted.
    fn find(&self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let on_path: Vec<_> = env::split_paths(&path).collect();
        let prefixes = ["/usr/local", "/usr"].map(Path::new).into_iter();
        let prefixes = prefixes.filter(|prefix| on_path.contains(&prefix.join("bin")));
        let folders = (prefixes.clone().filter_map(newest_postgresql))
            .chain(on_path.iter().cloned())
            .chain(prefixes.map(|prefix| prefix.join("sbin")));
        which::which_in(self.0, env::join_paths(folders).ok(), ".").ok()
    }

    /// A command with the arguments in `words`, which are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(self.find().unwrap_or_else(|| self.0.into()));
        command.args(words.split(' ')).env("LC_ALL", "C");
        command
    }
}

fn newest_postgresql(prefix: &Path) -> Option<PathBuf> {
    let versions = fs::read_dir(prefix.join("lib/postgresql")).ok()?.flatten();
    let folders = versions.map(|version| (version.file_name(), version.path().join("bin")));
    let servers = folders.filter(|(_, folder)| folder.join("postgres").exists());
    let newest = servers.max_by_key(|(name, _)| name.to_str()?.parse::<u32>().ok());
    newest.map(|(_, folder)| folder)
}

/// Rounds up, for programs that take no fractions.
pub fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs_f64().ceil() as u64
}

/// The number that follows the first `label` in a program's output.
pub fn number_after<T: FromStr>(output: &str, label: &str) -> Result<T> {
    let rest = output.split_once(label).map(|(_, rest)| rest.trim_start());
    let number = rest.and_then(|rest| rest.split([';', ' ', '\r', '\n']).next()?.parse().ok());
    number.with_context(|| format!("the client printed no number after {label:?}"))
}

pub const START_TIMEOUT: Duration = Duration::from_secs(20);

/// A port that is free now, for servers that cannot choose their own.
pub fn free_port() -> Result<u16> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on 127.0.0.1")?;
    Ok(listener.local_addr()?.port())
}

/// Waits until `server` listens and has logged any `ready` message, and returns its port. It reads
/// `/proc`: a probing connection would count as a test for some servers, and could reach another
/// program that took the port first.
pub fn wait_for_port(server: &mut PinnedChild, ready: Option<&str>) -> Result<u16> {
    let started = Instant::now();
    while started.elapsed() < START_TIMEOUT {
        if server.ends_within(POLL_INTERVAL)? {
            return Err(server.stop_with_error("ended before it listened"));
        }
        if ready.is_none_or(|words| server.log().contains(words))
            && let Some(port) = listening_port(server.id())?
        {
            return Ok(port);
        }
    }
    Err(server.stop_with_error(&format!("did not listen within {START_TIMEOUT:?}")))
}

fn listening_port(pid: u32) -> Result<Option<u16>> {
    // A process that is ending has no fds to list. The caller notices its end on the next poll.
    let fds = Process::new(pid as i32).and_then(|process| process.fd());
    let open = Vec::from_iter(fds.into_iter().flatten().flatten().map(|fd| fd.target));
    let mut sockets = procfs::net::tcp().context("cannot read /proc/net/tcp")?;
    sockets.retain(|it| it.state == TcpState::Listen && open.contains(&FDTarget::Socket(it.inode)));
    Ok(sockets.first().map(|socket| socket.local_address.port()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_second_is_rounded_up() {
        let durations = [10, 1000, 1001].map(Duration::from_millis);
        assert_eq!(durations.map(whole_seconds), [1, 1, 2]);
    }
}
