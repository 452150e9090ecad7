//! The ways in which a differential test runs a program under the library.

use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use super::Launcher;
use super::job::TIME_LIMIT;
use crate::{NIC_ADDRESS, NIC_ADDRESS6};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Default,
    /// Moves the upgrade into the calls that a program makes first.
    Eager,
    /// Connects to this host's own address on `TEST_DEVICE`. No provider but `ibverbs` is allowed,
    /// so whatever leaves TCP has crossed the device.
    Nic,
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: see tests/run --help"))
}

impl Setting {
    pub const ON_ONE_HOST: [Self; 2] = [Self::Default, Self::Eager];

    /// The lab's hosts are emulated.
    pub fn time_limit(self) -> Duration {
        match self {
            Self::Nic => 4 * TIME_LIMIT,
            Self::Default | Self::Eager => TIME_LIMIT,
        }
    }

    /// The oracle gets the same variables, so that it uses the same addresses.
    pub fn command(self, launcher: Launcher, program: impl AsRef<OsStr>) -> Command {
        let mut command = launcher.command(program);
        match self {
            Self::Default => &mut command,
            Self::Eager => command.env("RSOCKET_UPGRADE", "eager"),
            Self::Nic => {
                let addresses = ["TEST_ADDRESS", "TEST_ADDRESS6"].map(variable);
                command
                    .env("RSOCKET_PROVIDERS", "ibverbs")
                    .env("RSOCKET_NETWORKS", addresses.join(","))
                    .envs([NIC_ADDRESS, NIC_ADDRESS6].into_iter().zip(addresses))
            }
        };
        command
    }
}
