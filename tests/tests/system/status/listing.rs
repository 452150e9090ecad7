//! What `rsocket ss` shows, and to whom.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use rsocket_tests::LIBRARY;
use rsocket_tests::harness::{Job, Launcher, Scratch, library, rsocket_command};
use rsocket_tests::sys::family::has_root_for;
use serde_json::Value;

use crate::status::situation::{CHAT_BYTES, PYTHON, SCRIPT, Situation, rsocket, sockets_in};

fn count(socket: &Value, name: &str) -> u64 {
    socket["bytes"][name].as_u64().unwrap()
}

/// What iproute2 says that the socket has sent.
fn sent_by_the_kernels_count(socket: &Value) -> u64 {
    let [local, peer] = ["local", "peer"].map(|end| socket[end].as_str().unwrap());
    let line = format!("ss -Htni src {local} dst {peer}");
    let details = Job::run(&mut Launcher::KernelTcp.command_line(&line)).output();
    let sent = details
        .split_whitespace()
        .find_map(|word| word.strip_prefix("bytes_sent:"));
    sent.unwrap().parse().unwrap()
}

#[test]
fn a_listener_and_both_ends_are_listed_with_every_byte_on_its_lane() {
    let situation = Situation::new("busy");
    situation.assert_accelerated();
    let [listener, client, server] = &sockets_in(&situation.ss("--json"))[..] else {
        panic!("{}", situation.ss(""));
    };
    assert_eq!(
        (&listener["state"], &listener["peer"]),
        (&"LISTEN".into(), &Value::Null)
    );
    assert_eq!([&client["peer"], &server["local"]], [&listener["local"]; 2]);
    for end in [client, server] {
        assert_eq!(end["state"], "ESTAB");
        assert_eq!(end["processes"][0]["pid"], situation.job.id());
        assert_eq!(end["processes"][0]["name"], "python3");
        assert_eq!(count(end, "tcp_sent"), sent_by_the_kernels_count(end));
        for way in ["sent", "received"] {
            let lanes = ["ring", "tcp"].map(|lane| count(end, &format!("{lane}_{way}")));
            assert_eq!(lanes[0] + lanes[1], CHAT_BYTES);
        }
    }
    let table = situation.ss("-tnp");
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    let process = format!("python3({})", situation.job.id());
    let [local, peer] = ["local", "peer"].map(|end| client[end].as_str().unwrap());
    assert_eq!(rows[2][..5], ["ESTAB", local, peer, &process, "shm"]);
}

#[test]
fn a_connection_that_has_not_been_busy_has_the_kernels_counts_and_costs_no_board() {
    let situation = Situation::new("quiet");
    assert_eq!(
        ["tcp_sent", "tcp_received", "ring_sent"].map(|name| count(&situation.socket(), name)),
        [10, 10, 0]
    );
    let maps = fs::read_to_string(format!("/proc/{}/maps", situation.job.id())).unwrap();
    assert!(!maps.contains("memfd"), "{maps}");
}

#[test]
fn native_sockets_are_listed_though_the_kernel_has_none() {
    let situation = Situation::new("RSOCKET_MODE=native busy");
    let sockets = sockets_in(&situation.ss("--json"));
    let providers: Vec<_> = sockets.iter().map(|socket| &socket["provider"]).collect();
    assert_eq!(providers, ["native", "shm", "shm"]);
    assert_eq!(sockets[1]["peer"], sockets[0]["local"]);
    assert_eq!(
        ["ring_sent", "ring_received", "tcp_sent"].map(|name| count(&sockets[1], name)),
        [CHAT_BYTES, CHAT_BYTES, 0]
    );
}

#[test]
fn a_shared_socket_is_listed_once_with_every_holder() {
    let socket = Situation::new("forked").socket();
    assert_eq!(socket["processes"].as_array().unwrap().len(), 2);
    assert_eq!(
        count(&socket, "ring_sent") + count(&socket, "tcp_sent"),
        CHAT_BYTES
    );
}

#[test]
fn a_process_that_gave_its_board_up_makes_another() {
    Situation::new("descriptors_regained").assert_accelerated();
}

#[test]
fn idle_sockets_get_their_records_back_after_a_shortage_of_descriptors() {
    Situation::new("RSOCKET_PORTS=1 idle_after_shortage").assert_reason("port", "RSOCKET_PORTS");
    Situation::new("RSOCKET_MODE=native idle_after_shortage").assert_accelerated();
}

#[test]
fn a_write_only_mapping_such_as_a_nics_is_not_taken_for_a_flag() {
    Situation::new("with_a_doorbell").assert_accelerated();
}

#[test]
fn a_socket_of_our_network_is_listed_though_its_holder_is_in_another() {
    if has_root_for("a network namespace") {
        assert_eq!(Situation::new("moved_away").socket()["state"], "ESTAB");
    }
}

#[test]
fn the_board_goes_with_its_last_record() {
    let situation = Situation::new("all_closed");
    let maps = fs::read_to_string(format!("/proc/{}/maps", situation.job.id())).unwrap();
    assert!(!maps.contains("memfd"), "{maps}");
}

