//! The parsed value of every setting, and its default. `table.rs` has each one's name and syntax.

use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use rsocket_providers::Selection;

use super::filter::{Ports, Programs};

/// `RSOCKET_MODE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Start on TCP and upgrade.
    #[default]
    Auto,
    /// RDMA alone, as librdmacm does.
    Native,
    Off,
}

/// `RSOCKET_UPGRADE`: when a TCP connection starts to look for an RDMA path to its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Upgrade {
    #[default]
    Busy,
    Eager,
}

/// `RSOCKET_INLINE_CALLS`: what to do about system calls that a program makes without libc.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InlineCalls {
    /// Scan for such calls, and keep a process that has any on TCP.
    #[default]
    Check,
    /// The user knows that such calls touch no socket.
    Trust,
}

/// The verbosity of `RSOCKET_LOG`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub mode: Mode,
    pub upgrade: Upgrade,
    pub inline_calls: InlineCalls,
    pub ports: Ports,
    pub programs: Programs,
    pub providers: Selection,
    /// The networks whose hosts are trusted to be who their addresses say.
    pub networks: Vec<IpNet>,
    /// With a key file, a peer on another host must prove that it has the key, and `networks` only
    /// narrows which peers are tried.
    pub key_file: Option<PathBuf>,
    pub log_level: Level,
    /// Standard error when `None`.
    pub log_file: Option<PathBuf>,
    /// How many connections a process may upgrade, and how many bytes their rings may take.
    pub max_connections: usize,
    pub max_memory: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            upgrade: Upgrade::default(),
            inline_calls: InlineCalls::default(),
            ports: Ports::default(),
            programs: Programs::default(),
            providers: Selection::default(),
            networks: Vec::new(),
            key_file: None,
            log_level: Level::default(),
            log_file: None,
            // At two mappings each, this leaves the program half of the usual `vm.max_map_count`.
            max_connections: 16_384,
            max_memory: 1 << 30,
        }
    }
}

impl Settings {
    /// Whether any connection may upgrade through an RDMA device.
    pub fn allows_other_hosts(&self) -> bool {
        self.key_file.is_some() || !self.networks.is_empty()
    }

    /// Whether a connection to `peer` may upgrade through an RDMA device.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.networks.iter().any(|network| network.contains(&peer))
            || self.networks.is_empty() && self.key_file.is_some()
    }
}
