//! CPython's own tests give the same result, case by case, on kernel TCP and under the library.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, Scratch, Turn};
use rsocket_tests::sys::process::enter_private_network;

/// Debian's, which `libpython3.11-testsuite` belongs to.
const PYTHON: &str = "/usr/bin/python3.11";
const RUNNER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/run_cpython_suite.py");
const ASYNCIO_SUITE: &str = "/usr/lib/python3.11/test/test_asyncio";
const TIME_LIMIT: Duration = Duration::from_secs(10 * 60);

/// How many of a suite's connections must upgrade. Its threads race the handshake, so each floor
/// is at most half the usual count, where that leaves any.
enum Upgrades {
    AtLeast(usize),
    /// The module has no TCP connection that lasts a handshake, and tests only the hooks around one.
    NotExpected,
}

/// What one run of some modules left behind.
#[derive(Default)]
struct Run {
    /// A case, a tab and its result.
    results: BTreeSet<String>,
    /// unittest's own account of what went wrong.
    complaints: String,
    log: String,
}

impl Run {
    /// Each module has a process of its own, as under CPython's runner.
    fn of(modules: &[String], launcher: Launcher) -> Self {
        // Where this is not permitted, the suites choose free ports on the machine's loopback.
        let _ = enter_private_network();
        let mut run = Self::default();
        for module in modules {
            let directory = Scratch::create();
            let log = directory.path().join("log");
            fs::write(&log, "").expect("an empty log");
            let mut python = launcher.command(PYTHON);
            python
                .args(["-I", RUNNER, "results", module])
                .current_dir(directory.path())
                .env("RSOCKET_UPGRADE", "eager")
                .env("RSOCKET_LOG", format!("info:{}", log.display()))
                // Some cases look up names that do not exist. No name server need be asked.
                .env("RES_OPTIONS", "attempts:0");
            let finished = Job::start(&mut python).finish_within(TIME_LIMIT);
            finished.assert_success();
            let results = directory.read("results");
            run.results.extend(results.lines().map(String::from));
            run.complaints += &finished.stderr;
            run.log += &directory.read("log");
        }
        run
    }

    fn count(&self, result: &str) -> usize {
        let start = format!("\t{result}");
        let lines = self.results.iter();
        lines.filter(|line| line.contains(&start)).count()
    }

    /// The results that `other` does not share, each with its traceback if it has one.
    fn unlike(&self, other: &Self) -> String {
        let mut account = String::new();
        for line in self.results.difference(&other.results) {
            let case = line.split(['\t', ' ']).next().expect("a case");
            account += &format!("{line}\n");
            let complaints = self.complaints.split("\n=========").skip(1);
            account.extend(complaints.filter(|text| text.contains(&format!("({case})"))));
        }
        account
    }

    /// Connections whose two ends both report the upgrade.
    fn upgraded_connections(&self) -> usize {
        let upgrades = self.log.lines().filter_map(|line| {
            let (ends, _) = line.split_once("]: ")?.1.split_once(": upgraded")?;
            ends.split_once(" to ")
        });
        let ends: BTreeSet<_> = upgrades.collect();
        let is_matched = |&&(near, far): &&(&str, &str)| near < far && ends.contains(&(far, near));
        ends.iter().filter(is_matched).count()
    }
}

/// `passes` guards against two runs that agree because neither ran much.
fn compare(modules: &[String], passes: usize, upgrades: Upgrades) {
    let _turn = Turn::shared();
    let [oracle, preloaded] = std::thread::scope(|scope| {
        [Launcher::KernelTcp, Launcher::LdPreload]
            .map(|launcher| scope.spawn(move || Run::of(modules, launcher)))
            .map(|side| side.join().expect("a run to the end"))
    });
    let (passed, upgraded) = (oracle.count("passed"), preloaded.upgraded_connections());
    println!(
        "{}: {} results, {passed} passed, {} skipped; {upgraded} connections upgraded",
        modules.join(" "),
        oracle.results.len(),
        oracle.count("skipped"),
    );
    assert!(
        oracle.results == preloaded.results,
        "--- only on kernel TCP\n{}--- only under the library\n{}",
        oracle.unlike(&preloaded),
        preloaded.unlike(&oracle),
    );
    assert!(passed >= passes, "only {passed} cases passed");
    if let Upgrades::AtLeast(floor) = upgrades {
        assert!(upgraded >= floor, "only {upgraded} connections upgraded");
    }
}

fn compare_module(module: &str, passes: usize, upgrades: Upgrades) {
    compare(&[module.into()], passes, upgrades);
}

/// Modules of `test_asyncio` that make many TCP connections in little time.
const QUICK_ASYNCIO: [&str; 3] = ["test_sendfile", "test_sock_lowlevel", "test_streams"];

fn asyncio_modules(is_chosen: impl Fn(&str) -> bool) -> Vec<String> {
    let files = fs::read_dir(ASYNCIO_SUITE).expect("Debian's libpython3.11-testsuite");
    let names = files.filter_map(|file| {
        let name = file.expect("a file").file_name().into_string().ok()?;
        let module = name.strip_suffix(".py")?;
        (module.starts_with("test_") && is_chosen(module)).then(|| format!("test_asyncio.{module}"))
    });
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn test_asyncio_streams_and_sendfile() {
    let modules = asyncio_modules(|module| QUICK_ASYNCIO.contains(&module));
    compare(&modules, 150, Upgrades::AtLeast(20));
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn test_asyncio_remainder() {
    let modules = asyncio_modules(|module| !QUICK_ASYNCIO.contains(&module));
    compare(&modules, 1900, Upgrades::AtLeast(80));
}

/// The module's four connections send a few bytes or none, and never read.
#[test]
fn test_epoll() {
    compare_module("test_epoll", 10, Upgrades::NotExpected);
}

#[test]
fn test_httplib() {
    compare_module("test_httplib", 100, Upgrades::AtLeast(3));
}

/// The module polls pipes and files.
#[test]
#[ignore = "long: tests/run --full runs it"]
fn test_poll() {
    compare_module("test_poll", 7, Upgrades::NotExpected);
}

/// The module selects on pairs of Unix sockets.
#[test]
#[ignore = "long: tests/run --full runs it"]
fn test_selectors() {
    compare_module("test_selectors", 70, Upgrades::NotExpected);
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn test_socket() {
    compare_module("test_socket", 450, Upgrades::AtLeast(3));
}

/// One of its connections carries megabytes. The rest carry a line each way, or nothing.
#[test]
fn test_socketserver() {
    compare_module("test_socketserver", 25, Upgrades::AtLeast(1));
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn test_ssl() {
    compare_module("test_ssl", 160, Upgrades::AtLeast(50));
}
