//! memcached: one thread accepts, and hands each connection to one of several others.

use rsocket_tests::harness::Job;

use crate::servers::site::Site;
use crate::servers::text::{assert_same, letters, number_after};

cases! {
    serves_many_clients_on_several_threads,
    #[ignore = "long: tests/run --full runs it"]
    answers_pipelines_of_large_values,
}

const THREADS: u64 = 4;

struct Memcached<'a> {
    site: &'a Site,
    port: u16,
    _server: Job,
}

impl<'a> Memcached<'a> {
    fn start(site: &'a Site) -> Self {
        let port = site.port();
        // The user matters only to root.
        let line = format!("memcached -l 127.0.0.1 -p {port} -t {THREADS} -m 512 -u nobody");
        Self {
            site,
            port,
            _server: site.serve(&mut site.command(&line), port),
        }
    }

    /// A client that sends its input without waiting, and prints the replies as they came.
    fn pipe(&self) -> String {
        format!("socat -t 60 - TCP:127.0.0.1:{}", self.port)
    }

    fn statistics(&self) -> String {
        self.site.run(&format!("echo stats | {}", self.pipe()))
    }
}

fn serves_many_clients_on_several_threads(site: &Site) {
    const REQUESTS: u64 = 60_000;
    const VALUE_BYTES: u64 = 2000;
    let memcached = Memcached::start(site);
    // Without a file of its own, memcaslap writes one in the user's home. A tenth are writes.
    let workload =
        format!("key\n64 64 1\nvalue\n{VALUE_BYTES} {VALUE_BYTES} 1\ncmd\n0 0.1\n1 0.9\n");
    site.write("workload", workload);
    site.assert_share("memcached for memcaslap", || {
        let report = site.run(&format!(
            "memcaslap --servers 127.0.0.1:{} --threads 2 --concurrency 16 --binary \
             --execute_number {REQUESTS} --cfg_cmd workload --verify 1.0",
            memcached.port
        ));
        for fault in ["get_misses", "verify_misses", "verify_failed"] {
            assert_eq!(number_after(&format!("{fault}: "), &report), 0, "{report}");
        }
        let statistics = memcached.statistics();
        let count = |name| number_after(&format!("STAT {name} "), &statistics);
        assert_eq!(count("threads"), THREADS);
        assert!(count("get_hits") > REQUESTS / 2, "{statistics}");
        (count("get_hits") + count("cmd_set")) * VALUE_BYTES
    });
}

fn answers_pipelines_of_large_values(site: &Site) {
    const ROUNDS: usize = 24;
    let memcached = Memcached::start(site);
    let conversation = |client: usize| {
        let (mut commands, mut replies) = (String::new(), String::new());
        for number in 0..40 {
            let (key, length) = (format!("{client}-{number}"), 1 + number * number * 100);
            let value = letters(100 * client + number, length);
            commands += &format!("set {key} 0 0 {length}\r\n{value}\r\nget {key}\r\n");
            replies += &format!("STORED\r\nVALUE {key} 0 {length}\r\n{value}\r\nEND\r\n");
        }
        site.write(&format!("commands-{client}"), commands.repeat(ROUNDS));
        (commands.len() * ROUNDS, replies.repeat(ROUNDS))
    };
    let conversations = [0, 1].map(conversation);
    site.assert_share_of_flood("memcached pipelines", || {
        let start = |client| site.start(&format!("{} < commands-{client}", memcached.pipe()));
        let mut payload = 0;
        for (client, (sent, replies)) in [0, 1].map(start).into_iter().zip(&conversations) {
            assert_same("the replies", &client.finish().output(), replies);
            payload += sent + replies.len();
        }
        payload as u64
    });
}
