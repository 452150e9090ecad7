//! The ways in which a differential test runs a program under the library.

use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use super::job::TIME_LIMIT;
use super::{Launcher, c_library};
use crate::{NATIVE_SOCKETS, NIC_ADDRESS, NIC_ADDRESS6};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Default,
    /// Moves the upgrade into the calls that a program makes first.
    Eager,
    /// Connects to this host's own address on `TEST_DEVICE`. No provider but `ibverbs` is allowed,
    /// so whatever leaves TCP has crossed the device.
    Nic,
    /// `RSOCKET_MODE=native`, on shared memory.
    Native,
    /// The C library in the preloaded one's place, behind `c/plugins/to_rsockets.c`.
    CApi,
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
            _ => TIME_LIMIT,
        }
    }

    /// The oracle gets the same variables, so that it uses the same addresses.
    pub fn command(self, launcher: Launcher, program: impl AsRef<OsStr>) -> Command {
        let mut command = launcher.command(program);
        match self {
            Self::Default => &mut command,
            Self::Eager => command.env("RSOCKET_UPGRADE", "eager"),
            Self::Native => command.envs([(NATIVE_SOCKETS, "1"), ("RSOCKET_MODE", "native")]),
            Self::CApi => {
                if launcher == Launcher::LdPreload {
                    let shim = concat!(env!("C_PROGRAMS"), "/to_rsockets.so");
                    command.env("LD_PRELOAD", format!("{shim} {}", c_library().display()));
                }
                command.env(NATIVE_SOCKETS, "1")
            }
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
