//! Servers with many busy clients, in a memory cgroup a little larger than they need on TCP.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{fs, process};

use rsocket_tests::wait_until;

use crate::servers::site::{Lane, Site};
use crate::servers::web::{Document, Wrk};

const CLIENTS: usize = 900;
/// Twice what it takes to upgrade.
const REQUESTS: usize = CLIENTS * 200;

/// A memory cgroup below this process's own, with its version's names for the limit and the peak.
struct Cgroup(PathBuf, [&'static str; 2]);

impl Cgroup {
    fn create(name: &str) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path_after = |mark| own.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let (parent, files) = match path_after(":memory:") {
            Some(path) => (
                format!("/memory{path}"),
                ["memory.limit_in_bytes", "memory.max_usage_in_bytes"],
            ),
            None => (path_after("0::")?.into(), ["memory.max", "memory.peak"]),
        };
        let folder = format!("/sys/fs/cgroup{parent}/test-{}-{name}", process::id());
        fs::create_dir(&folder).ok()?;
        Some(Self(folder.into(), files)).filter(|cgroup| cgroup.0.join(files[1]).exists())
    }

    fn peak(&self) -> u64 {
        let text = fs::read_to_string(self.0.join(self.1[1])).expect("the peak");
        text.trim().parse().expect("a number")
    }

    /// A script that runs the server in this cgroup, with the usual limit on descriptors.
    fn script(&self, server: &str) -> String {
        let list = self.0.join("cgroup.procs");
        format!(
            "echo $$ > {} && ulimit -n 1024 && exec {server}",
            list.display()
        )
    }

    /// How many of its processes' connections are on rings, each of which has two mappings.
    fn upgraded(&self) -> usize {
        let list = fs::read_to_string(self.0.join("cgroup.procs")).expect("its processes");
        let maps = list
            .lines()
            .flat_map(|id| fs::read_to_string(format!("/proc/{id}/maps")));
        maps.map(|maps| maps.matches("/memfd:rsocket ").count())
            .sum::<usize>()
            / 2
    }

    /// Runs `load`, and returns the most connections that were seen on rings meanwhile.
    fn most_upgraded_during(&self, load: impl FnOnce()) -> usize {
        let (running, ended) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let watcher = scope.spawn(move || {
                let (mut most, pause) = (0, std::time::Duration::from_millis(100));
                while ended.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                    most = self.upgraded().max(most);
                }
                most
            });
            let running = running;
            load();
            drop(running);
            watcher.join().expect("the watcher")
        })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        wait_until("the cgroup is empty", || fs::remove_dir(&self.0).is_ok());
    }
}

/// `serve` checks every request, and returns how many connections were on rings.
fn serves_within_a_fifth_more(name: &str, serve: fn(&Site, &Cgroup) -> usize) {
    let Some(unlimited) = Cgroup::create(name) else {
        // Past the test runner's capture.
        let _ = writeln!(
            io::stderr(),
            "WARNING: {name} was not tested: no memory cgroup can be made"
        );
        return;
    };
    assert_eq!(serve(&Site::open(Lane::KernelTcp), &unlimited), 0);
    let needed = unlimited.peak();

    let limited = Cgroup::create(&format!("{name}-limited")).expect("a second cgroup");
    let limit = needed + needed / 5;
    fs::write(limited.0.join(limited.1[0]), limit.to_string()).expect("a limit");
    let upgraded = serve(&Site::open(Lane::Preloaded), &limited);
    let peak = limited.peak();
    println!(
        "{name}: {needed} bytes on TCP, {peak} preloaded with {upgraded} connections on rings"
    );
    assert!(upgraded > 0);
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn redis_serves_900_clients() {
    serves_within_a_fifth_more("redis", |site, cgroup| {
        let port = site.port();
        let server = format!("redis-server --bind 127.0.0.1 --port {port} --save ''");
        let server = site.serve(&mut site.script(&cgroup.script(&server)), port);
        let upgraded = cgroup.most_upgraded_during(|| {
            site.run(&format!(
                "ulimit -n 4096; redis-benchmark -p {port} -q -c {CLIENTS} -n {REQUESTS} -r 10000 -d 1024 -t set,get"
            ));
        });
        let statistics = site.run(&format!("redis-cli -p {port} INFO everything"));
        for command in ["set", "get"] {
            let calls = format!("cmdstat_{command}:calls={REQUESTS},");
            assert!(statistics.contains(&calls), "{statistics}");
        }
        assert!(
            statistics.contains("rejected_connections:0"),
            "{statistics}"
        );
        assert!(server.is_running(), "{}", server.describe());
        upgraded
    });
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn nginx_serves_900_clients() {
    serves_within_a_fifth_more("nginx", |site, cgroup| {
        let (port, page) = (site.port(), Document("page", 1500));
        page.publish(site);
        let folders = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"];
        let folders = folders
            .map(|name| format!("{name}_temp_path {name};"))
            .concat();
        site.write(
            "nginx.conf",
            format!(
                "daemon off; pid nginx.pid; events {{ worker_connections 1000; }}
                 http {{ access_log off; {folders} root .; keepalive_requests {REQUESTS};
                         server {{ listen 127.0.0.1:{port} backlog=1024; }} }}"
            ),
        );
        let server = cgroup.script(r#"nginx -p "$PWD" -c nginx.conf -e error.log"#);
        let _server = site.serve(&mut site.script(&server), port);
        let upgraded = cgroup.most_upgraded_during(|| {
            let (options, base) = (
                format!("--connections {CLIENTS}"),
                crate::servers::nginx::url(port),
            );
            Wrk::start(site, &options, &base, page, REQUESTS).finish();
        });
        assert_eq!(site.read("error.log"), "");
        upgraded
    });
}
