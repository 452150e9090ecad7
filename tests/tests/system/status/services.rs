//! Debian's own units for redis and memcached, with our drop-ins and without.

use std::fs;

use rsocket_tests::LIBRARY;
use rsocket_tests::harness::{Launcher, Scratch, library};
use rsocket_tests::sys::family::has_root_for;
use serde_json::Value;

use crate::status::doctor::{assert_finds, findings};
use crate::status::situation::{PYTHON, SCRIPT, Situation, rsocket};

fn findings_with(service: &str, drop_in: &str) -> Vec<Value> {
    let (units, name) = (Scratch::create(), format!("{service}.service"));
    fs::copy(
        format!("/lib/systemd/system/{name}"),
        units.path().join(&name),
    )
    .unwrap();
    let folder = units.path().join(name + ".d");
    fs::create_dir(&folder).unwrap();
    let drop_in = drop_in.replace(&format!("/usr/lib/{LIBRARY}"), library().to_str().unwrap());
    fs::write(folder.join("rsocket.conf"), drop_in).unwrap();
    findings(rsocket("doctor").env("SYSTEMD_UNIT_PATH", units.path()))
}

#[test]
fn the_doctor_names_each_cause_and_the_drop_ins_lift_them() {
    const PRELOAD: &str = "[Service]\nEnvironment=LD_PRELOAD=/usr/lib/librsocket_preload.so\n";
    let netlink = "RestrictAddressFamilies=AF_NETLINK";
    for (service, drop_in, fixes) in [
        (
            "memcached",
            include_str!("../../../../packaging/systemd/memcached.conf"),
            &[netlink][..],
        ),
        (
            "redis-server",
            include_str!("../../../../packaging/systemd/redis-server.conf"),
            &[
                netlink,
                "PrivateUsers=no",
                "execute allow-list",
                "ExecPaths=/",
            ],
        ),
    ] {
        assert_finds(
            &findings_with(service, ""),
            "note",
            "services",
            &[service, "LD_PRELOAD=", netlink],
        );
        assert_finds(
            &findings_with(service, PRELOAD),
            "problem",
            "services",
            fixes,
        );
        let mistyped = format!("{drop_in}Environment=RSOCKET_MODE=fast\n");
        assert_finds(
            &findings_with(service, &mistyped),
            "problem",
            "services",
            &["RSOCKET_MODE"],
        );
        // The checkout may be in a home folder.
        let whole = format!("{drop_in}ProtectHome=read-only\n");
        assert_finds(
            &findings_with(service, &whole),
            "ok",
            "services",
            &[service],
        );
    }
}

#[test]
fn a_service_that_does_not_exist_is_a_problem() {
    assert_finds(
        &findings(&mut rsocket("doctor --service absent")),
        "problem",
        "services",
        &["absent.service"],
    );
}

/// `NoExecPaths=` is a mount with `noexec`.
#[test]
fn ss_names_an_execute_allow_list() {
    if !has_root_for("a private mount") {
        return;
    }
    let folder = Scratch::create();
    let line = format!(
        "mount -t tmpfs -o noexec none $0 && cp $1 $0 && LD_PRELOAD=$0/{LIBRARY} exec {PYTHON} {SCRIPT} busy"
    );
    let mut command = Launcher::KernelTcp.command("unshare");
    command
        .args(["--mount", "sh", "-c", &line])
        .arg(folder.path())
        .arg(library());
    Situation::start(&mut command).assert_reason("not-loaded", "ExecPaths=");
}
