//! Redis: one thread on epoll, which forks to save and to feed a replica.

use std::fs;

use rsocket_tests::harness::Job;
use rsocket_tests::wait_until;

use crate::servers::site::{Site, ask_until};
use crate::servers::text::{assert_same, letters, number_after};

cases! {
    #[ignore = "long: tests/run --full runs it"]
    serves_its_benchmark,
    returns_the_values_it_was_given,
    #[ignore = "long: tests/run --full runs it"]
    answers_deep_pipelines_in_order,
    delivers_every_message_to_every_subscriber,
    saves_in_the_background_under_load,
    #[ignore = "long: tests/run --full runs it"]
    keeps_a_replica_equal_under_load,
}

/// The size of each value that the load writes.
const VALUE_BYTES: usize = 2000;

struct Redis<'a> {
    site: &'a Site,
    port: u16,
    server: Job,
}

impl<'a> Redis<'a> {
    fn start(site: &'a Site) -> Self {
        let port = site.port();
        let line = format!(
            "redis-server --bind 127.0.0.1 --port {port} --save '' --dbfilename {port}.rdb \
             --enable-debug-command yes --repl-diskless-sync-delay 0"
        );
        let server = site.serve(&mut site.command(&line), port);
        Self { site, port, server }
    }

    fn cli(&self, arguments: &str) -> String {
        format!("redis-cli -h 127.0.0.1 -p {} {arguments}", self.port)
    }

    fn benchmark(&self, arguments: &str) -> String {
        let port = self.port;
        format!("redis-benchmark -h 127.0.0.1 -p {port} -q {arguments}")
    }

    #[track_caller]
    fn ask(&self, arguments: &str) -> String {
        assert!(self.server.is_running(), "{}", self.server.describe());
        self.site.run(&self.cli(arguments))
    }

    fn statistic(&self, name: &str) -> u64 {
        number_after(&format!("\n{name}:"), &self.ask("INFO everything"))
    }

    /// Writes to many keys, on the same ten connections until it is dropped.
    fn start_load(&self) -> Job {
        let line = self.benchmark(&format!(
            "-c 10 -n 2000000000 -r 2000 SET key:__rand_int__ __rand_int__{}",
            letters(0, VALUE_BYTES)
        ));
        self.site.start(&line)
    }

    /// Waits for so many more requests of the load, and returns the bytes that came in meanwhile.
    fn await_load(&self, load: &Job, requests: usize) -> u64 {
        let received = || {
            assert!(load.is_running(), "the load failed: {}", load.describe());
            number_after("total_net_input_bytes:", &self.ask("INFO stats"))
        };
        let (start, mut bytes) = (received(), 0);
        ask_until("the load is served", || {
            bytes = received() - start;
            bytes >= (requests * VALUE_BYTES) as u64
        });
        bytes
    }
}

fn serves_its_benchmark(site: &Site) {
    let redis = Redis::start(site);
    for (depth, requests) in [(1, 20_000), (16, 200_000)] {
        redis.ask("CONFIG RESETSTAT");
        site.assert_share(&format!("redis-benchmark -P {depth}"), || {
            let options = format!("-c 10 -t set,get -n {requests} -d 1024 -P {depth}");
            site.run(&redis.benchmark(&options));
            2 * requests * 1024
        });
        let statistics = redis.ask("INFO commandstats");
        for command in ["set", "get"] {
            let calls = number_after(&format!("cmdstat_{command}:calls="), &statistics);
            assert_eq!(calls, requests);
        }
    }
}

fn returns_the_values_it_was_given(site: &Site) {
    let redis = Redis::start(site);
    let (mut commands, mut replies) = (String::new(), String::new());
    for key in 0..3000 {
        let value = letters(key, 1 + key * 7 % 2000);
        commands += &format!("SET {key} {value}\nGET {key}\n");
        replies += &format!("OK\n{value}\n");
    }
    site.write("commands", &commands);
    site.assert_share("redis-cli", || {
        assert_same("the values", &redis.ask("< commands"), &replies);
        (commands.len() + replies.len()) as u64
    });
}

/// socat sends every request without waiting for a reply, and keeps the replies as they came.
fn answers_deep_pipelines_in_order(site: &Site) {
    const ROUNDS: usize = 16;
    let redis = Redis::start(site);
    let (mut commands, mut replies) = (String::new(), String::new());
    for key in 0..2000 {
        let value = letters(key, 1 + key * 7 % 4000);
        commands += &format!("SET {key} {value}\r\nGET {key}\r\n");
        replies += &format!("+OK\r\n${}\r\n{value}\r\n", value.len());
    }
    let commands = commands.repeat(ROUNDS) + "QUIT\r\n";
    let replies = replies.repeat(ROUNDS) + "+OK\r\n";
    site.write("commands", &commands);
    site.assert_share_of_flood("redis pipeline", || {
        let port = redis.port;
        let line = format!("socat -t 60 - TCP:127.0.0.1:{port},shut-none < commands");
        assert_same("the replies", &site.run(&line), &replies);
        (commands.len() + replies.len()) as u64
    });
}

