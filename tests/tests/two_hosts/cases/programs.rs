//! Unmodified programs work between the hosts, and the kernel sees their bytes leave TCP.

use std::hash::{BuildHasher, RandomState};

use crate::host::Family::{self, V4, V6};
use crate::host::{BOTH_HOSTS, Host, eventually, fresh_port};
use crate::library::Provider;
use crate::peer::MIB;
use crate::program::{Program, TIME_LIMIT};

cases! {
    iperf3_sends [ibverbs_full_run, rxe_full_run] |provider| iperf3(provider, V4, false);
    iperf3_receives [ibverbs_full_run, rxe_full_run] |provider| iperf3(provider, V4, true);
    iperf3_receives_on_ipv6 [ibverbs_full_run, rxe_full_run] |provider| iperf3(provider, V6, true);
    redis_serves [ibverbs, rxe_full_run] |provider| redis(provider, V4);
    redis_serves_on_ipv6 [ibverbs_full_run, rxe_full_run] |provider| redis(provider, V6);
}

/// The sum of every `NAME:NUMBER` in the text.
fn sum_of(name: &str, text: &str) -> u64 {
    let fields = text
        .split_whitespace()
        .filter_map(|word| word.split_once(':'));
    let values = fields.filter(|(field, _)| *field == name);
    values
        .map(|(_, value)| value.parse::<u64>().expect("a number"))
        .sum()
}

/// What the kernels say has been written to the port's connections, which have `sockets` ends.
#[track_caller]
fn written_to_tcp(port: u16, sockets: usize) -> u64 {
    let command = format!("ss -HOtin state established ( sport = :{port} or dport = :{port} )");
    let table = BOTH_HOSTS.map(|host| host.run(&command)).join("\n");
    assert_eq!(table.lines().count(), sockets, "{table}");
    let written =
        sum_of("bytes_sent", &table) - sum_of("bytes_retrans", &table) + sum_of("notsent", &table);
    assert!(written > 0, "every connection starts on TCP:\n{table}");
    written
}

/// `work` returns how many bytes of payload are known to have moved while it ran. Each socket also
/// sends `keep_alive` bytes by TCP once a second, however slowly the hosts run.
#[track_caller]
fn assert_off_tcp(port: u16, sockets: usize, keep_alive: usize, work: impl FnOnce() -> u64) {
    let start = std::time::Instant::now();
    let before = written_to_tcp(port, sockets);
    let payload = work();
    let on_tcp = written_to_tcp(port, sockets) - before;
    println!("{on_tcp} bytes crossed TCP for a payload of {payload}");
    let keep_alives = start.elapsed().as_secs() * (sockets * keep_alive) as u64;
    assert!(
        on_tcp < payload / 20 + keep_alives,
        "5% or more crossed TCP"
    );
}

/// The bytes in iperf3's next report of an interval.
fn next_interval(receiver: &mut Program) -> u64 {
    let line = receiver.next_line(" sec ", TIME_LIMIT);
    let mut words = line
        .split_whitespace()
        .skip_while(|word| *word != "sec")
        .skip(1);
    let amount: f64 = words
        .next()
        .and_then(|word| word.parse().ok())
        .expect("an amount");
    let unit = ["Bytes", "KBytes", "MBytes", "GBytes"];
    let name = words.next().expect("a unit");
    let power = unit
        .iter()
        .position(|unit| *unit == name)
        .expect("a known unit");
    (amount * 1024f64.powi(power as i32)) as u64
}

