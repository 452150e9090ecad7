//! What `/proc` says of a process.

use std::fs;
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessInfo(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holdings {
    pub descriptors: usize,
    /// Each upgraded connection maps two.
    pub arenas: usize,
}

impl ProcessInfo {
    /// Every live process that runs this file. A relay still runs its maker's.
    pub fn running(program: &Path) -> Vec<Self> {
        let entries = fs::read_dir("/proc").expect("/proc").flatten();
        entries
            .filter(|entry| {
                fs::read_link(entry.path().join("exe")).is_ok_and(|file| file == program)
            })
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
            .collect()
    }

    /// Empty once the process has gone.
    pub fn file(self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.0)).unwrap_or_default()
    }

    pub fn holdings(self) -> Holdings {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.0));
        Holdings {
            descriptors: descriptors.map_or(0, Iterator::count),
            arenas: (self.file("maps").lines())
                .filter(|line| line.contains("/memfd:") && !line.contains("status of"))
                .count(),
        }
    }

    /// A number from the process's `status` file.
    #[track_caller]
    pub fn status(self, name: &str) -> usize {
        let status = self.file("status");
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        let number = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
        number.expect("a process that is running")
    }

    /// The state of each thread, and how often it has slept.
    fn threads(self) -> String {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0))
            .into_iter()
            .flatten();
        let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
        let text: String = threads.flatten().flat_map(read).collect();
        let wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt");
        text.split_inclusive('\n').filter(wanted).collect()
    }

    pub fn is_stopped(self) -> bool {
        let threads = self.threads();
        threads.matches("stopped").count() == threads.matches("State").count().max(1)
    }

    /// Whether every thread sleeps, and none is woken for a moment.
    pub fn is_at_rest(self) -> bool {
        let before = self.threads();
        std::thread::sleep(Duration::from_millis(5));
        !before.contains("running") && self.threads() == before
    }
}
