//! Runs the README's commands exactly as they are written there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, Scratch, library, rsocket_command};
use rsocket_tests::sys::family::has_root_for;

use crate::installed::stranger::{Stranger, checkout};

const README: &str = include_str!("../../../../README.md");
const INSTALL: &str = "cargo install";
/// The README's command that runs this test.
const TEST: &str = "tests/run";

fn blocks() -> impl Iterator<Item = &'static str> {
    README
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
}

fn follow(stranger: &Stranger) {
    let commands: String = blocks()
        .filter(|block| ![INSTALL, TEST].iter().any(|start| block.starts_with(start)))
        .collect();
    // Nobody types the next line before the server has started.
    let commands = commands.replace(
        "&\n",
        "&\nuntil redis-cli -p 7000 ping &>/dev/null; do sleep 0.05; done\n",
    );
    let ended = stranger.run("", &commands);
    ended.assert_success();
    let output = ended.stdout + &ended.stderr;
    for words in [
        "rsocket: accelerated ",
        "redis-server(",
        "intact, on shm",
        "ping-pong",
    ] {
        assert!(output.contains(words), "{words:?} is not in: {output}");
    }
    assert!(!output.contains("accelerated 0 of"), "{output}");
}

#[test]
fn its_commands_work_for_a_user_who_is_not_root() {
    if has_root_for("a host of its own") {
        let stranger = Stranger::new();
        let mut install = Launcher::KernelTcp.command_line("install -D -t");
        install
            .arg(stranger.0.path().join(".cargo/bin"))
            .args([rsocket_command(), library()]);
        Job::run(&mut install).assert_success();
        follow(&stranger);
    }
}

#[test]
fn its_test_command_is_the_one_that_ci_runs() {
    let block = blocks().find(|block| block.starts_with(TEST)).unwrap();
    let command = block.split('#').next().unwrap().trim();
    assert!(
        include_str!("../../../../.ci/run")
            .lines()
            .any(|line| line == command)
    );
}

/// The repository has this checkout's files, whether they are committed or not.
fn install_from_a_repository(stranger: &Stranger) {
    let (work, root) = (Scratch::create(), stranger.0.path().join(".cargo"));
    let repository = format!("file://{}/repository", work.path().display());
    let install = blocks()
        .find(|block| block.starts_with(INSTALL))
        .unwrap()
        .replace("URL", &repository);
    // Cargo's own home keeps its settings and downloads, and gets no copy of the repository.
    let script = format!(
        r#"mkdir repository home
        git -C "$0" ls-files -co --exclude-standard -z | tar -C "$0" --null --ignore-failed-read -T - -c | tar -C repository -x
        git init -q repository && git -C repository add -A
        git -C repository -c user.name=test -c user.email= commit -qm test
        for kept in "${{CARGO_HOME:-$HOME/.cargo}}"/{{config*,registry}}; do ln -s "$kept" home; done
        export CARGO_HOME=$PWD/home
        unset CARRIED_LIBRARY CARGO_TARGET_DIR
        {install}"#
    );
    let mut shell = Launcher::KernelTcp.command("bash");
    shell
        .args(["-ec", &script])
        .arg(checkout())
        .current_dir(work.path());
    let job = Job::start(shell.env("CARGO_INSTALL_ROOT", root));
    job.finish_within(Duration::from_secs(1800))
        .assert_success();
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn its_install_command_is_enough_with_the_checkout_gone() {
    if !has_root_for("a host of its own") {
        return;
    }
    let stranger = Stranger::new();
    install_from_a_repository(&stranger);
    assert_eq!(
        fs::read_dir(stranger.0.path().join(".cargo/bin"))
            .unwrap()
            .count(),
        1
    );
    let path = stranger.run("", "umask 077; rsocket library").output();
    let path = Path::new(path.trim());
    assert!(path.starts_with(stranger.0.path().join(".cache")));
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o644);
    stranger.assert_takes_redis_off_tcp("");
    follow(&stranger);
    let in_namespace = stranger.run("", "unshare --map-root-user rsocket library");
    assert_eq!(Path::new(in_namespace.output().trim()), path);

    // Root's programs can load it after they have become another user.
    let as_root = "umask 077; HOME=/root .cargo/bin/rsocket run -- setpriv --reuid 1 grep -c rsocket_preload /proc/self/maps";
    let ended = stranger.run(as_root, "true");
    assert_eq!(ended.stderr, "");
    ended.assert_success();
}
