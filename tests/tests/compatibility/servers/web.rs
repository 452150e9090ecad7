//! The files that web servers serve, and the clients that check what arrives.

use std::fs;

use rsocket_tests::harness::Job;

use crate::servers::site::{Site, ask_until};
use crate::servers::text::{assert_same, letters, number_after};

/// A file's name and length.
#[derive(Clone, Copy)]
pub struct Document(pub &'static str, pub usize);

pub const PAGE: Document = Document("page", 10_007);
/// A ring holds one of these, so none spills however slow its reader is.
pub const DOWNLOAD: Document = Document("download", 250_007);

impl Document {
    pub fn publish(self, site: &Site) {
        site.write(self.0, letters(self.1, self.1));
    }
}

/// curl with no settings of the user's, for which any failed transfer is a failure.
pub const CURL: &str = "curl --disable --silent --show-error --fail --fail-early";

/// Fetches a document so many times on one connection, and returns the bytes that were checked.
pub fn curl(site: &Site, options: &str, base: &str, document: Document, times: usize) -> u64 {
    let Document(name, length) = document;
    let bodies = site.run(&format!("{CURL} {options} '{base}/{name}?[1-{times}]'"));
    assert_same(name, &bodies, &site.read(name).repeat(times));
    (length * times) as u64
}

/// A run of wrk that checks every response, and lasts for a count of them rather than a time.
pub struct Wrk<'a> {
    site: &'a Site,
    document: Document,
    job: Job,
}

impl<'a> Wrk<'a> {
    pub fn start(
        site: &'a Site,
        options: &str,
        base: &str,
        document: Document,
        responses: usize,
    ) -> Self {
        site.write("wrk.lua", include_str!("wrk.lua"));
        let (name, for_each_thread) = (document.0, responses / 2);
        let job = Job::start(&mut site.script(&format!(
            "echo $$ > wrk.pid; exec wrk --threads 2 --duration 10m --timeout 1m --script wrk.lua \
             {options} {base}/{name} -- {name} {for_each_thread}"
        )));
        Self {
            site,
            document,
            job,
        }
    }

    /// Returns the bytes that were checked.
    pub fn finish(self) -> u64 {
        ask_until("wrk has had enough responses", || {
            assert!(self.job.is_running(), "{}", self.job.describe());
            fs::remove_file(self.site.path("enough")).is_ok()
        });
        self.site.signal(self.site.process_id("wrk.pid"), "INT");
        let report = self.job.finish().output();
        // The client's other thread may have made the file again since.
        let _ = fs::remove_file(self.site.path("enough"));
        assert!(report.contains(" wrong=0 failed=0\n"), "{report}");
        number_after("right=", &report) * self.document.1 as u64
    }
}

/// Clients that ask for numbered pages on connections that they keep, until they are told to stop.
///
/// The clients are curl, which like a browser asks again if a server closes an idle connection just as a
/// request leaves. nginx does that at every reload, on kernel TCP too.
pub struct Visitors<'a> {
    site: &'a Site,
    jobs: Vec<Job>,
}

impl<'a> Visitors<'a> {
    const COUNT: usize = 3;

    pub fn start(site: &'a Site, base: &str) -> Self {
        let start = |number| {
            let line = format!("{CURL} '{base}/numbered?[1-100000000]' > visitor-{number}");
            site.write(&format!("visitor-{number}"), "");
            site.start(&line)
        };
        let jobs = (0..Self::COUNT).map(start).collect();
        Self { site, jobs }
    }

    /// What the server must put after the number of each page.
    pub fn filling() -> String {
        letters(1, 3000)
    }

    /// Waits until each has had so many more pages.
    pub fn await_pages(&self, pages: usize) {
        let received = |number: usize| {
            let job = &self.jobs[number];
            assert!(job.is_running(), "a request failed: {}", job.describe());
            let file = self.site.path(&format!("visitor-{number}"));
            fs::metadata(file).expect("a visitor's pages").len()
        };
        let bytes = (pages * Self::filling().len()) as u64;
        let goals: Vec<_> = (0..Self::COUNT).map(|n| received(n) + bytes).collect();
        for (number, goal) in goals.into_iter().enumerate() {
            ask_until("the visitors are served", || received(number) >= goal);
        }
    }

    /// Checks that each had every page, once and in order, and returns the bytes of them all.
    pub fn finish(self) -> u64 {
        self.await_pages(1);
        drop(self.jobs);
        let filling = Self::filling();
        let check = |number| {
            let pages = self.site.read(&format!("visitor-{number}"));
            let (whole, _cut_short) = pages.rsplit_once('\n').expect("a page");
            for (page, number) in whole.split('\n').zip(1..) {
                assert_same("a page", page, &format!("{number} {filling}"));
            }
            pages.len() as u64
        };
        (0..Self::COUNT).map(check).sum()
    }
}
