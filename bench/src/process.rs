//! A child process that is pinned to one CPU, is waited for with a timeout, and dies with this one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::{interruption, sys};

/// How much of a failed child's output an error quotes.
const QUOTED_LINES: usize = 8;
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
pub const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct PinnedChild {
    role: &'static str,
    child: Child,
    // Files, not pipes: nobody has to wake up to drain them while a round is timed.
    stdout: File,
    stderr: File,
    /// The signal that ends the child. `None` once the child has been reaped.
    stop: Option<Signal>,
    /// Zero until the child has been reaped.
    cpu_time: Duration,
    uncounted_cpu_time: Duration,
}

impl PinnedChild {
    pub fn spawn(
        role: &'static str,
        mut command: Command,
        cpu: usize,
        stop: Signal,
    ) -> Result<Self> {
        let stdout = File::from(memfd_create("stdout", MemfdFlags::CLOEXEC)?);
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        sys::confine(&mut command, cpu, stop);
        let child = command
            .stdin(Stdio::piped())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            role,
            child,
            stdout,
            stderr,
            stop: Some(stop),
            cpu_time: Duration::ZERO,
            uncounted_cpu_time: Duration::ZERO,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sleeps until the child ends, and says whether it did. Fails if the run is interrupted.
    pub fn ends_within(&self, timeout: Duration) -> Result<bool> {
        self.poll_exit(timeout, interruption::check)
    }

    fn poll_exit(&self, timeout: Duration, check_interrupt: fn() -> Result<()>) -> Result<bool> {
        let pidfd = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())
            .context("cannot watch a child process (pidfd_open)")?;
        let timeout = timeout.try_into()?;
        loop {
            check_interrupt()?;
            match poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&timeout)) {
                Err(Errno::INTR) => {}
                ready => return Ok(ready? > 0),
            }
        }
    }

    /// Waits for a line of output that starts with `prefix`, and returns the rest of that line.
    pub fn wait_for_line(&mut self, prefix: &str, timeout: Duration) -> Result<String> {
        let started = Instant::now();
        while started.elapsed() < timeout {
            let has_ended = self.ends_within(POLL_INTERVAL)?;
            let output = contents(&self.stdout);
            let mut lines = output.split_inclusive('\n').filter(|it| it.ends_with('\n'));
            if let Some(rest) = lines.find_map(|line| line.strip_prefix(prefix)) {
                return Ok(rest.trim().to_owned());
            }
            if has_ended {
                return Err(self.stop_with_error(&format!("ended before it {prefix}")));
            }
        }
        Err(self.stop_with_error(&format!("had not {prefix} after {timeout:.0?}")))
    }

    /// The child's standard error so far.
    pub fn log(&self) -> String {
        contents(&self.stderr)
    }

    /// Leaves what the child has used so far out of [`Self::cpu_time`].
    pub fn restart_cpu_time(&mut self) -> Result<()> {
        self.uncounted_cpu_time = sys::cpu_time_of(self.id()).context("cannot read a CPU clock")?;
        Ok(())
    }

    /// User and system time, once the child has been ended.
    pub fn cpu_time(&self) -> Duration {
        self.cpu_time.saturating_sub(self.uncounted_cpu_time)
    }

    /// Closes the child's standard input, waits for it to succeed, and returns its standard output.
    pub fn finish(&mut self, timeout: Duration) -> Result<String> {
        self.child.stdin = None;
        if !self.ends_within(timeout)? {
            return Err(self.stop_with_error(&format!("did not finish in {timeout:.0?}")));
        }
        let status = self.reap()?;
        if !status.success() {
            return Err(self.stop_with_error(&format!("failed ({status})")));
        }
        Ok(contents(&self.stdout))
    }

    /// Ends the child, and describes `problem` with the end of the child's output.
    pub fn stop_with_error(&mut self, problem: &str) -> anyhow::Error {
        self.stop();
        let output = contents(&self.stdout) + &self.log();
        anyhow!("the {} {problem}{}", self.role, quote_end(&output))
    }

    pub fn stop(&mut self) {
        let Some(signal) = self.stop else { return };
        let _ = kill_process(Pid::from_child(&self.child), signal);
        if !self.poll_exit(STOP_TIMEOUT, || Ok(())).unwrap_or(false) {
            let _ = self.child.kill();
        }
        let _ = self.reap();
    }

    fn reap(&mut self) -> Result<ExitStatus> {
        let before = sys::reaped_cpu_time();
        self.stop = None;
        let status = self.child.wait()?;
        self.cpu_time += sys::reaped_cpu_time()? - before?;
        Ok(status)
    }
}

impl Drop for PinnedChild {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A child's output so far. Leaves alone the file's offset, which a running child shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().map_or(0, |file| file.len() as usize)];
    match file.read_exact_at(&mut bytes, 0) {
        Ok(()) => String::from_utf8_lossy(&bytes).into_owned(),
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
    use crate::environment::Machine;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn shell(script: &str) -> PinnedChild {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        let cpu = Machine::inspect().unwrap().client_cpu;
        PinnedChild::spawn("client", command, cpu, Signal::KILL).unwrap()
    }

    #[test]
    fn a_child_runs_on_its_cpu_alone() {
        let output = shell("grep Cpus_allowed_list /proc/self/status").finish(TIMEOUT);
        let cpu = Machine::inspect().unwrap().client_cpu;
        assert_eq!(output.unwrap(), format!("Cpus_allowed_list:\t{cpu}\n"));
    }

    #[test]
    fn a_failure_has_the_status_and_the_end_of_the_output() {
        let error = shell("echo broken >&2; exit 3").finish(TIMEOUT);
        assert_eq!(
            error.unwrap_err().to_string(),
            "the client failed (exit status: 3)\n  | broken"
        );
    }

    #[test]
    fn only_a_whole_line_is_an_announcement() {
        let mut child = shell("echo noise; echo listened 80; printf 'connected 1'");
        assert_eq!(child.wait_for_line("listened", TIMEOUT).unwrap(), "80");
        let error = child.wait_for_line("connected", TIMEOUT).unwrap_err();
        assert!(error.to_string().contains("ended before it connected"));
    }

    #[test]
    fn a_child_that_times_out_is_killed_and_reaped() {
        let mut child = shell("exec sleep 600");
        let entry = format!("/proc/{}", child.id());
        let error = child.finish(Duration::from_millis(20)).unwrap_err();
        assert_eq!(error.to_string(), "the client did not finish in 20ms");
        assert!(!Path::new(&entry).exists());
    }
}
