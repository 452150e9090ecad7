//! socat copies, relays, and gives its socket to a child as standard input and output.

use crate::mirror::Runtime::Tokio;
use crate::site::{ACCELERATED, ON_TCP, SOURCES, Site, noise};
use rsocket_tests::harness::{Job, Launcher};
use rsocket_tests::wait_until;

fn listen(site: &Site, port: u16, options: &str, other_side: &str) -> Job {
    let line = format!("socat TCP-LISTEN:{port},bind=127.0.0.1,nodelay,{options} {other_side}");
    site.serve(&mut site.preloaded(&line), port)
}

/// Nothing paces this sender, so it spills to TCP whenever the receiver is kept off the processor.
/// Every copy must be right, and one of them must have been left alone for long enough.
#[test]
fn a_file_is_copied_on_the_rings() {
    let site = Site::reserve();
    let sent = noise(128 << 20);
    site.write("sent", &sent);
    let copy = || {
        let port = site.free_port();
        let line = format!("socat -u TCP-LISTEN:{port},bind=127.0.0.1 CREATE:received");
        let receiver = site.serve(&mut site.preloaded(&line), port);
        let mut sender = site.preloaded(&format!("socat -u OPEN:sent TCP:127.0.0.1:{port}"));
        Job::run(&mut sender).assert_success();
        receiver.finish().assert_success();
        site.assert_copy("received", &sent);
        sent.len() as u64
    };
    let is_accelerated = |_| ACCELERATED.contains(&site.carried("socat copying a file", copy));
    assert!(
        (0..10).any(is_accelerated),
        "too much of every copy crossed TCP"
    );
}

#[test]
fn a_relay_with_a_process_for_each_connection_is_accelerated() {
    let (mirror, site) = (Tokio.build(), Site::reserve());
    let exit = site.free_port();
    let _server = mirror.serve(&site, "echo", exit);
    let entrance = site.free_port();
    let _relay = listen(
        &site,
        entrance,
        "fork",
        &format!("TCP:127.0.0.1:{exit},nodelay"),
    );
    site.assert_carried("socat relaying", ACCELERATED, || {
        2 * mirror.call(&site, "echo", entrance)
    });
}

#[test]
fn a_socket_serves_as_a_childs_standard_input_on_tcp() {
    let (mirror, site) = (Tokio.build(), Site::reserve());
    let port = site.free_port();
    let _socat = listen(&site, port, "fork", "EXEC:cat,nofork");
    site.assert_carried("socat giving cat its socket", ON_TCP, || {
        mirror.call(&site, "echo", port)
    });
    site.assert_logged(&["on TCP, because it is standard input"]);
}

/// `wordy_proxy.py` says how the bytes come to be unread.
#[test]
fn a_child_reads_the_bytes_that_socat_left_on_the_ring() {
    let site = Site::reserve();
    let sent = noise(1 << 20);
    site.write("sent", &sent);
    for child in ["cat", "env -u LD_PRELOAD cat"] {
        // A socat that is kept off the processor makes the proxy spill, and the case is then missed.
        wait_until("the early bytes take the ring", || {
            let port = site.free_port();
            let proxy = format!("{SOURCES}/wordy_proxy.py");
            let proxy = ["/usr/bin/python3", &proxy, &port.to_string()];
            let proxy = site.serve(&mut site.command(Launcher::LdPreload, &proxy), port);
            let through = format!("PROXY:127.0.0.1:127.0.0.1:{port},proxyport={port}");
            let mut socat = site.preloaded(&format!("socat {through}"));
            Job::run(socat.arg(format!("EXEC:{child},nofork"))).assert_success();
            let lane = proxy.finish().output();
            site.assert_copy("returned", &sent);
            lane == "on the ring\n"
        });
    }
}
