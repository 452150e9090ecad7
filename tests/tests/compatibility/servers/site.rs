//! One test's network and folder, in which it starts programs and measures their traffic.

use std::cell::RefCell;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use rsocket_tests::harness::{Job, Launcher, Loopback, Scratch, bytes_carried, library};
use rsocket_tests::{LIBRARY, wait_until};

/// The least share of a payload that must leave TCP.
const FLOOR: f64 = 0.9;

/// The same for a sender that does not wait for replies. It spills to TCP whenever its reader falls
/// a ring behind, so its share depends on the reader's speed and on the size of TCP's buffers.
const FLOOD_FLOOR: f64 = 0.01;

/// How long a busy machine may take over a stretch of work.
const WORK_LIMIT: Duration = Duration::from_secs(90);

/// The user and group `nobody`, whom servers become when the test is root.
pub const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    KernelTcp,
    Preloaded,
}

pub struct Site {
    lane: Lane,
    ports: RefCell<Vec<u16>>,
    folder: Scratch,
    loopback: Loopback,
}

impl Site {
    pub fn open(lane: Lane) -> Self {
        let library = library();
        let site = Self {
            lane,
            ports: RefCell::default(),
            loopback: Loopback::reserve(),
            folder: Scratch::create(),
        };
        site.permit("", 0o755);
        // Another user may be unable to reach the checkout.
        site.write(LIBRARY, fs::read(library).expect("the library"));
        site
    }

    pub fn is_root(&self) -> bool {
        self.folder.path().metadata().expect("the folder").uid() == 0
    }

    /// A port that is free, and was not given out before.
    pub fn port(&self) -> u16 {
        let mut given = self.ports.borrow_mut();
        loop {
            let port = self.loopback.free_port();
            if !given.contains(&port) {
                given.push(port);
                return port;
            }
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        self.folder.read(name)
    }

    /// Writes a file that every user can read.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).expect("a scratch file");
        self.permit(name, 0o644);
    }

    fn permit(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).expect("chmod");
    }

    /// Waits for a program to write its process id into a file.
    pub fn process_id(&self, name: &str) -> u32 {
        let read = || {
            fs::read_to_string(self.path(name))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        wait_until(&format!("{name} is written"), || read().is_some());
        read().expect("a process id")
    }

    pub fn signal(&self, process: u32, signal: &str) {
        self.run(&format!("kill -{signal} {process}"));
    }

    /// A shell script that runs in the folder, on the site's lane.
    pub fn script(&self, script: &str) -> Command {
        let mut command = Launcher::KernelTcp.command("sh");
        command.args(["-c", script]).current_dir(self.folder.path());
        let path = env::var("PATH").expect("PATH");
        command.env("PATH", format!("{path}:/usr/sbin"));
        // Some clients read their settings there.
        command.env("HOME", self.folder.path());
        command.env("LC_ALL", "C").env("no_proxy", "*");
        if self.lane == Lane::Preloaded {
            command.env("LD_PRELOAD", self.path(LIBRARY));
        }
        for name in ["RSOCKET_LOG", "RSOCKET_UPGRADE"] {
            command.envs(env::var_os(name).map(|value| (name, value)));
        }
        command
    }

    /// One program, with the shell's quoting and redirection.
    pub fn command(&self, line: &str) -> Command {
        self.script(&format!("exec {line}"))
    }

    pub fn start(&self, line: &str) -> Job {
        Job::start(&mut self.command(line))
    }

    pub fn serve(&self, server: &mut Command, port: u16) -> Job {
        self.loopback.serve(server, port)
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        Job::run(&mut self.script(script)).output()
    }

    /// Runs `work`, which returns how many bytes of payload it moved, or fewer. All that crosses the
    /// loopback device counts as TCP's, headers and acknowledgements too, so the share errs low.
    #[track_caller]
    pub fn assert_share(&self, what: &str, work: impl FnOnce() -> u64) {
        self.assert_share_above(FLOOR, what, work);
    }

    #[track_caller]
    pub fn assert_share_of_flood(&self, what: &str, work: impl FnOnce() -> u64) {
        self.assert_share_above(FLOOD_FLOOR, what, work);
    }

    #[track_caller]
    fn assert_share_above(&self, floor: f64, what: &str, work: impl FnOnce() -> u64) {
        let before = bytes_carried();
        let payload = work();
        let carried = bytes_carried() - before;
        let share = 1.0 - carried as f64 / payload as f64;
        let summary = format!(
            "{what}, {:?}: {:.1}% off TCP ({carried} bytes crossed it for a payload of {payload})",
            self.lane,
            100.0 * share.max(0.0)
        );
        println!("{summary}");
        assert!(payload > 0, "{summary}");
        match self.lane {
            // Under a running load, a few replies are counted on the far side of a reading.
            Lane::KernelTcp => assert!(share < 0.01, "{summary}"),
            Lane::Preloaded => assert!(share >= floor, "{summary}"),
        }
    }
}

/// Waits for a condition that takes work to reach, or costs a process and a connection to check.
#[track_caller]
pub fn ask_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < WORK_LIMIT,
            "timed out waiting until {what}"
        );
        thread::sleep(Duration::from_millis(30));
    }
}
