//! Tells the relays among a process's children from the program's own.
//!
//! A descendant may have started them, or this process's last program, so they are known by their
//! name in `/proc`. That may be an outer PID namespace's, with other numbers than ours.

use rustix::io::read;

use crate::sys::proc;

pub struct Children {
    /// This process's pid in `/proc`.
    parent: i32,
    /// How many PID namespaces below that of `/proc` ours is.
    depth: usize,
}

/// A process's pids, from the namespace of `/proc` inwards.
fn pids_of(process: &str) -> Option<Vec<i32>> {
    let (file, mut text) = (format!("/proc/{process}/status"), vec![0; 4096]);
    let len = read(proc::open_to_read(file).ok()?, &mut text[..]).ok()?;
    let text = String::from_utf8_lossy(&text[..len]);
    let pids = text.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    Some(pids.split_whitespace().flat_map(str::parse).collect())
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
            0 => self.names_relay(&pid.to_string()),
            _ => self.list(|child| child == pid).contains(&(pid, true)),
        }
    }

    /// The pids that `is_child` accepts, and whether each is a relay. It looks at every process.
    pub fn list(&self, is_child: impl Fn(i32) -> bool) -> Vec<(i32, bool)> {
        let mut children = Vec::new();
        let listed = proc::each_process(|process| {
            let pid = self.pid_here(process).filter(|&pid| is_child(pid));
            children.extend(pid.map(|pid| (pid, self.names_relay(process))));
            Ok(())
        });
        listed.map_or(Vec::new(), |()| children)
    }

    fn pid_here(&self, process: &str) -> Option<i32> {
        if self.depth == 0 {
            return process.parse().ok();
        }
        // A process in a neighbouring namespace may have the same pid there.
        let is_child = proc::status(process).ok()?.parent == self.parent;
        is_child.then(|| pids_of(process)?.get(self.depth).copied())?
    }

    fn names_relay(&self, process: &str) -> bool {
        proc::status(process).is_ok_and(|status| {
            status.parent == self.parent && status.name.as_bytes() == super::NAME.to_bytes()
        })
    }
}
