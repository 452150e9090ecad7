//! A connection is on TCP while two processes hold its socket, and upgrades again when one *holder* is left.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::thread;
use std::time::Duration;

use libc::{SIGKILL, STDIN_FILENO};
use rsocket_tests::sys::family::{adopt_orphans, daemon, outlive_all_children};
use rsocket_tests::sys::process::{await_exit, fork, fork_to_outlive, system};
use rsocket_tests::sys::{Fd, Stream};

use crate::connection::Steps;
use crate::lane::{Lane, upgraded_pair};
use crate::partner::{Baton, Partner, close_inherited, with_echoing_peer};
use crate::peer::{echo, forked_client, stop_echo, this_program};

/// Makes enough calls, for long enough, that a lone holder would have upgraded.
#[track_caller]
pub fn prove_it_stays_on_tcp(socket: &Fd) {
    for _ in 0..3 {
        Lane::Tcp.prove_with_echo(socket);
        thread::sleep(Duration::from_millis(3));
    }
}

/// A child gives the socket up by `let_go`, and lives on.
fn upgrades_after_a_child(let_go: impl FnOnce(&Fd)) {
    with_echoing_peer(|socket| {
        let holder = Partner::fork(|baton| {
            baton.receive();
            let_go(&socket);
            baton.lend();
        });
        prove_it_stays_on_tcp(&socket);
        holder.baton.lend();
        Lane::Ring.prove_with_echo(&socket);
        holder.dismiss();
    });
}

#[scenario]
fn a_child_closes() {
    upgrades_after_a_child(close_inherited);
}

#[scenario]
fn a_child_closes_a_range() {
    upgrades_after_a_child(|socket| {
        let highest = socket.dup2(100).expect("dup2");
        close_inherited(socket);
        highest.close_range_upwards().expect("close_range");
    });
}

#[scenario]
fn a_child_puts_another_file_in_its_place() {
    upgrades_after_a_child(|socket| _ = Fd::pipe().0.dup2(socket.number()).expect("dup2").leak());
}

#[scenario]
fn a_child_exits_with_or_without_its_handlers() {
    with_echoing_peer(|socket| {
        for runs_handlers in [true, false] {
            let holder = Partner::fork(|baton| {
                baton.receive();
                if runs_handlers {
                    std::process::exit(0);
                }
            });
            prove_it_stays_on_tcp(&socket);
            holder.dismiss();
            Lane::Ring.prove_with_echo(&socket);
        }
    });
}

#[scenario]
fn a_child_is_killed_and_not_yet_reaped() {
    with_echoing_peer(|socket| {
        let holder = Partner::idle();
        prove_it_stays_on_tcp(&socket);
        holder.child.kill();
        await_exit(holder.child.id());
        Lane::Ring.prove_with_echo(&socket);
        expect!(holder.child.wait().signal(), Some(SIGKILL));
    });
}

/// Passes the baton from a new program, which then waits to get it back.
fn exec_and_lend(baton: &Baton) -> ! {
    baton.0.keep_across_exec();
    let script = format!("printf ! >&{0}; read -rn 1 <&{0}", baton.0.number());
    let error = Command::new("bash").args(["-c", &script]).exec();
    panic!("exec failed: {error}");
}

#[scenario]
fn a_child_execs_and_the_socket_closes_on_exec() {
    with_echoing_peer(|socket| {
        let holder = Partner::fork(|baton| exec_and_lend(baton));
        holder.baton.receive();
        Lane::Ring.prove_with_echo(&socket);
        holder.dismiss();
    });
}

#[scenario]
fn a_child_execs_and_keeps_the_socket() {
    with_echoing_peer(|socket| {
        let holder = Partner::fork(|baton| {
            socket.keep_across_exec();
            exec_and_lend(baton);
        });
        holder.baton.receive();
        prove_it_stays_on_tcp(&socket);
        holder.dismiss();
        // The program may have passed the socket on.
        prove_it_stays_on_tcp(&socket);
    });
}

/// The child uses the socket, so its parent must have stayed off the ring.
fn speak(socket: &Fd) {
    socket.put("the other holder");
    socket.take("the other holder");
}

#[scenario]
fn a_child_closes_one_of_two_copies_first() {
    with_echoing_peer(|socket| {
        let holder = Partner::fork(|baton| {
            let copy = socket.dup().expect("dup");
            close_inherited(&socket);
            baton.lend();
            speak(&copy);
            drop(copy);
            baton.lend();
        });
        holder.baton.receive();
        prove_it_stays_on_tcp(&socket);
        holder.baton.lend();
        Lane::Ring.prove_with_echo(&socket);
        holder.dismiss();
    });
}

#[scenario]
fn a_child_closes_every_other_descriptor_and_keeps_the_socket() {
    with_echoing_peer(|socket| {
        let holder = Partner::fork(|baton| {
            let above = baton.0.dup2(50).expect("dup2");
            above.close_range_upwards().expect("close_range");
            baton.lend();
            speak(&socket);
        });
        holder.baton.receive();
        prove_it_stays_on_tcp(&socket);
        holder.dismiss();
        Lane::Ring.prove_with_echo(&socket);
    });
}

#[scenario]
fn a_grandchild_outlives_the_child() {
    adopt_orphans();
    with_echoing_peer(|socket| {
        let (baton, theirs) = Baton::pair();
        let grandchild = || {
            theirs.receive();
            speak(&socket);
            close_inherited(&socket);
            theirs.pass();
        };
        fork(|| _ = fork_to_outlive(grandchild)).join();
        prove_it_stays_on_tcp(&socket);
        baton.lend();
        Lane::Ring.prove_with_echo(&socket);
    });
    outlive_all_children();
}

