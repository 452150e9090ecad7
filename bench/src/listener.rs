//! Finds a port for an external server, and learns from `/proc` when the server listens.
//!
//! A probing connection would count as a test for some servers, and could reach another program
//! that took the port first.

use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use crate::process::{POLL_INTERVAL, PinnedChild};

pub const START_TIMEOUT: Duration = Duration::from_secs(20);

/// A port that is free now, for servers that cannot choose their own.
pub fn free_port() -> Result<u16> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on 127.0.0.1")?;
    Ok(listener.local_addr()?.port())
}

/// Waits until `server` listens and has logged any `ready` message, and returns its port.
pub fn wait_for_port(server: &mut PinnedChild, ready: Option<&str>) -> Result<u16> {
    let started = Instant::now();
    while started.elapsed() < START_TIMEOUT {
        if server.ends_within(POLL_INTERVAL)? {
            return Err(server.stop_with_error("ended before it listened"));
        }
        if ready.is_none_or(|words| server.has_logged(words))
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
