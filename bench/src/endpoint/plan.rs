//! The phases of a built-in client's round: an optional wait for the connections to leave TCP, a
//! warm-up, and the timed part. The parent process follows them by lines on standard output.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::traffic::KernelSockets;

/// The server's first line, with its port. Listeners on RDMA are in no table of `/proc`.
pub const LISTENED: &str = "listened";
/// The client's first line.
pub const CONNECTED: &str = "connected";
/// The client's second line, if it was given an upgrade wait.
pub const UPGRADE_WAIT_OVER: &str = "finished its upgrade wait";

const SLICE: Duration = Duration::from_millis(100);
/// TCP is quiet when it carries less than one byte in so many: a full ring spills now and then.
const QUIET_DIVISOR: u64 = 100;

pub struct Plan {
    pub duration: Duration,
    pub upgrade_wait: Option<Duration>,
    pub tcp: KernelSockets,
}

impl Plan {
    /// The length of the untimed warm-up.
    pub fn warm_up(&self) -> Duration {
        self.duration / 10
    }

    /// Keeps the connections busy until they have left TCP, so that no round times an upgrade.
    /// `work` runs for the time given, and returns the bytes that it moved. The result is the
    /// bytes on TCP so far, for [`Self::tcp_bytes_since`].
    pub fn wait_for_upgrade(&self, work: impl FnMut(Duration) -> Result<u64>) -> Result<u64> {
        let Some(limit) = self.upgrade_wait else {
            return Ok(0);
        };
        until_quiet(limit, work, || self.tcp.bytes())?;
        tell_parent(UPGRADE_WAIT_OVER)?;
        // The parent reads both ends' CPU clocks, and then closes this process's input.
        io::copy(&mut io::stdin(), &mut io::sink())?;
        self.tcp.bytes()
    }

    pub fn tcp_bytes_since(&self, before: u64) -> Result<u64> {
        Ok(self.tcp.bytes()?.saturating_sub(before))
    }
}

pub fn tell_parent(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn until_quiet(
    limit: Duration,
    mut work: impl FnMut(Duration) -> Result<u64>,
    mut bytes_on_tcp: impl FnMut() -> Result<u64>,
) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < limit {
        let before = bytes_on_tcp()?;
        let moved = work(SLICE)?;
        if bytes_on_tcp()?.saturating_sub(before) <= moved / QUIET_DIVISOR {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use std::cell::Cell;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    pub fn brief_plan(port: u16) -> Plan {
        Plan {
            duration: Duration::from_millis(10),
            upgrade_wait: None,
            tcp: KernelSockets::to_port(port).unwrap(),
        }
    }

    /// A connected client and server, whose reads cannot hang a test, and a plan for the client.
    pub fn socket_pair() -> (TcpStream, TcpStream, Plan) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        for end in [&client, &server] {
            end.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        }
        let plan = brief_plan(listener.local_addr().unwrap().port());
        (client, server, plan)
    }

    /// How many slices of 1,000 bytes run, when TCP carries so many bytes of each.
    fn slices_run(limit: Duration, on_tcp: impl Fn(usize) -> u64) -> usize {
        let (mut slices, total) = (0, Cell::new(0));
        let work = |_| {
            total.set(total.get() + on_tcp(slices));
            slices += 1;
            Ok(1000)
        };
        until_quiet(limit, work, || Ok(total.get())).unwrap();
        slices
    }

    #[test]
    fn one_direction_off_tcp_is_not_enough() {
        let limit = Duration::from_secs(60);
        assert_eq!(slices_run(limit, |slice| [1000, 1000, 500, 10][slice]), 4);
    }

    #[test]
    fn a_connection_that_stays_on_tcp_is_given_up_on() {
        assert!(slices_run(SLICE, |_| 1000) > 0);
        assert_eq!(slices_run(Duration::ZERO, |_| 1000), 0);
    }
}
