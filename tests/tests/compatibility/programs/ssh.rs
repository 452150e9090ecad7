//! OpenSSH, with a server, keys and configuration of the test's own.

use std::fs;

use rsocket_tests::harness::Launcher::KernelTcp;
use rsocket_tests::harness::{Job, library};

use crate::programs::mirror::Runtime::Tokio;
use crate::programs::site::{ON_TCP, Site};
use crate::programs::tree;

/// sshd starts itself afresh for each connection, and so must be given its full path.
const SSHD: &str = "/usr/sbin/sshd";

/// Starts sshd, and writes an `ssh_config` in which it is the host `server`.
fn start_sshd(site: &Site) -> (Job, u16) {
    // Root's sshd confines its children here, and Debian makes it only as its own service starts.
    // Another user cannot make it, and has no need.
    let _ = fs::create_dir("/run/sshd");
    for key in ["host_key", "user_key"] {
        let keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key];
        Job::run(&mut site.command(KernelTcp, &keygen)).assert_success();
    }
    let host_key = fs::read_to_string(site.path("host_key.pub")).expect("the host's key");
    site.write("known_hosts", format!("server {host_key}"));
    let (port, here) = (site.free_port(), site.path(""));
    let (here, library, log) = (here.display(), library(), site.log_setting());
    let library = library.display();
    site.write(
        "sshd_config",
        format!(
            "ListenAddress 127.0.0.1:{port}
            HostKey {here}host_key
            AuthorizedKeysFile {here}user_key.pub
            AuthenticationMethods publickey
            PermitUserRC no
            StrictModes no
            PidFile none
            SetEnv \"LD_PRELOAD={library}\" RSOCKET_LOG={log} HOME={here}\n"
        ),
    );
    site.write(
        "ssh_config",
        format!(
            "HostName 127.0.0.1
            Port {port}
            HostKeyAlias server
            UserKnownHostsFile {here}known_hosts
            IdentityFile {here}user_key
            IdentityAgent none
            BatchMode yes
            ExitOnForwardFailure yes\n"
        ),
    );
    let mut sshd = site.preloaded(&format!("{SSHD} -D -e -f {here}sshd_config"));
    (site.serve(&mut sshd, port), port)
}

#[test]
fn rsync_copies_a_tree_over_ssh_on_tcp() {
    let site = Site::reserve();
    let ((_sshd, port), bytes) = (start_sshd(&site), tree::plant(&site));
    let remote = format!("server:{}/", site.path("there").display());
    site.assert_carried("rsync over ssh", ON_TCP, || {
        for paths in [["tree/", &remote], [&remote, "back"]] {
            let mut rsync = site.preloaded("rsync --archive --rsh");
            Job::run(rsync.arg("ssh -F ssh_config").args(paths)).assert_success();
        }
        2 * bytes
    });
    tree::assert_copied(&site, "there");
    tree::assert_copied(&site, "back");
    site.assert_logged(&[
        &format!("127.0.0.1:{port} to "),
        "on TCP, because it came from another program",
    ]);
}

/// The payload crosses three connections, and only ssh's own is on TCP.
fn forward_a_port(direction: &str) {
    let (mirror, site) = (Tokio.build(), Site::reserve());
    let _sshd = start_sshd(&site);
    let exit = site.free_port();
    let _server = mirror.serve(&site, "echo", exit);
    let entrance = site.free_port();
    let ports = format!("127.0.0.1:{entrance}:127.0.0.1:{exit}");
    let mut ssh = site.preloaded(&format!("ssh -F ssh_config -N {direction} {ports} server"));
    let _ssh = site.serve(&mut ssh, entrance);
    site.assert_carried(&format!("ssh {direction}"), 1.0..1.2, || {
        mirror.call(&site, "echo", entrance)
    });
}

#[test]
fn both_ends_of_a_locally_forwarded_port_are_accelerated() {
    forward_a_port("-L");
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn both_ends_of_a_remotely_forwarded_port_are_accelerated() {
    forward_a_port("-R");
}