#[scenario]
fn three_holders_become_two_then_one() {
    with_echoing_peer(|socket| {
        let first = Partner::idle();
        let second = Partner::fork(|baton| {
            baton.receive();
            speak(&socket);
        });
        first.dismiss();
        prove_it_stays_on_tcp(&socket);
        second.dismiss();
        Lane::Ring.prove_with_echo(&socket);
    });
}

#[scenario]
fn a_child_only_reads_or_only_writes() {
    with_echoing_peer(|socket| {
        let reader = fork(|| socket.take("for the child"));
        socket.put("for the child");
        reader.join();
        Lane::Ring.prove_with_echo(&socket);
        fork(|| socket.put("for the parent")).join();
        socket.take("for the parent");
        Lane::Ring.prove_with_echo(&socket);
        fork(|| prove_it_stays_on_tcp(&socket)).join();
        Lane::Ring.prove_with_echo(&socket);
    });
}

#[scenario]
fn both_ends_are_in_the_process_that_forks_again_and_again() {
    let (client, server) = upgraded_pair();
    for _ in 0..10 {
        client.deliver(&server, "unread");
        fork(|| ()).join();
        server.take("unread");
        Lane::Ring.prove(&client, &server);
    }
}

#[scenario]
fn the_parent_closes_and_the_child_is_left() {
    with_echoing_peer(|socket| {
        let inheritor = Partner::fork(|baton| {
            prove_it_stays_on_tcp(&socket);
            baton.lend();
            Lane::Ring.prove_with_echo(&socket);
        });
        inheritor.baton.receive();
        drop(socket);
        inheritor.dismiss();
    });
}

/// The far end upgrades, then leaves the socket to a descendant by `pass_on` and ends.
fn upgrades_in_an_orphan(pass_on: impl FnOnce(&Fd), ending: Option<i32>) {
    adopt_orphans();
    let (socket, parent) = forked_client(|socket| {
        echo(&socket);
        pass_on(&socket);
    });
    Lane::Ring.prove_with_echo(&socket);
    stop_echo(&socket);
    socket.put("hello");
    socket.take("hello");
    if ending.is_some() {
        parent.kill();
    }
    expect!(parent.wait().signal(), ending);
    Lane::Ring.prove_with_echo(&socket);
    drop(socket);
    outlive_all_children();
}

#[scenario]
fn the_parent_exits_and_the_child_is_left() {
    upgrades_in_an_orphan(|socket| _ = fork_to_outlive(|| echo(socket)), None);
}

#[scenario]
fn the_parent_is_killed_and_the_child_is_left() {
    upgrades_in_an_orphan(
        |socket| fork_to_outlive(|| echo(socket)).join(),
        Some(SIGKILL),
    );
}

#[scenario(nic_sample)]
fn the_holder_becomes_a_daemon() {
    let detach = |socket: &Fd| {
        daemon();
        echo(socket);
    };
    upgrades_in_an_orphan(detach, None);
}

/// `run` has bash run a script, and waits for it.
fn goes_on_after_a_program(run: impl Fn(&str) -> Option<i32>) {
    adopt_orphans();
    with_echoing_peer(|socket| {
        let (baton, theirs) = Baton::pair();
        socket.keep_across_exec();
        theirs.0.keep_across_exec();
        expect!(run("exit 3"), Some(3));

        let (shared, turn) = (socket.number(), theirs.0.number());
        let background = format!("(read -rn 1 <&{turn}; printf late >&{shared}) >/dev/null &");
        expect!(run(&background), Some(0));
        prove_it_stays_on_tcp(&socket);
        baton.pass();
        socket.take("late");
        Lane::Tcp.prove_with_echo(&socket);
    });
    outlive_all_children();
}

#[scenario]
fn a_program_from_system_ends_before_its_own_child() {
    goes_on_after_a_program(|script| system(&format!("bash -c '{script}'")).code());
}

#[scenario]
fn a_program_from_popen_ends_before_its_own_child() {
    goes_on_after_a_program(|script| {
        let output = Stream::popen(&format!("bash -c '{script}'"));
        output.pclose().code()
    });
}

#[scenario]
fn a_plain_program_from_posix_spawn_ends_before_its_own_child() {
    goes_on_after_a_program(|script| {
        let mut shell = Command::new("/bin/bash");
        shell.args(["-c", script]).env_remove("LD_PRELOAD");
        shell.status().expect("bash").code()
    });
}

/// Sends the descriptor named next through the Unix socket that is standard input.
pub const FORWARDER: &str = "--forwarder";

pub fn run_forwarder(socket: &str) {
    let socket = Fd::inherited(socket.parse().expect("a number"));
    let sent = Fd::inherited(STDIN_FILENO).send_descriptor(&socket);
    sent.expect("SCM_RIGHTS");
}

/// While the descriptor is on its way, no process shows that it holds the socket.
#[scenario]
fn a_program_passes_the_socket_on_and_ends() {
    with_echoing_peer(|socket| {
        let (ours, theirs) = Fd::unix_pair();
        socket.keep_across_exec();
        let mut forwarder = this_program();
        forwarder.args([FORWARDER, &socket.number().to_string()]);
        expect!(
            forwarder.stdin(theirs).status().expect("spawn").code(),
            Some(0)
        );
        for _ in 0..10 {
            prove_it_stays_on_tcp(&socket);
        }
        speak(&ours.recv_descriptor().expect("SCM_RIGHTS"));
    });
}
