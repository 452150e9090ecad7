//! The machine that a comparison ran on, and the CPUs that it gave the two ends.

use anyhow::{Context, Result};
use procfs::{CpuInfo, Current};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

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
