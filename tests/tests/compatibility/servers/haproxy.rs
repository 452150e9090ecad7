//! HAProxy, in front of nginx: threads, `splice`, and listeners that pass to a successor.

use std::fs;

use rsocket_tests::harness::Job;
use rsocket_tests::wait_until;

use crate::servers::nginx::{Nginx, url};
use crate::servers::site::Site;
use crate::servers::text::number_after;
use crate::servers::web::{DOWNLOAD, PAGE, Visitors, Wrk, curl};

cases! {
    #[ignore = "long: tests/run --full runs it"]
    proxies_on_several_threads,
    splices_bodies,
    #[ignore = "long: tests/run --full runs it"]
    reloads_seamlessly_under_load,
}

const THREADS: u64 = 4;

/// HAProxy spells it so.
const SPLICED: &str = "TotalSplicdedBytesOut";

struct Haproxy<'a> {
    site: &'a Site,
    http_port: u16,
    tcp_port: u16,
    server: Job,
    origin: Nginx<'a>,
}

impl<'a> Haproxy<'a> {
    const LINE: &'static str = "haproxy -db -f haproxy.cfg";

    fn start(site: &'a Site, options: &str) -> Self {
        let origin = Nginx::start(site);
        let (http_port, tcp_port, origin_port) = (site.port(), site.port(), origin.port);
        let user = if site.is_root() { "user nobody" } else { "" };
        let configuration = format!(
            "global
                nbthread {THREADS}
                maxconn 200
                stats socket unix@stats level admin expose-fd listeners
                {user}
            defaults
                timeout connect 1m
                timeout client 1m
                timeout server 1m
                retries 0
                {options}
            listen http
                mode http
                option idle-close-on-response
                bind 127.0.0.1:{http_port}
                server origin 127.0.0.1:{origin_port}
            listen tcp
                mode tcp
                bind 127.0.0.1:{tcp_port}
                server origin 127.0.0.1:{origin_port}\n"
        );
        site.write("haproxy.cfg", configuration);
        Self {
            site,
            http_port,
            tcp_port,
            server: site.serve(&mut site.command(Self::LINE), tcp_port),
            origin,
        }
    }

    fn statistic(&self, name: &str) -> u64 {
        let question = "echo show info | socat -t 60 - UNIX-CONNECT:stats";
        number_after(&format!("\n{name}: "), &self.site.run(question))
    }

    /// Starts a successor, and waits until this process has finished its requests and gone.
    fn reload(&mut self) {
        let line = format!("{} -x stats -sf {}", Self::LINE, self.statistic("Pid"));
        let former = std::mem::replace(&mut self.server, self.site.start(&line));
        wait_until("the former process ends", || {
            assert!(self.server.is_running(), "{}", self.server.describe());
            !former.is_running()
        });
        former.finish().assert_success();
    }

    /// The inodes of the sockets that listen for HTTP.
    fn listeners(&self) -> Vec<String> {
        let table = fs::read_to_string("/proc/thread-self/net/tcp").expect("the kernel's table");
        let listening = format!(":{:04X} 00000000:0000 0A ", self.http_port);
        let rows = table.lines().filter(|row| row.contains(&listening));
        let inodes = rows.filter_map(|row| row.split_whitespace().nth(9));
        inodes.map(str::to_owned).collect()
    }
}

// In every case, each body crosses two connections.

fn proxies_on_several_threads(site: &Site) {
    let haproxy = Haproxy::start(site, "");
    assert_eq!(haproxy.statistic("Nbthread"), THREADS);
    site.assert_share("HAProxy for wrk", || {
        2 * Wrk::start(site, "-c 8", &url(haproxy.http_port), PAGE, 15_000).finish()
    });
    haproxy.origin.assert_no_errors();
}

fn splices_bodies(site: &Site) {
    let haproxy = Haproxy::start(site, "option splice-response");
    for (mode, port) in [("HTTP", haproxy.http_port), ("TCP", haproxy.tcp_port)] {
        site.assert_share(&format!("HAProxy splicing {mode}"), || {
            let before = haproxy.statistic(SPLICED);
            let bytes = curl(site, "", &url(port), DOWNLOAD, 600);
            let spliced = haproxy.statistic(SPLICED) - before;
            println!("HAProxy spliced {spliced} of {bytes} bytes");
            assert!(
                spliced > bytes / 2,
                "only {spliced} of {bytes} were spliced"
            );
            2 * bytes
        });
    }
    haproxy.origin.assert_no_errors();
}

fn reloads_seamlessly_under_load(site: &Site) {
    let mut haproxy = Haproxy::start(site, "");
    let (base, listeners) = (url(haproxy.http_port), haproxy.listeners());
    assert_eq!(listeners.len(), 1);
    site.assert_share("HAProxy through reloads", || {
        // HAProxy closes a connection only after a response that says so, so even wrk sees no error.
        let wrk = Wrk::start(site, "-c 4", &base, PAGE, 2000);
        let visitors = Visitors::start(site, &base);
        for _ in 0..2 {
            visitors.await_pages(1500);
            haproxy.reload();
        }
        visitors.await_pages(1500);
        2 * (wrk.finish() + visitors.finish())
    });
    assert_eq!(haproxy.listeners(), listeners);
    haproxy.origin.assert_no_errors();
}
