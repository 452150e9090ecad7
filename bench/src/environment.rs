//! Describes the host of a run, and sets the environment variables that put a child program on each transport.

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use procfs::{CpuInfo, Current};
use rsocket_core::config::settings::{MODE, Mode, NETWORKS, Settings};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::transport::Transport;

/// The values of `LD_PRELOAD` for children that run with and without `librsocket_preload.so`.
#[derive(Clone)]
pub struct PreloadLists {
    pub with_library: OsString,
    pub without_library: OsString,
}

pub const NO_LIBRDMACM: &str =
    "librspreload.so was not found; Debian has it in librdmacm1, and --librdmacm can name it";

/// What one host needs to put its end of a workload on each transport.
#[derive(Clone)]
pub struct Environment {
    lists: PreloadLists,
    pub librdmacm: Option<PathBuf>,
    /// The other end's host, which auto mode is told to trust.
    pub peer: Option<IpAddr>,
}

impl Environment {
    pub fn new(lists: &PreloadLists, librdmacm: Option<&Path>) -> Result<Self> {
        ensure!(
            Settings::from_env()?.mode != Mode::Native,
            "with RSOCKET_MODE=native, native mode would be reported as auto mode; \
             unset it and use --transports native"
        );
        let named = librdmacm.map(preloadable_path).transpose()?;
        Ok(Self {
            lists: lists.clone(),
            librdmacm: named.or_else(find_librdmacm),
            peer: None,
        })
    }

    /// Makes `command` use `transport`, which [`Transport::at`] has resolved for that end.
    pub fn apply(&self, transport: Transport, command: &mut Command) -> Result<()> {
        let lists = &self.lists;
        // Mode `off` stops a copy of the library that is loaded under another name, or system-wide.
        let (list, mode) = match transport {
            Transport::Rsocket => (lists.with_library.clone(), None),
            Transport::Native => (lists.with_library.clone(), Some("native")),
            Transport::Librdmacm => {
                let mut list = lists.without_library.clone();
                list.push(":");
                list.push(self.librdmacm.as_ref().context(NO_LIBRDMACM)?);
                (list, Some("off"))
            }
            _ => (lists.without_library.clone(), Some("off")),
        };
        command.env("LD_PRELOAD", list);
        command.envs(mode.map(|mode| (MODE, mode)));
        if let (Transport::Rsocket, Some(peer)) = (transport, self.peer)
            && Settings::from_env()?.networks.is_empty()
        {
            let bits = if peer.is_ipv4() { 32 } else { 128 };
            command.env(NETWORKS, format!("{peer}/{bits}"));
        }
        Ok(())
    }
}

fn preloadable_path(library: &Path) -> Result<PathBuf> {
    let (absolute, name) = (path::absolute(library)?, library.display());
    ensure!(library.is_file(), "--librdmacm: {name} is not a file");
    ensure!(
        !absolute.to_string_lossy().contains([' ', ':', '$']),
        "LD_PRELOAD cannot name {}, because the path has a space, a colon or a dollar sign",
        absolute.display()
    );
    Ok(absolute)
}

/// rdma-core installs `librspreload.so` in a folder that the loader does not search.
fn find_librdmacm() -> Option<PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let places = ["/usr/local", "/usr"].into_iter().flat_map(|prefix| {
        [&multiarch, "lib64", "lib"]
            .map(|folder| format!("{prefix}/{folder}/rsocket/librspreload.so"))
    });
    places.map(PathBuf::from).find(|path| path.is_file())
}

/// The machine that a comparison ran on, and the CPUs that it gave the two ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub kernel: String,
    /// Not every architecture names its processor.
    pub cpu_model: Option<String>,
    pub server_cpu: usize,
    pub client_cpu: usize,
}

impl Machine {
    /// Chooses the first two CPUs that this process may use, or the only one twice.
    pub fn inspect() -> Result<Self> {
        let allowed = sched_getaffinity(None).context("cannot list the usable CPUs")?;
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let server_cpu = cpus.next().context("no CPU is usable")?;
        let info = CpuInfo::current().ok();
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            cpu_model: info.and_then(|info| Some(info.model_name(0)?.to_owned())),
            server_cpu,
            client_cpu: cpus.next().unwrap_or(server_cpu),
        })
    }
}
