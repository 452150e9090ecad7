//! A case's threads, descriptors and other processes.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread::{Scope, ScopedJoinHandle};
use std::{env, fs};

use super::{CARRIER, CASE, command_for, scaled, until};

const CALL: &str = "TEST_CALL";

pub fn limit_time() {
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(scaled(60, 120) as u32) };
}

/// A second process that runs the same case, and finds its part through [`called_to`].
pub struct Peer(pub Child);

impl Peer {
    pub fn start(to: SocketAddr) -> Self {
        Self(Self::command(to).spawn().unwrap())
    }

    pub fn command(to: SocketAddr) -> Command {
        let mut command = command_for(&env::var(CASE).unwrap());
        command.env(CALL, to.to_string()).stdout(Stdio::null());
        command
    }

    /// Its provider is the first of `providers` that reaches this host.
    pub fn start_on_other_host(to: SocketAddr, providers: &str) -> Self {
        let shell = env::var("TEST_PEER_SHELL").expect("TEST_PEER_SHELL");
        let (near, mut words) = (Self::command(to), shell.split_whitespace());
        let mut far = Command::new(words.next().unwrap());
        far.args(words).arg("env");
        far.args([CARRIER, CASE].map(|name| format!("{name}={}", env::var(name).unwrap())));
        far.args([
            format!("{CALL}={to}"),
            format!("RSOCKET_PROVIDERS={providers}"),
        ]);
        Self(
            far.arg(near.get_program())
                .args(near.get_args())
                .spawn()
                .unwrap(),
        )
    }

    pub fn kill(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

/// In a [`Peer`], the address that it is to call.
pub fn called_to() -> Option<SocketAddr> {
    env::var(CALL).ok().map(|to| to.parse().unwrap())
}

pub fn this_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// A thread that has ended counts too, so that its result can tell what went wrong.
pub fn is_asleep(thread: i32) -> bool {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status"));
    status.map_or(true, |status| status.contains("State:\tS"))
}

/// Starts `call` on a thread, and returns once that sleeps in the kernel.
#[track_caller]
pub fn blocked<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    call: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let (tell, told) = mpsc::channel();
    let handle = scope.spawn(move || {
        tell.send(this_thread()).unwrap();
        call()
    });
    let thread = told.recv().unwrap();
    until(|| is_asleep(thread));
    assert!(!handle.is_finished(), "the call did not wait");
    handle
}

/// Runs `work` while the service thread is stuck. Its regular rounds would hide a lost wake-up,
/// which now hangs. No connection can be made meanwhile.
pub fn without_service<T>(work: impl FnOnce() -> T) -> T {
    use rsocket_core::engine::api::SocketHandle;
    use rsocket_core::engine::native::Options;
    let providers = rsocket_core::config::settings::Settings::providers_from_env().unwrap();
    let decoy = SocketHandle::new(Options::new(providers)).unwrap();
    let mut held = decoy.lock().unwrap();
    held.bind(super::any_port()).unwrap();
    // This calls the service, which then waits for the lock.
    held.listen(1).unwrap();
    work()
}

pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Rings, regions and a device's queues are all mapped shared.
pub fn shared_mappings() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" rw-s ")).count()
}

/// Whether the library's one thread is running. A new one has its parent's name for a moment.
pub fn has_service() -> bool {
    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|task| fs::read(task.path().join("comm")).is_ok_and(|name| name == b"rsocket\n"))
}
