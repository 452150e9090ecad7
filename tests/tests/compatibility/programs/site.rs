//! The place where one test's programs run: a network, a directory and a log of the library's.

use std::fs;
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Loopback, Scratch, bytes_carried};
use rsocket_tests::wait_until;

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
/// Where `tests/run` installs what Debian does not have.
pub const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/tools");

/// Bytes on the loopback device for each byte of payload, if a connection is on its rings.
pub const ACCELERATED: Range<f64> = 0.0..0.1;
/// The same for an echo, of which each direction is half. Either is then over 90% off TCP.
pub const ACCELERATED_EACH_WAY: Range<f64> = 0.0..0.05;
/// The same, if it is on TCP. The device also counts headers and acknowledgements.
pub const ON_TCP: Range<f64> = 1.0..1.5;

pub struct Site {
    directory: Scratch,
    loopback: Loopback,
}

impl Site {
    pub fn reserve() -> Self {
        let site = Self {
            loopback: Loopback::reserve(),
            directory: Scratch::create(),
        };
        site.write("log", "");
        site
    }

    pub fn free_port(&self) -> u16 {
        self.loopback.free_port()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap_or_else(|error| panic!("{name}: {error}"));
    }

    /// Runs in the site's directory, and adds to its log.
    pub fn command(&self, launcher: Launcher, words: &[impl AsRef<str>]) -> Command {
        let mut command = launcher.command(words[0].as_ref());
        command
            .args(words[1..].iter().map(AsRef::as_ref))
            .current_dir(self.directory.path())
            .env("RSOCKET_LOG", self.log_setting());
        command
    }

    /// A preloaded command from a line whose words are separated by spaces.
    pub fn preloaded(&self, line: &str) -> Command {
        let words: Vec<_> = line.split_whitespace().collect();
        self.command(Launcher::LdPreload, &words)
    }

    pub fn log_setting(&self) -> String {
        format!("debug:{}", self.path("log").display())
    }

    pub fn serve(&self, server: &mut Command, port: u16) -> Job {
        self.loopback.serve(server, port)
    }

    /// Runs `work`, which returns how many bytes of payload it moved. Returns how many the kernel
    /// carried for each of those.
    pub fn carried(&self, what: &str, work: impl FnOnce() -> u64) -> f64 {
        let before = bytes_carried();
        let payload = work();
        let carried = (bytes_carried() - before) as f64 / payload as f64;
        println!("{what}: TCP carried {carried:.3} of {payload} bytes");
        carried
    }

    #[track_caller]
    pub fn assert_carried(&self, what: &str, expected: Range<f64>, work: impl FnOnce() -> u64) {
        let carried = self.carried(what, work);
        assert!(
            expected.contains(&carried),
            "{what}: {carried:.3} is not in {expected:?}"
        );
    }

    /// Whether one line of the log has all these words.
    pub fn has_logged(&self, words: &[&str]) -> bool {
        let says_it = |line: &str| words.iter().all(|word| line.contains(word));
        self.directory.read("log").lines().any(says_it)
    }

    /// Waits, since a server's process may outlast its client.
    #[track_caller]
    pub fn assert_logged(&self, words: &[&str]) {
        wait_until(&format!("the log says {words:?}"), || {
            self.has_logged(words)
        });
    }

    /// Also removes the copy, so that it cannot stand in for a later one.
    #[track_caller]
    pub fn assert_copy(&self, name: &str, original: &[u8]) {
        let copy = fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(
            copy == original,
            "{name} has {} bytes for {}, and the first wrong one is {:?}",
            copy.len(),
            original.len(),
            copy.iter().zip(original).position(|(a, b)| a != b)
        );
        fs::remove_file(self.path(name)).expect("the copy's removal");
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("--- the library's log\n{}", self.directory.read("log"));
        }
    }
}

/// Bytes that neither repeat nor compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let mut source = fs::File::open("/dev/urandom").expect("/dev/urandom");
    source.read_exact(&mut bytes).expect("noise");
    bytes
}
