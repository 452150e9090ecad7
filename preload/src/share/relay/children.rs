//! Tells the relays among a process's children from the program's own.
//!
//! A descendant, or this process's last program, may have started a relay, so relays are known by their name in
//! `/proc`. That `/proc` may belong to an outer PID namespace, whose pids differ from ours.

use rsocket_core::config::stats::RELAY;

use crate::sys::lines::value_after;
use crate::sys::proc;

pub struct Children {
    /// This process's pid in `/proc`.
    parent: i32,
    /// How many PID namespaces below that of `/proc` ours is.
    depth: usize,
}

/// A process's pids, from the namespace of `/proc` inwards.
fn pids_of(process: &str) -> Option<Vec<i32>> {
    let parse = |list: &str| Some(list.split_whitespace().flat_map(str::parse).collect());
    value_after(&format!("/proc/{process}/status"), "NSpid:", parse)
}

impl Children {
    /// `None` if `/proc` does not show this process.
    pub fn of_this_process() -> Option<Self> {
        let pids = pids_of("self")?;
        let (&parent, inner) = pids.split_first()?;
        let depth = inner.len();
        Some(Self { parent, depth })
    }

    pub fn is_relay(&self, pid: i32) -> bool {
        match self.depth {
            0 => self.has_relay_name(&pid.to_string()),
            _ => self.list(|child| child == pid).contains(&(pid, true)),
        }
    }

    /// The pids that `is_child` accepts, and whether each is a relay. This lists every process in `/proc`.
    pub fn list(&self, is_child: impl Fn(i32) -> bool) -> Vec<(i32, bool)> {
        let mut children = Vec::new();
        let listed = proc::each_process(|process| {
            let pid = self.pid_here(process).filter(|&pid| is_child(pid));
            children.extend(pid.map(|pid| (pid, self.has_relay_name(process))));
            Ok(())
        });
        listed.map_or(Vec::new(), |()| children)
    }

    fn pid_here(&self, process: &str) -> Option<i32> {
        if self.depth == 0 {
            return process.parse().ok();
        }
        // A process in a neighbouring namespace may have the same pid there.
        let is_child = proc::name_and_parent(process)?.1 == self.parent;
        is_child.then(|| pids_of(process)?.get(self.depth).copied())?
    }

    fn has_relay_name(&self, process: &str) -> bool {
        proc::name_and_parent(process).is_some_and(|(name, parent)| {
            parent == self.parent && name.as_bytes() == RELAY.to_bytes()
        })
    }
}
