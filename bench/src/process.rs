//! A child that is pinned to one CPU, is waited for with a time-out, and cannot outlive us.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::sys;

/// How much of a failed child's output an error quotes.
const QUOTED_LINES: usize = 8;

pub struct Process {
    role: &'static str,
    child: Child,
    // Files, not pipes: nobody has to wake up to drain them while a round is timed.
    stdout: File,
    stderr: File,
}

impl Process {
    pub fn spawn(role: &'static str, mut command: Command, cpu: usize) -> Result<Self> {
        let stdout = File::from(memfd_create("stdout", MemfdFlags::CLOEXEC)?);
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        sys::confine(&mut command, cpu);
        let child = command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            role,
            child,
            stdout,
            stderr,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sleeps until the child ends, and says whether it did.
    pub fn ends_within(&self, limit: Duration) -> Result<bool> {
        let pidfd = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())
            .context("cannot watch a child process (pidfd_open)")?;
        let limit = limit.try_into()?;
        let ready = retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&limit)));
        Ok(ready? > 0)
    }

    /// Waits for the child to succeed, and returns its standard output.
    pub fn finish(mut self, limit: Duration) -> Result<String> {
        if !self.ends_within(limit)? {
            return Err(self.failure(&format!("did not finish in {limit:.0?}")));
        }
        let status = self.child.wait()?;
        if !status.success() {
            return Err(self.failure(&format!("failed ({status})")));
        }
        Ok(contents(&self.stdout))
    }

    /// Ends the child, and describes `problem` with the child's last words.
    pub fn failure(&mut self, problem: &str) -> anyhow::Error {
        self.stop();
        let output = contents(&self.stdout) + &contents(&self.stderr);
        anyhow!("the {} {problem}{}", self.role, quote_end(&output))
    }

    /// What the child wrote to standard error, quoted, once it has been ended.
    pub fn last_complaints(mut self) -> String {
        self.stop();
        quote_end(&contents(&self.stderr))
    }

    fn stop(&mut self) {
        // Both calls know when the child has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Only for a child that has ended: it shares the file's offset.
fn contents(mut file: &File) -> String {
    let mut bytes = Vec::new();
    match file.rewind().and_then(|()| file.read_to_end(&mut bytes)) {
        Ok(_) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(error) => format!("(its output cannot be read: {error})\n"),
    }
}

/// The last lines of `output`, each on a new, indented line.
pub fn quote_end(output: &str) -> String {
    let lines: Vec<_> = output.lines().filter(|line| !line.is_empty()).collect();
    let end = &lines[lines.len().saturating_sub(QUOTED_LINES)..];
    end.iter().flat_map(|line| ["\n  | ", line]).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::machine::Machine;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn shell(script: &str) -> Process {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Process::spawn("client", command, Machine::inspect().unwrap().client_cpu).unwrap()
    }

    #[test]
    fn a_child_runs_on_its_cpu_alone() {
        let output = shell("grep Cpus_allowed_list /proc/self/status").finish(PATIENCE);
        let cpu = Machine::inspect().unwrap().client_cpu;
        assert_eq!(output.unwrap(), format!("Cpus_allowed_list:\t{cpu}\n"));
    }

    #[test]
    fn a_failure_has_the_status_and_the_last_words() {
        let error = shell("echo broken >&2; exit 3").finish(PATIENCE);
        assert_eq!(
            error.unwrap_err().to_string(),
            "the client failed (exit status: 3)\n  | broken"
        );
    }

    #[test]
    fn a_child_that_overstays_is_killed_and_reaped() {
        let child = shell("exec sleep 600");
        let entry = format!("/proc/{}", child.id());
        let error = child.finish(Duration::from_millis(20)).unwrap_err();
        assert_eq!(error.to_string(), "the client did not finish in 20ms");
        assert!(!Path::new(&entry).exists());
    }
}
