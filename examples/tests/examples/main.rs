//! Runs each example as its comment says, on this host and between two.

mod outside;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs};

use rsocket_tests::harness::{Finished, Job, Launcher, Scratch};
use rsocket_tests::wait_until;

/// Where the servers listen, and how the clients reach them.
struct Site {
    host: String,
    provider: &'static str,
    /// The command prefix that starts a client on the other host, if there is one.
    shell: Vec<String>,
}

/// The path of an example. `cargo test` has built it, unless it was asked for this test alone.
fn example(name: &str) -> PathBuf {
    static BUILD: OnceLock<Finished> = OnceLock::new();
    let test = env::current_exe().unwrap();
    let profile = test.ancestors().nth(2).unwrap();
    if env::var_os("TEST_PREBUILT").is_none() {
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .args(["build", "--workspace", "--examples", "--target-dir"])
            .arg(profile.parent().unwrap());
        cargo.args((!cfg!(debug_assertions)).then_some("--release"));
        BUILD
            .get_or_init(|| Job::start(&mut cargo).finish_within(Duration::from_secs(900)))
            .assert_success();
    }
    profile.join("examples").join(name)
}

impl Site {
    fn this_host() -> Self {
        Self {
            host: "127.0.0.1".into(),
            provider: "shm",
            shell: Vec::new(),
        }
    }

    fn two_hosts(provider: &'static str) -> Self {
        let variable = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
        Self {
            host: variable("TEST_ADDRESS"),
            provider,
            shell: variable("TEST_PEER_SHELL")
                .split_whitespace()
                .map(Into::into)
                .collect(),
        }
    }

    /// Returns the server and its address.
    fn serve(&self, name: &str, role: &str, rest: &[&str]) -> (Job, String) {
        let mut command = Launcher::KernelTcp.command(example(name));
        command.env("RSOCKET_PROVIDERS", self.provider);
        let server = Job::start(command.args([role, &format!("{}:0", self.host)]).args(rest));
        wait_until("it listens", || {
            server.stdout().ends_with('\n') || !server.is_running()
        });
        let line = server.stdout();
        let address = line.trim().strip_prefix("listening on ");
        let address = address
            .unwrap_or_else(|| panic!("{}", server.describe()))
            .to_owned();
        (server, address)
    }

    fn client(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = Launcher::KernelTcp.command("env");
        command.args(&self.shell).arg("env");
        command.arg(format!("RSOCKET_PROVIDERS={}", self.provider));
        command.arg(example(name)).args(arguments);
        command
    }
}

fn text(bytes: usize) -> String {
    (0..bytes / 8).map(|line| format!("{line:07}\n")).collect()
}

fn copy_a_file(site: &Site, original: &Path) {
    let folder = Scratch::create();
    let copy = folder.path().join("copy");
    let (server, address) = site.serve("copy", "receive", &[copy.to_str().unwrap()]);
    let said = Job::run(&mut site.client("copy", &["send", &address, original.to_str().unwrap()]))
        .output();
    server.finish().assert_success();
    let bytes = fs::read(original).unwrap();
    assert_eq!(
        said,
        format!("sent {} bytes over {}\n", bytes.len(), site.provider)
    );
    assert!(fs::read(copy).unwrap() == bytes);
}

fn get_a_page(site: &Site) {
    let (_server, address) = site.serve("http", "serve", &[]);
    let page = Job::run(&mut site.client("http", &["get", &address, "/world"])).output();
    assert_eq!(page, "hello, world\n");
}

fn play_ping_pong(site: &Site) {
    let (server, address) = site.serve("verbs", "serve", &[site.provider]);
    let said = Job::run(&mut site.client("verbs", &["call", &address, site.provider])).output();
    assert!(said.starts_with("1000 round trips"), "{said}");
    server.finish().assert_success();
}

#[test]
fn echo_gives_each_client_its_own_bytes_back() {
    let site = Site::this_host();
    let (_server, address) = site.serve("echo", "serve", &[]);
    let inputs = [text(0), text(8), text(6 << 20)];
    let start = |input: &String| {
        Job::start_with_input(&mut site.client("echo", &["call", &address]), input)
    };
    for (client, input) in inputs.each_ref().map(start).into_iter().zip(&inputs) {
        assert!(client.finish().output() == *input);
    }
}

#[test]
fn copy_copies_files_of_any_size() {
    let folder = Scratch::create();
    for size in [0, 8, 5_000_008] {
        fs::write(folder.path().join("original"), text(size)).unwrap();
        copy_a_file(&Site::this_host(), &folder.path().join("original"));
    }
}

#[test]
fn copy_draws_its_bar_on_a_terminal() {
    let (site, folder) = (Site::this_host(), Scratch::create());
    fs::write(folder.path().join("original"), text(1 << 20)).unwrap();
    let (_server, address) = site.serve(
        "copy",
        "receive",
        &[folder.path().join("copy").to_str().unwrap()],
    );
    let mut terminal = Launcher::KernelTcp.command("script");
    terminal
        .current_dir(folder.path())
        .env("TERM", "xterm")
        .env("COPY", example("copy"));
    terminal.args([
        "-qec",
        &format!("stty cols 100 rows 24; \"$COPY\" send {address} original"),
        "/dev/null",
    ]);
    let screen = Job::run(&mut terminal).output();
    assert!(screen.contains("███ 1.00 MiB/1.00 MiB"), "{screen}");
}

#[test]
fn http_answers_its_own_client() {
    get_a_page(&Site::this_host());
}

#[test]
fn http_answers_curl_in_native_mode() {
    let (_server, address) = Site::this_host().serve("http", "serve", &[]);
    let line = format!("curl -sS --noproxy * http://{address}/a http://{address}/b");
    let mut native = Launcher::RsocketRun.command_line(&line);
    let pages = Job::run(native.env("RSOCKET_MODE", "native")).output();
    assert_eq!(pages, "hello, a\nhello, b\n");
}

#[test]
fn verbs_plays_ping_pong() {
    play_ping_pong(&Site::this_host());
}

#[test]
fn each_names_its_usage_and_its_errors() {
    let site = Site::this_host();
    for name in ["echo", "copy", "http", "verbs"] {
        let refusal = Job::run(&mut site.client(name, &[]));
        assert!(refusal.status.code() == Some(1) && refusal.stderr.contains("usage:"));
    }
    let missing = Job::run(&mut site.client("copy", &["send", "127.0.0.1:1", "/no/such/file"]));
    assert!(missing.stderr.contains("cannot open /no/such/file"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn on_device_two_hosts_copy_runs_unchanged() {
    // Both hosts have this file.
    copy_a_file(&Site::two_hosts("ibverbs"), Path::new("/bin/sh"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn on_device_two_hosts_full_run_all_run_unchanged() {
    for site in ["ibverbs", "rxe"].map(Site::two_hosts) {
        copy_a_file(&site, Path::new("/bin/bash"));
        get_a_page(&site);
        play_ping_pong(&site);
    }
}
