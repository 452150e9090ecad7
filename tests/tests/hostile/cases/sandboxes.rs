//! A server whose seccomp filter denies calls that only the library makes.

use std::collections::BTreeSet;
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Scratch, library};

use crate::victim::Server;

const HOST: &str = "127.0.0.1";
/// The first write is long enough to be cut into pieces. The second list starts after the upgrade.
const WORK: [&str; 2] = [
    "piece 131072 ping 1 400000 piece 0 ping 400 64",
    "ping 300 64 ping 3 900000 ping 300 64",
];
const BYTES_OF_FIRST_LIST: u64 = 400_000 + 400 * 64;

/// Runs an honest client under the library, and returns how many bytes of the second list it sent by TCP.
#[track_caller]
fn work(server: &Server) -> u64 {
    let steps = format!(
        "connect {HOST} {} {} tcp {} tcp shutdown eof close",
        server.address.port(),
        WORK[0],
        WORK[1]
    );
    let mut client = Launcher::LdPreload.command(env!("PEER_PROGRAM"));
    let client = Job::start(client.args(steps.split(' '))).finish_within(rsocket_tests::TIMEOUT);
    let answer = client.output();
    assert!(answer.starts_with("> ok"), "{answer}");
    let numbers: Vec<u64> = answer.split_whitespace().flat_map(str::parse).collect();
    server.assert_rests();
    assert!(server.job.stdout().ends_with("ended: EOF\n"));
    numbers[7] - numbers[2]
}

const ALL_OF_SECOND_LIST: u64 = 600 * 64 + 3 * 900_000;

fn sandboxed(waits: &str, filter: &str) -> Server {
    let mut command = Server::command(waits, HOST);
    command
        .env("RSOCKET_UPGRADE", "busy")
        .args(filter.split(' '));
    Server::start(&mut command, HOST)
}

/// The numbers of the calls that a server makes in all, and once it has printed its port.
fn calls(waits: &str, is_preloaded: bool) -> [BTreeSet<u32>; 2] {
    let folder = Scratch::create();
    let mut command = Command::new("strace");
    command
        .args(["-f", "-n", "-o"])
        .arg(folder.path().join("trace"));
    if is_preloaded {
        command.arg(format!("--env=LD_PRELOAD={}", library().display()));
    }
    let server = Server::start(command.args([env!("ECHO_SERVER"), waits, HOST]), HOST);
    work(&server);
    let trace = folder.read("trace");
    let number = |line: &str| line.split(['[', ']']).nth(1)?.trim().parse().ok();
    let serving = trace.lines().skip_while(|line| !line.contains("\"port "));
    [
        trace.lines().filter_map(number).collect(),
        serving.filter_map(number).collect(),
    ]
}

/// Tracing finds the calls, so that the list cannot go stale.
fn goes_on_whichever_call_is_denied(waits: &str) {
    let ([all_own, own], [all, serving]) = (calls(waits, false), calls(waits, true));
    assert!(
        serving.contains(&(libc::SYS_memfd_create as u32)),
        "{serving:?}"
    );
    let late = BYTES_OF_FIRST_LIST.to_string();
    let moments = [
        ("exec", &all - &all_own),
        ("0", &serving - &own),
        (&late, &serving - &own),
    ];
    for (when, mut denied) in moments {
        // The server makes these to get into its sandbox.
        denied.retain(|&call| ![libc::SYS_prctl, libc::SYS_seccomp].contains(&call.into()));
        let each: Vec<_> = denied.iter().map(u32::to_string).collect();
        for (index, calls) in each.iter().chain([&each.join(" ")]).enumerate() {
            let filter = format!("{when} {} {calls}", ["prctl", "seccomp"][index % 2]);
            println!("denying {filter}");
            let server = sandboxed(waits, &filter);
            if work(&server) == ALL_OF_SECOND_LIST {
                server.assert_says("on TCP, because");
            }
        }
    }
}

macro_rules! servers {
    ($($waits:ident)*) => {$(
        #[test]
        fn $waits() {
            super::goes_on_whichever_call_is_denied(stringify!($waits));
        }
    )*};
}

mod goes_on_whichever_call_is_denied {
    servers!(threads poll edge);
}

