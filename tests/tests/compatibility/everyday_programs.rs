//! Programs that gain nothing from the library lose nothing by it.

use std::io;
use std::net::TcpListener;
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Loopback, Scratch, Turn, compare_transcripts};

/// Requires `run` to give the same transcript however it is launched, ending as stated.
fn same_under_every_launcher(ending: &str, run: impl Fn(Launcher) -> String) {
    let oracle = run(Launcher::KernelTcp);
    assert!(oracle.ends_with(ending), "on kernel TCP:\n{oracle}");
    for launcher in [Launcher::LdPreload, Launcher::RsocketRun] {
        println!("{launcher:?}");
        compare_transcripts(&oracle, &run(launcher));
    }
}

fn transcript(command: &mut Command) -> String {
    let finished = Job::run(command);
    format!("{}{}{}", finished.stderr, finished.stdout, finished.status)
}

/// Runs a script in an empty directory, away from the user's own configuration of git.
fn bash(launcher: Launcher, script: &str) -> String {
    let scratch = Scratch::create();
    let mut command = launcher.command("bash");
    command
        .args(["-euo", "pipefail", "-c", script])
        .current_dir(scratch.path());
    command.envs([
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ("GIT_CONFIG_NOSYSTEM", "1"),
    ]);
    transcript(&mut command)
}

#[test]
fn ls_lists_and_complains_the_same() {
    let _turn = Turn::shared();
    same_under_every_launcher("exit status: 2", |launcher| {
        let mut ls = launcher.command_line("ls -R src missing");
        transcript(ls.current_dir(env!("CARGO_MANIFEST_DIR")))
    });
}

#[test]
fn bash_pipes_redirects_and_traps_the_same() {
    const SCRIPT: &str = r#"
        trap 'echo caught' USR1
        kill -USR1 $$
        exec {log}>log 7<<<"here string"
        echo "log is $log" >&$log
        cat log - <&7 | sort -r | tr a-z A-Z
        diff <(seq 1000) <(seq 1000)
        yes | head -n 1 || echo "yes ended with $?"
        (exit 4) & wait $! || exit $?"#;
    let _turn = Turn::shared();
    same_under_every_launcher("yes ended with 141\nexit status: 4", |launcher| {
        bash(launcher, SCRIPT)
    });
}

/// Bash moves the socket onto standard input and output, where stdio and children use it.
#[test]
fn bash_talks_through_dev_tcp_the_same() {
    let _turn = Turn::shared();
    same_under_every_launcher("line 300\nfrom a child\nexit status: 0", |launcher| {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a listener");
        let port = listener.local_addr().expect("its address").port();
        std::thread::spawn(move || {
            let (socket, _) = listener.accept()?;
            io::copy(&mut &socket, &mut &socket)
        });
        let script = format!(
            r#"exec 3<>/dev/tcp/127.0.0.1/{port}
            for n in $(seq 300); do echo "line $n" >&3; read -r -u 3 reply; echo "$reply"; done
            /bin/echo "from a child" >&3
            head -n 1 <&3"#
        );
        bash(launcher, &script)
    });
}

#[test]
fn python_serves_itself_the_same_and_leaves_tcp() {
    const SCRIPT: &str = r#"
import asyncio, os, subprocess
from tcp_counts import written_to_tcp

async def echo(reader, writer):
    while line := await reader.readline():
        writer.write(line)
    writer.close()

async def main():
    server = await asyncio.start_server(echo, "127.0.0.1", 0)
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    total = 0
    for number in range(3000):
        line = b"%09d\n" % number
        writer.write(line)
        assert await reader.readline() == line
        total += len(line)
    client = writer.get_extra_info("socket")
    on_tcp = written_to_tcp(client)
    assert on_tcp < total / 10 if "LD_PRELOAD" in os.environ else on_tcp == total, on_tcp
    print(client.fileno(), subprocess.check_output(["echo", "child"]))
    writer.write_eof()
    print(await reader.read(), total)

asyncio.run(main())
"#;
    let _turn = Turn::shared();
    same_under_every_launcher("b'' 30000\nexit status: 0", |launcher| {
        let mut python = launcher.command("python3");
        python.env(
            "PYTHONPATH",
            concat!(env!("CARGO_MANIFEST_DIR"), "/programs"),
        );
        transcript(python.args(["-B", "-c", SCRIPT]))
    });
}

#[test]
fn git_commits_and_clones_from_its_daemon_the_same() {
    let loopback = Loopback::reserve();
    same_under_every_launcher("identical\nexit status: 0", |launcher| {
        let (served, port) = (Scratch::create(), loopback.free_port());
        let mut daemon = launcher.command_line(&format!(
            "git daemon --export-all --listen=127.0.0.1 --port={port}"
        ));
        daemon.arg(format!("--base-path={}", served.path().display()));
        let _daemon = loopback.serve(&mut daemon, port);
        // Stored uncompressed, the file is large enough to make the connection busy.
        let script = format!(
            r#"origin='{}/origin'
            export GIT_{{AUTHOR,COMMITTER}}_{{NAME=Test,EMAIL=test@example.org,DATE='@1000000000 +0000'}}
            git init -q -b main "$origin"
            git -C "$origin" config core.compression 0
            seq 1500000 >"$origin/numbers"
            git -C "$origin" add numbers
            git -C "$origin" commit -q -m Count
            git clone -q git://127.0.0.1:{port}/origin copy
            git -C copy fsck --strict
            git -C copy log --stat
            cmp copy/numbers "$origin/numbers"
            echo identical"#,
            served.path().display()
        );
        bash(launcher, &script)
    });
}