fn delivers_every_message_to_every_subscriber(site: &Site) {
    const SUBSCRIBERS: usize = 3;
    const MESSAGES: usize = 8000;
    let redis = Redis::start(site);
    // Redis would otherwise drop a subscriber that a busy machine has held up.
    redis.ask("CONFIG SET client-output-buffer-limit 'pubsub 0 0 0'");
    let inboxes = [0, 1, 2].map(|number| format!("inbox-{number}"));
    let subscribe = |inbox| site.start(&redis.cli(&format!("SUBSCRIBE news > {inbox}")));
    let _subscribers: [Job; SUBSCRIBERS] = inboxes.each_ref().map(subscribe);
    ask_until("all have subscribed", || {
        redis.ask("PUBSUB NUMSUB news") == format!("news\n{SUBSCRIBERS}\n")
    });

    let (mut commands, mut delivered) = (String::new(), "subscribe\nnews\n1\n".to_owned());
    for number in 0..MESSAGES {
        let message = letters(number, 1 + number * 7 % 2000);
        commands += &format!("PUBLISH news {message}\n");
        delivered += &format!("message\nnews\n{message}\n");
    }
    site.write("commands", &commands);
    site.assert_share("redis pub/sub", || {
        let receivers = format!("{SUBSCRIBERS}\n").repeat(MESSAGES);
        assert_same("the receivers", &redis.ask("< commands"), &receivers);
        for inbox in &inboxes {
            wait_until("the messages arrive", || {
                fs::metadata(site.path(inbox)).expect("an inbox").len() >= delivered.len() as u64
            });
            assert_same(inbox, &site.read(inbox), &delivered);
        }
        (commands.len() + SUBSCRIBERS * delivered.len()) as u64
    });
}

fn saves_in_the_background_under_load(site: &Site) {
    let redis = Redis::start(site);
    let load = redis.start_load();
    // One client counts for itself, so a lost or repeated request shows in its replies.
    let witness = site.start(&redis.cli("-r -1 -i 0.0002 INCR witness > counts"));
    for saves in 1..=3 {
        redis.await_load(&load, 10_000);
        assert_eq!(redis.ask("BGSAVE"), "Background saving started\n");
        ask_until("the save ends", || {
            redis.statistic("rdb_bgsave_in_progress") == 0
        });
        let state = redis.ask("INFO persistence");
        assert!(state.contains("rdb_last_bgsave_status:ok"), "{state}");
        assert_eq!(number_after("rdb_saves:", &state), saves);
    }
    site.run(&format!("redis-check-rdb {}.rdb", redis.port));

    // These are the connections that the children held too.
    redis.await_load(&load, 10_000);
    site.assert_share("redis after BGSAVE", || redis.await_load(&load, 20_000));

    assert!(witness.is_running(), "{}", witness.describe());
    drop(witness);
    let counts = site.read("counts");
    let last = counts.lines().count().max(1);
    let expected: String = (1..=last).map(|count| format!("{count}\n")).collect();
    assert_same("the witness's counts", &counts, &expected);
}

fn keeps_a_replica_equal_under_load(site: &Site) {
    let (primary, replica) = (Redis::start(site), Redis::start(site));
    let load = primary.start_load();
    primary.await_load(&load, 10_000);
    replica.ask(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
    ask_until("the replica has its snapshot", || {
        primary.ask("INFO replication").contains("state=online")
    });
    primary.await_load(&load, 10_000);
    site.assert_share("redis with a replica", || {
        let copied = || number_after("slave_repl_offset:", &replica.ask("INFO replication"));
        let before = copied();
        primary.await_load(&load, 30_000) + copied() - before
    });

    drop(load);
    ask_until("the replica has caught up", || {
        // The one client left is the one that asks.
        primary.statistic("connected_clients") == 1
            && primary.statistic("master_repl_offset") == replica.statistic("slave_repl_offset")
    });
    assert!(number_after("db0:keys=", &replica.ask("INFO keyspace")) > 1900);
    assert_eq!(primary.ask("DEBUG DIGEST"), replica.ask("DEBUG DIGEST"));
    // A broken stream would have been mended by another synchronisation.
    assert_eq!(primary.statistic("sync_full"), 1);
    assert_eq!(primary.statistic("sync_partial_ok"), 0);
}
