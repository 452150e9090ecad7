//! Finds ports, and learns when a server listens without connecting to it.
//!
//! A probing connection would count as a test for some servers, and could reach a stranger that
//! took the port first.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::process::{LOOK_INTERVAL, Process};

pub const START_LIMIT: Duration = Duration::from_secs(20);

/// A port that is free now, for servers that cannot choose their own.
pub fn free_port() -> Result<u16> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on 127.0.0.1")?;
    Ok(listener.local_addr()?.port())
}

/// Waits until `server` listens and has said any `ready` words, and returns its port.
pub fn await_port(server: &mut Process, ready: Option<&str>) -> Result<u16> {
    let started = Instant::now();
    while started.elapsed() < START_LIMIT {
        if server.ends_within(LOOK_INTERVAL)? {
            return Err(server.failure("ended before it listened"));
        }
        if let Some(port) = port_of(server.id())?
            && ready.is_none_or(|words| server.has_logged(words))
        {
            return Ok(port);
        }
    }
    Err(server.failure(&format!("did not listen within {START_LIMIT:?}")))
}

fn port_of(pid: u32) -> Result<Option<u16>> {
    // A process that is ending has no descriptors to list; the caller sees that next.
    let open_files: Vec<_> = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .collect();
    let table = File::open("/proc/net/tcp").context("cannot read /proc/net/tcp")?;
    // Listeners come first, so a long list of connections is never read.
    let rows = BufReader::new(table).lines().skip(1);
    let mut listeners = rows.map_while(|row| parse_listener(&row.ok()?));
    let own = listeners.find(|(_, inode)| open_files.contains(&format!("socket:[{inode}]").into()));
    Ok(own.map(|(port, _)| port))
}

/// The port and inode in a row of `/proc/net/tcp`, if the socket listens.
fn parse_listener(row: &str) -> Option<(u16, u64)> {
    const LISTEN: &str = "0A";
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, _, LISTEN, _, _, _, _, _, inode, ..] = fields[..] else {
        return None;
    };
    let (_, port) = local.split_once(':')?;
    Some((u16::from_str_radix(port, 16).ok()?, inode.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listening_rows_are_taken() {
        let row = "  0: 0100007F:1F90 00000000:0000 0A 00000000:00000000 00:00000000 00000000  \
                   1000        0 31337 1 0000000000000000 100 0 0 10 0";
        assert_eq!(parse_listener(row), Some((8080, 31337)));
        assert_eq!(parse_listener(&row.replace(" 0A ", " 01 ")), None);
        assert_eq!(parse_listener(""), None);
    }
}