#[test]
fn a_listener_keeps_its_reason_in_a_daemon() {
    let situation = Situation::new("RSOCKET_PORTS=1 daemon");
    let sockets = sockets_in(&Job::run(&mut rsocket("ss --json -l --reason port")).output());
    assert!(
        sockets
            .iter()
            .any(|socket| socket["inode"] == situation.inode)
    );
}

#[test]
fn a_process_without_the_library_is_not_listed() {
    let situation = Situation::start(Launcher::KernelTcp.command(PYTHON).args([SCRIPT, "busy"]));
    assert_eq!(sockets_in(&situation.ss("--json")), Vec::<Value>::new());
}

#[test]
fn filters_choose_among_the_sockets() {
    let situation = Situation::new("option");
    let socket = situation.socket();
    let port = |end: &str| {
        socket[end]
            .as_str()
            .unwrap()
            .rsplit(':')
            .next()
            .unwrap()
            .to_owned()
    };
    for (flags, expected) in [
        ("-l", 1),
        ("--connected", 2),
        ("--reason OPTION,off", 1),
        ("--reason off", 0),
        ("--on-tcp", 1),
        ("--accelerated", 1),
        ("--program PY*", 3),
        ("--program -python3", 0),
        ("--address 127.0.0.1", 3),
        ("--address ::1", 0),
        (&format!("--port {}", port("peer")), 3),
        (&format!("--port {}", port("local")), 2),
        (&format!("--port -{}", port("local")), 1),
    ] {
        assert_eq!(
            sockets_in(&situation.ss(&format!("--json {flags}"))).len(),
            expected,
            "{flags}"
        );
    }
}

#[test]
fn watching_gives_rates_that_agree_with_the_counts() {
    let situation = Situation::new("talking");
    let lines = situation.ss("--json --watch 0.2 --count 2 --connected");
    let [first, second] = [0, 1].map(|line| sockets_in(lines.lines().nth(line).unwrap()).remove(0));
    let moved = count(&second, "ring_sent") - count(&first, "ring_sent");
    let rate = second["bytes_per_second"]["ring_sent"].as_u64().unwrap();
    assert!(
        rate > 0 && rate <= 5 * moved,
        "{rate} a second, and {moved} in all"
    );
    assert!(situation.ss("-w 0.05 -c 1").contains("B/s"));
}

#[test]
fn a_process_name_is_escaped_in_every_output() {
    const ESCAPED: &str = r"\u{1b}[2J\n\u{9b}\xff) x";
    let situation = Situation::new("badly_named");
    assert_eq!(situation.socket()["processes"][0]["name"], ESCAPED);
    assert!(situation.ss("").contains(ESCAPED));
    for flags in ["", "--json", "-w 0.01 -c 1", "--json -w 0.01 -c 1"] {
        let output = situation.ss(flags);
        assert!(
            output
                .bytes()
                .all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)),
            "{output:?}"
        );
    }
}

#[test]
fn a_user_sees_their_own_processes_and_root_sees_all() {
    if !has_root_for("processes of two users") {
        return;
    }
    let folder = Scratch::create();
    fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let [command, copy, script] =
        ["rsocket", LIBRARY, "script.py"].map(|name| folder.path().join(name));
    for (from, to) in [
        (rsocket_command(), &command),
        (library(), &copy),
        (SCRIPT.into(), &script),
    ] {
        Job::run(Launcher::KernelTcp.command("install").args([&from, to])).assert_success();
    }
    let as_user = |user: u32, words: &[&str]| {
        let mut rsocket = Launcher::KernelTcp.command(&command);
        rsocket
            .args(words)
            .uid(user)
            .gid(user)
            .current_dir(folder.path());
        rsocket
    };
    let users = [40_011, 40_012];
    let situations = users
        .map(|user| Situation::start(&mut as_user(user, &["run", PYTHON, "script.py", "busy"])));
    for (user, expected) in [
        (users[0], [true, false]),
        (users[1], [false, true]),
        (0, [true, true]),
    ] {
        let sockets =
            sockets_in(&Job::run(&mut as_user(user, &["ss", "--json", "--accelerated"])).output());
        let is_seen = |situation: &Situation| {
            sockets
                .iter()
                .any(|socket| socket["inode"] == situation.inode)
        };
        assert_eq!(situations.each_ref().map(is_seen), expected);
    }
}

#[test]
fn a_process_in_another_network_namespace_is_listed() {
    if has_root_for("a private network") {
        let situation = Situation::new("busy");
        rsocket_tests::sys::process::enter_private_network().unwrap();
        situation.assert_accelerated();
        assert_eq!(sockets_in(&situation.ss("--json --listening")).len(), 1);
    }
}

#[test]
fn a_bad_filter_is_a_usage_error() {
    for flags in [
        "--port http",
        "--watch 0",
        "--count 2",
        "--pid x",
        "--address host",
    ] {
        let ended = Job::run(&mut rsocket(&format!("ss {flags}")));
        assert_eq!(ended.status.code(), Some(2), "{flags}");
        assert!(
            ended.stderr.contains(flags.split(' ').next().unwrap()),
            "{}",
            ended.stderr
        );
    }
}
