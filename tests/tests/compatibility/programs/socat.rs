//! socat copies, relays, and gives its socket to a child as standard input and output.

use std::fs::File;
use std::io::Write;

use rsocket_tests::harness::{Job, Launcher};
use rsocket_tests::wait_until;

use crate::programs::mirror::Runtime::Tokio;
use crate::programs::site::{ACCELERATED, ON_TCP, SOURCES, Site, noise};

fn listen(site: &Site, port: u16, options: &str, other_side: &str) -> Job {
    let line = format!("socat TCP-LISTEN:{port},bind=127.0.0.1,nodelay,{options} {other_side}");
    site.serve(&mut site.preloaded(&line), port)
}

/// Copies `source` to the file `received`, and calls `feed` meanwhile.
fn copy(site: &Site, source: &str, feed: impl FnOnce()) {
    let port = site.free_port();
    let line = format!("socat -u TCP-LISTEN:{port},bind=127.0.0.1 CREATE:received");
    let receiver = site.serve(&mut site.preloaded(&line), port);
    let line = format!("socat -u OPEN:{source} TCP:127.0.0.1:{port},nodelay");
    let sender = Job::start(&mut site.preloaded(&line));
    feed();
    sender.finish().assert_success();
    receiver.finish().assert_success();
}

/// The sender spills to TCP whenever it outruns the receiver, so the share depends on the load.
#[test]
fn a_file_is_copied_at_full_speed() {
    let (site, sent) = (Site::reserve(), noise(64 << 20));
    site.write("sent", &sent);
    site.carried("socat copying a file", || {
        copy(&site, "sent", || ());
        sent.len() as u64
    });
    site.assert_copy("received", &sent);
    site.assert_logged(&["upgraded, on shm"]);
}

#[test]
fn a_stream_at_its_receivers_pace_is_accelerated() {
    const PIECE: usize = 64 << 10;
    let (site, sent) = (Site::reserve(), noise(512 * PIECE));
    Job::run(&mut site.command(Launcher::KernelTcp, &["mkfifo", "pipe"])).assert_success();
    // Opened both ways, so as not to wait for socat.
    let pipe = File::options()
        .read(true)
        .write(true)
        .open(site.path("pipe"));
    let mut pipe = pipe.expect("the pipe");
    let received = || {
        site.path("received")
            .metadata()
            .map_or(0, |file| file.len())
    };
    site.assert_carried("socat copying a stream", ACCELERATED, || {
        copy(&site, "pipe", || {
            for (count, piece) in (1..).zip(sent.chunks(PIECE)) {
                pipe.write_all(piece).expect("room in the pipe");
                wait_until("the piece arrives", || received() == count * PIECE as u64);
            }
            drop(pipe);
        });
        sent.len() as u64
    });
    site.assert_copy("received", &sent);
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
            let proxy = ["/usr/bin/python3", "-B", &proxy, &port.to_string()];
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
