//! The settings that put a program under one library or another.

use crate::host::{BOTH_HOSTS, Family};
use rsocket_tests::harness::library;
use std::env::consts::ARCH;
use std::path::Path;

/// `NAME=VALUE` words. A later one overrides an earlier one.
pub type Settings = Vec<String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// No library: a case that passes here asks nothing that Linux does not give.
    KernelTcp,
    Device(&'static str),
}

impl Provider {
    pub fn of_test(name: &'static str) -> Self {
        match name.trim_end_matches("_full_run") {
            "kernel_tcp" => Self::KernelTcp,
            provider => Self::Device(provider),
        }
    }

    /// Auto mode, with the two hosts trusting each other.
    pub fn auto(self, family: Family) -> Settings {
        let bits = match family {
            Family::V4 => 32,
            Family::V6 => 128,
        };
        let networks = BOTH_HOSTS.map(|host| format!("{}/{bits}", host.address(family)));
        self.with(format!("RSOCKET_NETWORKS={}", networks.join(",")))
    }

    pub fn native(self) -> Settings {
        self.with("RSOCKET_MODE=native".into())
    }

    /// What the log says of an upgrade.
    pub fn upgraded(self) -> String {
        match self {
            Self::KernelTcp => panic!("nothing upgrades without the library"),
            Self::Device(name) => format!("upgraded, on {name}"),
        }
    }

    fn with(self, setting: String) -> Settings {
        match self {
            Self::KernelTcp => Settings::new(),
            Self::Device(name) => vec![
                format!("LD_PRELOAD={}", library().display()),
                format!("RSOCKET_PROVIDERS={name}"),
                "RSOCKET_LOG=info".into(),
                setting,
            ],
        }
    }
}

pub fn without(name: &str, mut settings: Settings) -> Settings {
    settings.retain(|setting| !setting.starts_with(name));
    settings
}

pub fn librspreload() -> Settings {
    let folders = [format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into()];
    let paths = folders.map(|folder| format!("{folder}/rsocket/librspreload.so"));
    let path = paths.iter().find(|path| Path::new(path).exists());
    let path = path.expect("librspreload.so, from the package librdmacm1");
    vec![format!("LD_PRELOAD={path}")]
}