fn iperf3(provider: Provider, family: Family, reverse: bool) {
    let (settings, port) = (provider.auto(family), fresh_port());
    let address = Host::Far.address(family);
    let common = format!("iperf3 --port {port} --interval 0.5 --forceflush");
    let mut server = Host::Far.start(&settings, &format!("{common} --server --bind {address}"));
    let direction = if reverse { "--reverse" } else { "" };
    let client = format!("{common} --client {address} {direction}");

    server.next_line("Server listening", TIME_LIMIT);
    Host::Near
        .start(&settings, &format!("{client} --time 3"))
        .succeeds();

    // How soon an emulated host upgrades is not known, so this run lasts until it has been measured.
    server.next_line("Server listening", TIME_LIMIT);
    let earlier_upgrades = server.count(&provider.upgraded());
    let mut client = Host::Near.start(&settings, &format!("{client} --time 600"));
    eventually("both ends upgrade", || {
        client.assert_running();
        client.count(&provider.upgraded()) > 0
            && server.count(&provider.upgraded()) > earlier_upgrades
    });
    let receiver = if reverse { &mut client } else { &mut server };
    // A control connection and a data connection.
    assert_off_tcp(port, 4, 0, || {
        receiver.skip_output();
        // This interval began before the count was taken.
        next_interval(receiver);
        let mut payload = 0;
        eventually("enough is received", || {
            payload += next_interval(receiver);
            payload >= 24 * MIB
        });
        payload
    });
}

fn redis(provider: Provider, family: Family) {
    const LOAD_CLIENTS: usize = 3;
    let (settings, port) = (provider.auto(family), fresh_port());
    let address = Host::Far.address(family);
    // Others may be able to reach a real host.
    let password = RandomState::new().hash_one(port);
    let options = format!(
        "--bind {address} --port {port} --requirepass {password} --dir /tmp --dbfilename rsocket-test-{port}.rdb --save"
    );
    let words: Vec<_> = ["redis-server"]
        .into_iter()
        .chain(options.split(' '))
        .chain([""])
        .collect();
    let mut server = Host::Far.start_words(&settings, &words);
    server.next_line("Ready to accept connections", TIME_LIMIT);

    let target = format!("-h {address} -p {port} -a {password}");
    let cli = format!("redis-cli --no-auth-warning {target}");
    let value: String = (0..2000).map(|number| format!("{number}-")).collect();
    let load =
        format!("redis-benchmark {target} -c {LOAD_CLIENTS} -n 1000000000 --csv ECHO {value}");
    let mut load = Host::Near.start(&settings, &load);
    // One client counts for itself, so a lost, repeated or changed request shows in its replies.
    let script = "return(redis.call('incr','witness')..ARGV[1])";
    let witness = format!("{cli} -r -1 -i 0.02 EVAL {script} 0 :{value}");
    let mut witness = Host::Near.start(&settings, &witness);
    eventually("every connection upgrades", || {
        load.assert_running();
        witness.assert_running();
        server.count(&provider.upgraded()) > LOAD_CLIENTS
    });

    let served = || {
        let statistics = Host::Near.run(&format!("{cli} INFO stats"));
        sum_of("total_net_input_bytes", &statistics) + sum_of("total_net_output_bytes", &statistics)
    };
    let replies_before = witness.count(&value);
    assert_off_tcp(port, 2 * (LOAD_CLIENTS + 1), value.len(), || {
        let (before, mut payload) = (served(), 0);
        eventually("enough is served", || {
            payload = served() - before;
            payload >= 8 * MIB && witness.count(&value) > replies_before + 20
        });
        payload
    });

    // The program's allocator holds every lock of its own during a fork, and libibverbs allocates.
    assert!(
        Host::Near
            .run(&format!("{cli} BGSAVE"))
            .contains("saving started")
    );
    let replies_before = witness.count(&value);
    eventually("it goes on serving", || {
        witness.count(&value) > replies_before + 20
    });
    server.next_line("Background saving terminated", TIME_LIMIT);
    Host::Far.run(&format!("rm /tmp/rsocket-test-{port}.rdb"));
    load.assert_running();
    let replies = witness
        .output()
        .iter()
        .filter(|line| !line.starts_with("rsocket"));
    for (count, reply) in (1..).zip(replies) {
        assert!(
            *reply == format!("{count}:{value}"),
            "reply {count} is {reply:.40}"
        );
    }
}
