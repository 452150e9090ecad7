//! Listeners that pass to another process, and servers that change their user.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use libc::{EAGAIN, EPOLLIN, F_DUPFD, O_NONBLOCK, STDIN_FILENO};
use rsocket_tests::sys::family::{drop_privileges, is_root};
use rsocket_tests::sys::process::fork;
use rsocket_tests::sys::{Errno, Fd, WaitCall};

use crate::connection::{Listener, SOON, Steps, connect, through_nic};
use crate::holders::prove_it_stays_on_tcp;
use crate::lane::{Lane, upgraded_pair};
use crate::partner::{Partner, close_inherited, with_echoing_peer};
use crate::pattern::pattern;
use crate::peer::{echo, this_program};
use crate::sleeper::while_asleep;

/// Accepts one client on the descriptor named next, and echoes.
pub const ACCEPTOR: &str = "--acceptor";

/// In place of an fd: the listener will come through the Unix socket that is standard input.
const PASSED: &str = "passed";

pub fn run_acceptor(listener: &str) {
    // A connection that took the fd of standard input would stay on TCP.
    let input = ManuallyDrop::new(Fd::inherited(STDIN_FILENO));
    let listener = match listener {
        PASSED => input.recv_descriptor(),
        number => Ok(Fd::inherited(number.parse().expect("a number"))),
    };
    echo(&listener.expect("SCM_RIGHTS").accept().expect("accept"));
}

/// Only a program with the library can upgrade.
fn acceptor(listener: &str, lane: Lane) -> Command {
    let mut program = this_program();
    program.args([ACCEPTOR, listener]);
    if lane == Lane::Tcp {
        program.env_remove("LD_PRELOAD");
    }
    program
}

/// `start` gives the listener away, and returns the way to wait for its new holder.
fn serves_elsewhere<Wait: FnOnce() -> Option<i32>>(start: impl Fn(&Fd, Lane) -> Wait) {
    let listener = Listener::open();
    for lane in [Lane::Ring, Lane::Tcp] {
        let wait = start(&listener.socket, lane);
        lane.prove_with_echo(&connect(listener.address));
        expect!(wait(), Some(0));
        Lane::Ring.prove(&connect(listener.address), &listener.accept());
    }
}

#[scenario]
fn an_accept_that_outlives_its_fd_spares_that_fds_next_connection() {
    let Listener { socket, address } = Listener::open();
    let (client, server) = upgraded_pair();
    let (number, later) = (socket.number(), OnceLock::new());
    let reuse_the_fd = |_| {
        drop(socket);
        let copy = server.dup_by_fcntl(F_DUPFD, number).expect("F_DUPFD");
        assert_eq!(copy.number(), number);
        client.deliver(&copy, "unread");
        later.get_or_init(|| (copy, connect(address)));
    };
    let accept = || ManuallyDrop::new(Fd::inherited(number)).accept();
    while_asleep(accept, reuse_the_fd).expect("accept");
    let (copy, _) = later.get().expect("the copy");
    copy.take("unread");
    Lane::Ring.prove(&client, copy);
}

#[scenario]
fn one_crosses_exec() {
    serves_elsewhere(|listener, lane| {
        let child = fork(|| {
            listener.keep_across_exec();
            let error = acceptor(&listener.number().to_string(), lane).exec();
            panic!("exec failed: {error}");
        });
        || child.wait().code()
    });
}

#[scenario]
fn one_becomes_a_programs_standard_input() {
    serves_elsewhere(|listener, lane| {
        let copy = listener.dup().expect("dup");
        let mut child = acceptor("0", lane).stdin(copy).spawn().expect("spawn");
        move || child.wait().expect("wait").code()
    });
}

#[scenario]
fn one_crosses_a_unix_socket() {
    serves_elsewhere(|listener, lane| {
        let (ours, theirs) = Fd::unix_pair();
        let mut child = acceptor(PASSED, lane).stdin(theirs).spawn().expect("spawn");
        ours.send_descriptor(listener).expect("SCM_RIGHTS");
        move || child.wait().expect("wait").code()
    });
}

#[scenario(nic_sample)]
fn a_child_closes_its_copy_and_exits() {
    let listener = Listener::open();
    for _ in 0..2 {
        Lane::Ring.prove(&connect(listener.address), &listener.accept());
        fork(|| close_inherited(&listener.socket)).join();
    }
    Lane::Ring.prove(&connect(listener.address), &listener.accept());
}

/// Serves one client after another until it is dismissed.
fn worker(listener: &Fd) -> Partner {
    Partner::fork(|baton| {
        let interests = [(&baton.0, EPOLLIN), (listener, EPOLLIN)];
        while WaitCall::Poll.wait(&interests, SOON).expect("poll")[0] == 0 {
            match listener.accept() {
                Err(Errno(EAGAIN)) => (),
                socket => echo(&socket.expect("accept")),
            }
        }
    })
}

#[scenario]
fn workers_are_replaced_under_load_and_lose_no_request() {
    const CLIENTS: usize = 3;
    const GENERATIONS: usize = 12;
    let listener = Listener::open();
    listener.socket.set_status_flag(O_NONBLOCK, true);
    let mut workers: VecDeque<_> = (0..CLIENTS).map(|_| worker(&listener.socket)).collect();
    let client = |number| {
        Partner::fork(|baton| {
            // Each turn allows two connections, so the load lasts as long as the replacing does.
            for generation in 0..GENERATIONS {
                baton.receive();
                let busy = connect(listener.address);
                Lane::Ring.prove_with_echo(&busy);
                drop(busy);
                baton.pass();
                let request = pattern(number * GENERATIONS + generation, 100);
                let short = connect(listener.address);
                short.put(request);
                short.take(request);
            }
        })
    };
    let clients: Vec<_> = (0..CLIENTS).map(client).collect();
    for _ in 0..GENERATIONS {
        clients.iter().for_each(|client| client.baton.pass());
        workers.push_back(worker(&listener.socket));
        workers.pop_front().expect("a worker").dismiss();
        clients.iter().for_each(|client| client.baton.receive());
    }
    clients.into_iter().for_each(|client| client.child.join());
    workers.into_iter().for_each(Partner::dismiss);
}

#[scenario]
fn a_worker_without_privileges_accelerates_its_masters_listener() {
    let _earlier = upgraded_pair();
    let listener = Listener::open();
    let worker = fork(|| {
        drop_privileges();
        echo(&listener.accept());
    });
    Lane::Ring.prove_with_echo(&connect(listener.address));
    worker.join();
}

#[scenario]
fn a_connection_outlasts_its_holders_privileges() {
    with_echoing_peer(|socket| {
        socket.deliver(&socket, "unread");
        drop_privileges();
        socket.take("unread");
        Lane::Ring.prove_with_echo(&socket);
        upgraded_pair();
    });
}

#[scenario]
fn a_child_without_privileges_takes_over_a_connection() {
    with_echoing_peer(|socket| {
        socket.deliver(&socket, "unread");
        let session = Partner::fork(|baton| {
            // On one host, a socket upgrades only for the user that made or accepted it.
            let stays_on_tcp = is_root() && !through_nic();
            drop_privileges();
            baton.receive();
            socket.take("unread");
            if stays_on_tcp {
                prove_it_stays_on_tcp(&socket);
            } else {
                Lane::Ring.prove_with_echo(&socket);
            }
        });
        drop(socket);
        session.dismiss();
    });
}
