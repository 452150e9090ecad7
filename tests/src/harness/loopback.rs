//! The loopback network as a place to start servers and to count what crosses it.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use super::{Job, Launcher, Turn};
use crate::sys::process::enter_private_network;
use crate::wait_until;

/// The state, as the kernel's tables print it.
const LISTEN: &str = "0A";

pub struct Loopback {
    _turn: Turn,
}

impl Loopback {
    /// Gives this thread a network of its own where that is permitted. Elsewhere it shares the
    /// machine's, whose other traffic can fail an accelerated test but never pass one.
    pub fn reserve() -> Self {
        let turn = Turn::alone();
        if let Err(error) = enter_private_network() {
            println!("counting on the machine's own loopback device: {error:?}");
        }
        Self { _turn: turn }
    }

    pub fn free_port(&self) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        listener.local_addr().expect("its address").port()
    }

    /// Starts a server and waits until it listens, without costing it a connection.
    pub fn serve(&self, server: &mut Command, port: u16) -> Job {
        let server = Job::start(server);
        let listening = format!(":{port:04X}");
        wait_until("the server listens", || {
            assert!(
                server.is_running(),
                "the server ended: {}",
                server.describe()
            );
            let sockets = network_table("tcp") + &network_table("tcp6");
            sockets.lines().any(|socket| {
                let columns: Vec<_> = socket.split_whitespace().collect();
                columns[1].ends_with(&listening) && columns[3] == LISTEN
            })
        });
        server
    }

    /// Runs `work`, which returns how many bytes of payload it moved. By the kernel's count, under
    /// a tenth as many may cross the device with the library, and all of them must without it.
    #[track_caller]
    pub fn assert_lane(&self, launcher: Launcher, work: impl FnOnce() -> u64) {
        let before = bytes_carried();
        let payload = work();
        let carried = bytes_carried() - before;
        let summary =
            format!("{launcher:?}: {carried} bytes crossed TCP for a payload of {payload}");
        match launcher {
            Launcher::KernelTcp => assert!(payload > 0 && carried >= payload, "{summary}"),
            _ => assert!(carried < payload / 10, "{summary}"),
        }
    }
}

fn network_table(name: &str) -> String {
    fs::read_to_string(format!("/proc/thread-self/net/{name}")).expect("the kernel's table")
}

/// The bytes that have crossed loopback, with headers and acknowledgements.
pub fn bytes_carried() -> u64 {
    let devices = network_table("dev");
    let counters = devices
        .lines()
        .find_map(|line| line.trim_start().strip_prefix("lo:"));
    let bytes = counters.and_then(|counters| counters.split_whitespace().next());
    bytes
        .and_then(|bytes| bytes.parse().ok())
        .expect("the loopback device's byte count")
}
