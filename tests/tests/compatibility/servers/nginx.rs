//! nginx: forked workers of another user, on edge-triggered epoll, which reloads replace.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rsocket_tests::harness::Job;
use rsocket_tests::wait_until;

use crate::servers::site::{NOBODY, Site};
use crate::servers::text::{assert_same, letters};
use crate::servers::web::{CURL, DOWNLOAD, Document, PAGE, Visitors, Wrk, curl};

cases! {
    sends_files_from_its_workers,
    #[ignore = "long: tests/run --full runs it"]
    serves_over_tls,
    #[ignore = "long: tests/run --full runs it"]
    proxies_in_both_directions,
    reloads_under_load,
    #[ignore = "long: tests/run --full runs it"]
    replaces_its_binary_under_load,
}

const WORKERS: usize = 3;

pub struct Nginx<'a> {
    site: &'a Site,
    pub port: u16,
    tls_port: u16,
    proxy_port: u16,
    _server: Job,
}

impl<'a> Nginx<'a> {
    pub fn start(site: &'a Site) -> Self {
        let [port, tls_port, proxy_port] = [(); 3].map(|()| site.port());
        PAGE.publish(site);
        DOWNLOAD.publish(site);
        site.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
             -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem \
             && mkdir -m 777 uploads",
        );
        let configuration = format!(
            include_str!("nginx.conf"),
            workers = WORKERS,
            port = port,
            tls_port = tls_port,
            proxy_port = proxy_port,
            filling = Visitors::filling(),
        );
        site.write("nginx.conf", configuration);
        // nginx replaces its binary only if it has lost the parent that started it, as a daemon has.
        // This way it stays in the job's process group as well.
        let script = r#"
            ("$(command -v nginx)" -p "$PWD" -c nginx.conf -e error.log &
             until [ -s nginx.pid ]; do kill -0 $! || exit; sleep 0.01; done) && exec sleep 1h"#;
        let nginx = Self {
            site,
            port,
            tls_port,
            proxy_port,
            _server: site.serve(&mut site.script(script), proxy_port),
        };
        nginx.await_workers(nginx.master(), &[]);
        nginx
    }

    fn master(&self) -> u32 {
        self.site.process_id("nginx.pid")
    }

    /// Waits until a master has all its workers, and none of those in `former`.
    fn await_workers(&self, master: u32, former: &[u32]) -> Vec<u32> {
        let mut workers = Vec::new();
        wait_until("nginx has its workers", || {
            workers = workers_of(master);
            workers.len() == WORKERS && !workers.iter().any(|worker| former.contains(worker))
        });
        workers
    }

    /// nginx logs here any worker that died, and any call that failed.
    pub fn assert_no_errors(&self) {
        let log = self.site.read("error.log");
        assert!(log.lines().all(|line| line.contains("[notice]")), "{log}");
    }
}

fn workers_of(master: u32) -> Vec<u32> {
    let is_worker = |process: &u32| {
        let read = |name| fs::read_to_string(format!("/proc/{process}/{name}")).unwrap_or_default();
        read("cmdline").starts_with("nginx: worker")
            && read("status").contains(&format!("\nPPid:\t{master}\n"))
    };
    let entries = fs::read_dir("/proc").expect("/proc").flatten();
    let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    processes.filter(is_worker).collect()
}

pub fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

fn sends_files_from_its_workers(site: &Site) {
    let nginx = Nginx::start(site);
    let base = url(nginx.port);
    site.assert_share("nginx sendfile to curl", || {
        curl(site, "", &base, DOWNLOAD, 400)
    });
    let archive = Document("archive", 8_000_009);
    archive.publish(site);
    site.assert_share_of_flood("nginx sendfile of large files", || {
        curl(site, "", &base, archive, 12)
    });
    site.assert_share("nginx sendfile to wrk", || {
        Wrk::start(site, "-c 8", &base, PAGE, 20_000).finish()
    });
    if site.is_root() {
        for worker in nginx.await_workers(nginx.master(), &[]) {
            let process = fs::metadata(format!("/proc/{worker}")).expect("a worker");
            assert_eq!(process.uid(), NOBODY);
        }
    }
    nginx.assert_no_errors();
}

fn serves_over_tls(site: &Site) {
    let nginx = Nginx::start(site);
    let base = format!("https://127.0.0.1:{}", nginx.tls_port);
    site.assert_share("nginx TLS and HTTP/2 to curl", || {
        let options = "--http2 --cacert certificate.pem";
        curl(site, options, &base, DOWNLOAD, 400)
    });
    site.assert_share("nginx TLS to wrk", || {
        Wrk::start(site, "-c 8", &base, PAGE, 15_000).finish()
    });
    nginx.assert_no_errors();
}

/// Each body crosses two connections.
fn proxies_in_both_directions(site: &Site) {
    const UPLOADS: usize = 400;
    let nginx = Nginx::start(site);
    let base = url(nginx.proxy_port);
    site.assert_share("nginx as a proxy for wrk", || {
        2 * Wrk::start(site, "-c 4", &base, PAGE, 10_000).finish()
    });
    let upload = letters(7, DOWNLOAD.1);
    site.write("upload", &upload);
    site.assert_share("nginx as a proxy for uploads", || {
        site.run(&format!("{CURL} -T upload '{base}/uploads/[1-{UPLOADS}]'"));
        (2 * UPLOADS * upload.len()) as u64
    });
    for number in 1..=UPLOADS {
        let name = format!("uploads/{number}");
        assert_same(&name, &site.read(&name), &upload);
    }
    nginx.assert_no_errors();
}

fn reloads_under_load(site: &Site) {
    let nginx = Nginx::start(site);
    let (base, master) = (url(nginx.port), nginx.master());
    let reload = || {
        let former = nginx.await_workers(master, &[]);
        site.signal(master, "HUP");
        nginx.await_workers(master, &former);
    };
    site.assert_share("nginx through reloads", || {
        let visitors = Visitors::start(site, &base);
        for _ in 0..3 {
            visitors.await_pages(2000);
            reload();
        }
        visitors.await_pages(2000);
        visitors.finish()
    });

    // wrk never asks again, so on kernel TCP too it is spared errors only if it keeps no connection.
    let options = "-c 8 -H 'Connection: close'";
    let newcomers = Wrk::start(site, options, &base, PAGE, 2000);
    (0..3).for_each(|_| reload());
    newcomers.finish();
    nginx.assert_no_errors();
}

/// The new master gets the listeners through `exec`.
fn replaces_its_binary_under_load(site: &Site) {
    let nginx = Nginx::start(site);
    site.assert_share("nginx through a binary upgrade", || {
        let visitors = Visitors::start(site, &url(nginx.port));
        visitors.await_pages(2000);
        let former = nginx.master();
        site.signal(former, "USR2");
        let former_file = site.path("nginx.pid.oldbin");
        wait_until("the master makes way", || former_file.exists());
        nginx.await_workers(nginx.master(), &[]);
        site.signal(former, "QUIT");
        wait_until("the former master ends", || !former_file.exists());
        visitors.await_pages(4000);
        visitors.finish()
    });
    nginx.assert_no_errors();
}
