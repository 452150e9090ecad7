//! Debian's own units under a real systemd, which has a cgroup and namespaces to itself.

use std::fs;
use std::path::PathBuf;

use rsocket_tests::harness::{Job, Launcher, library, rsocket_command};
use rsocket_tests::sys::family::has_root_for;

use crate::installed::stranger::{Stranger, checkout};

/// A systemd that starts no unit but those that it is asked to.
const HOST: &str = r#"
mount -t tmpfs none /run
install rsocket /usr/bin
install -m 644 librsocket_preload.so /usr/lib
install -D -m 644 librsocket_preload.so /opt/librsocket_preload.so
mkdir /run/units
cp /lib/systemd/system/redis-server.service /lib/systemd/system/memcached.service /run/units
echo '[Unit]' | tee /run/units/basic.target /run/units/sysinit.target /run/units/shutdown.target >/run/units/empty.target
export SYSTEMD_UNIT_PATH=/run/units container=test
unshare --pid --fork --mount-proc --cgroup sh -c 'mount -t cgroup2 none /sys/fs/cgroup && exec /lib/systemd/systemd --unit=empty.target' &
until test -S /run/systemd/private; do sleep 0.1; done
nsenter --all --target "$(pgrep -x systemd)" --wd="$PWD" bash -eu trials.sh
"#;

/// Each prints what `rsocket ss` says of a service under load, with a part of its drop-in.
const TRIALS: &str = r#"
trial() {
    mkdir -p /run/units/$1.service.d
    sed "$3" $1.conf >/run/units/$1.service.d/rsocket.conf
    systemctl daemon-reload
    systemctl restart $1
    until (: </dev/tcp/127.0.0.1/$2) 2>/dev/null; do sleep 0.1; done
    rsocket run -- setpriv --reuid 1 /usr/bin/python3 -c 'if True:
        import signal, socket, sys
        server = socket.create_connection(("127.0.0.1", sys.argv[1]))
        for _ in range(500):
            server.send(b"get key\r\n"), server.recv(100)
        print(flush=True), signal.pause()' $2 >ready &
    read -r <ready
    rsocket ss --json --connected --program $1 | jq -r '.sockets[-1] | .reason.text // .provider'
    kill $!
}
mkfifo ready
trial memcached 11211 /^Restrict/d
trial memcached 11211 ''
trial redis-server 6379 '/^ExecPaths/d; s|/usr/lib|/opt|'
trial redis-server 6379 /^Restrict/d
trial redis-server 6379 /^PrivateUsers/d
trial redis-server 6379 's|/usr/lib|/opt|'
"#;

struct Group(PathBuf);

impl Drop for Group {
    fn drop(&mut self) {
        let mut find = Launcher::KernelTcp.command("find");
        Job::run(find.arg(&self.0).args(["-depth", "-type", "d", "-delete"]));
    }
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn ss_names_what_each_line_of_a_drop_in_lifts() {
    if !has_root_for("a systemd of its own") {
        return;
    }
    let mounts = Job::run(&mut Launcher::KernelTcp.command_line("findmnt -nfo TARGET -t cgroup2"));
    let name = format!("rsocket-test-{}", std::process::id());
    let (group, stranger) = (
        Group(PathBuf::from(mounts.output().trim()).join(name)),
        Stranger::new(),
    );
    fs::create_dir(&group.0).unwrap();
    let drop_ins = ["memcached", "redis-server"]
        .map(|name| checkout().join(format!("packaging/systemd/{name}.conf")));
    let mut copy = Launcher::KernelTcp.command("cp");
    Job::run(
        copy.args(drop_ins)
            .args([library(), rsocket_command()])
            .arg(stranger.0.path()),
    )
    .assert_success();
    fs::write(stranger.0.path().join("trials.sh"), TRIALS).unwrap();

    let host = format!(
        "mount -t tmpfs none /opt; echo 0 >{}/cgroup.procs\n{HOST}",
        group.0.display()
    );
    let output = stranger.run(&host, "true").output();
    let expected = [
        "AF_NETLINK",
        "shm",
        "ExecPaths=",
        "AF_NETLINK",
        "PrivateUsers=",
        "shm",
    ];
    assert_eq!(output.lines().count(), expected.len(), "{output}");
    assert!(
        output
            .lines()
            .zip(expected)
            .all(|(line, words)| line.contains(words)),
        "{output}"
    );
}
