//! The machine that a comparison ran on, and the CPUs that it gave the two ends.

use std::fs;

use anyhow::{Context, Result};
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
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            cpu_model: cpu_model(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()),
            server_cpu,
            client_cpu: cpus.next().unwrap_or(server_cpu),
        })
    }
}

fn cpu_model(cpuinfo: &str) -> Option<String> {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let (_, model) = fields.find(|(key, _)| key.trim() == "model name")?;
    Some(model.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_is_read_where_there_is_one() {
        let x86 = "processor\t: 0\nmodel\t\t: 85\nmodel name\t: Some CPU @ 2.50GHz\n";
        assert_eq!(cpu_model(x86).as_deref(), Some("Some CPU @ 2.50GHz"));
        assert_eq!(cpu_model("processor\t: 0\nCPU part\t: 0xd0c\n"), None);
    }
}