#[test]
fn each_reason_names_what_is_denied() {
    let netlink = format!("{}:{}", libc::SYS_socket, libc::AF_NETLINK);
    for (call, reason) in [
        (netlink, "a netlink socket failed: Operation not permitted"),
        (libc::SYS_memfd_create.to_string(), "memfd_create"),
        (
            libc::SYS_sendto.to_string(),
            "a sandbox denies the system call sendto",
        ),
    ] {
        let server = sandboxed("epoll", &format!("exec prctl {call}"));
        assert_eq!(work(&server), ALL_OF_SECOND_LIST);
        server.assert_says(reason);
    }
}

#[test]
fn a_filter_that_denies_nothing_of_ours_costs_only_a_moment_on_tcp() {
    let server = sandboxed(
        "epoll",
        &format!("{BYTES_OF_FIRST_LIST} seccomp {}", libc::SYS_execve),
    );
    assert!(work(&server) < ALL_OF_SECOND_LIST);
    assert_eq!(server.job.stderr().matches("upgraded, on shm").count(), 2);
}

#[test]
fn under_a_filter_of_its_own_that_kills_a_program_stays_on_tcp() {
    let allowed = [libc::SYS_mmap, libc::SYS_munmap];
    for waits in ["threads", "forks", "poll", "epoll"] {
        let ([all_own, own], [all, serving]) = (calls(waits, false), calls(waits, true));
        let late = BYTES_OF_FIRST_LIST.to_string();
        let moments = [
            ("start", &all - &all_own),
            ("0", &serving - &own),
            (&late, &serving - &own),
        ];
        for (when, mut ours) in moments {
            ours.retain(|&call| !allowed.contains(&call.into()));
            let ours: Vec<_> = ours.iter().map(u32::to_string).collect();
            println!("{waits}: from {when}, killing for {ours:?}");
            let server = sandboxed(waits, &format!("{when} kill {}", ours.join(" ")));
            assert!(work(&server) >= ALL_OF_SECOND_LIST - 64);
            // This connection is accepted inside the sandbox, unless only a thread or a child entered it.
            work(&server);
            server.assert_says("can kill it for a system call");
        }
    }
}

#[test]
fn an_inherited_filter_that_kills_for_any_call_of_ours_leaves_tcp() {
    for waits in ["threads", "forks", "epoll"] {
        let ([own, _], [all, _]) = (calls(waits, false), calls(waits, true));
        let ours = (&all - &own).into_iter().map(libc::c_long::from);
        // The first two start and end the probe, and the library can spare the third.
        let others = [libc::SYS_clone, libc::SYS_exit_group, libc::SYS_munlock];
        for call in ours.filter(|call| !others.contains(call)) {
            println!("{waits}: killing for {call}");
            let server = sandboxed(waits, &format!("exec kill {call}"));
            assert_eq!(work(&server), ALL_OF_SECOND_LIST);
        }
        let server = sandboxed(waits, &format!("exec kill {}", libc::SYS_memfd_create));
        work(&server);
        server.assert_says(": on TCP, because the program entered a sandbox");
    }
}

#[test]
fn the_probe_works_where_it_must_not_share_memory() {
    for (call, is_on_tcp) in [(libc::SYS_memfd_create, true), (libc::SYS_reboot, false)] {
        let mut command = Launcher::LdPreload.command("setarch");
        command.args(["--uname-2.6", env!("ECHO_SERVER"), "epoll", HOST]);
        command.args(["exec", "kill", &call.to_string()]);
        let by_tcp = work(&Server::start(&mut command, HOST));
        assert_eq!(by_tcp == ALL_OF_SECOND_LIST, is_on_tcp);
    }
}

#[test]
fn an_inherited_filter_that_kills_for_calls_that_we_can_spare_leaves_the_rings() {
    let calls = [
        libc::SYS_reboot,
        libc::SYS_munlock,
        libc::SYS_shmget,
        libc::SYS_get_robust_list,
    ];
    let filter = format!("exec kill {}", calls.map(|call| call.to_string()).join(" "));
    for waits in ["forks", "epoll"] {
        assert!(work(&sandboxed(waits, &filter)) < ALL_OF_SECOND_LIST);
    }
}

#[test]
fn a_filter_that_is_refused_or_a_helpers_own_leaves_the_connection_its_rings() {
    for how in ["refused", "helper"] {
        let filter = format!("{BYTES_OF_FIRST_LIST} {how} {}", libc::SYS_execve);
        assert!(work(&sandboxed("epoll", &filter)) < ALL_OF_SECOND_LIST);
    }
}
