//! When a socket must go back to the kernel with ring bytes unread, a *proxy socket* takes its place. It must act as the
//! same socket.

use std::net::{Ipv6Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use libc::*;
use rsocket_tests::sys::family::{adopt_orphans, outlive_all_children};
use rsocket_tests::sys::process::{fork, system};
use rsocket_tests::sys::{Fd, Result, WaitCall};

use crate::connection::{BRIEFLY, Listener, SOON, Steps, connect};
use crate::lane::{Lane, upgraded_pair};
use crate::partner::Partner;
use crate::pattern::{KIB, MIB, pattern};
use crate::pump::{Flow, Style};
use crate::sleeper::while_asleep;
use crate::steps::MoreSteps;
use crate::transcript::text;
use crate::waiting::epoll::{expect_event, watching};

/// A program that holds a socket, and never touches it, until this is dropped.
pub struct Bystander(Child);

impl Bystander {
    pub fn inheriting(socket: &Fd) -> Self {
        socket.keep_across_exec();
        let program = Command::new("/bin/cat").stdin(Stdio::piped()).spawn();
        Self(program.expect("cat"))
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        assert!(self.0.wait().expect("wait").success());
    }
}

/// The server's end has "unread" in its ring.
pub fn pair_with_unread() -> (Fd, Fd) {
    let (client, server) = upgraded_pair();
    client.deliver(&server, "unread");
    (client, server)
}

/// A low-water mark gives the socket a proxy socket that lasts only until the connection is busy again.
pub fn give_proxy(socket: &Fd) {
    let inode =
        || std::fs::read_link(format!("/proc/self/fd/{}", socket.number())).expect("a link");
    let before = inode();
    for mark in [2, 1] {
        socket
            .setsockopt(SOL_SOCKET, SO_RCVLOWAT, mark)
            .expect("SO_RCVLOWAT");
    }
    assert_eq!(inode() != before, crate::lane::preloaded());
}

const OPTIONS: [(c_int, c_int, c_int); 9] = [
    (SOL_SOCKET, SO_KEEPALIVE, 1),
    (SOL_SOCKET, SO_OOBINLINE, 1),
    (SOL_SOCKET, SO_SNDBUF, 50_000),
    (SOL_SOCKET, SO_RCVBUF, 50_000),
    (IPPROTO_TCP, TCP_NODELAY, 0),
    (IPPROTO_TCP, TCP_KEEPIDLE, 123),
    (IPPROTO_TCP, TCP_KEEPCNT, 3),
    (IPPROTO_TCP, TCP_USER_TIMEOUT, 60_000),
    (IPPROTO_IP, IP_TOS, 0x10),
];

fn set_options(socket: &Fd) {
    for (level, name, value) in OPTIONS {
        expect!(socket.setsockopt(level, name, value), Ok(()));
    }
    socket.set_timeout(SO_RCVTIMEO, Duration::from_secs(30));
    socket.set_linger(7);
}

fn observe_options(socket: &Fd) {
    let values =
        OPTIONS.map(|(level, name, _)| socket.getsockopt(level, name).expect("getsockopt"));
    observe!(values);
    observe!(socket.option_bytes::<16>(SOL_SOCKET, SO_RCVTIMEO)).expect("SO_RCVTIMEO");
    observe!(socket.option_bytes::<8>(SOL_SOCKET, SO_LINGER)).expect("SO_LINGER");
}

#[scenario]
fn options_set_before_are_kept() {
    let (client, server) = pair_with_unread();
    set_options(&server);
    give_proxy(&server);
    observe_options(&server);
    server.take("unread");
    Lane::Ring.prove(&client, &server);
    observe_options(&server);
}

#[scenario]
fn options_set_meanwhile_are_kept() {
    let (client, server) = pair_with_unread();
    give_proxy(&server);
    set_options(&server);
    server.take("unread");
    Lane::Ring.prove(&client, &server);
    observe_options(&server);
}

#[scenario]
fn urgent_data_crosses_both_ways() {
    let (client, server) = pair_with_unread();
    let _bystander = Bystander::inheriting(&server);
    server.put("unread");
    for (sender, receiver) in [(&client, &server), (&server, &client)] {
        expect!(sender.send(b"!", MSG_OOB), Ok(1));
        expect!(
            WaitCall::Poll.wait_for(receiver, EPOLLPRI, SOON),
            Ok(EPOLLPRI)
        );
        expect!(receiver.recv_text(8, MSG_OOB), text("!"));
        sender.put("after");
        expect!(receiver.recv_text(64, 0), text("unread"));
        receiver.take("after");
    }
}

#[scenario]
fn every_copy_goes_on_in_order() {
    let (client, server) = pair_with_unread();
    let copy = server.dup().expect("dup");
    give_proxy(&server);
    let later = copy.dup().expect("dup");
    for (socket, part) in [(&copy, "un"), (&server, "re"), (&later, "ad")] {
        socket.take(part);
    }
    drop(server);
    Lane::Ring.prove(&client, &later);
    Lane::Ring.prove(&client, &copy);
}

#[scenario]
fn a_copy_made_after_a_childs_program_goes_on_in_order() {
    let copiers: [fn(&Fd) -> Result<Fd>; 3] = [
        Fd::dup,
        |fd| fd.dup2(100),
        |fd| fd.dup_by_fcntl(F_DUPFD, 200),
    ];
    for copier in copiers {
        let (client, server) = pair_with_unread();
        fork(|| drop(Bystander::inheriting(&server))).join();
        let copy = copier(&server).expect("a copy");
        client.put(", later");
        copy.take("unread, later");
        Lane::Tcp.prove(&client, &copy);
    }
}

#[scenario(nic_sample)]
fn a_holder_from_an_earlier_fork_goes_on_in_order() {
    let (client, server) = pair_with_unread();
    let sibling = Partner::fork(|baton| {
        let set = watching(&server, EPOLLIN);
        baton.lend();
        expect_event(&set, EPOLLIN);
        server.take("re");
        server.put("sibling, ");
    });
    sibling.baton.receive();
    let bystander = Bystander::inheriting(&server);
    server.take("un");
    sibling.dismiss();
    server.take("ad");
    server.put("parent");
    client.take("sibling, parent");
    drop(bystander);
    Lane::Tcp.prove(&client, &server);
}

#[scenario]
fn edges_and_one_shots_keep_their_state() {
    let (client, server) = pair_with_unread();
    let [edge, once] = [EPOLLET, EPOLLONESHOT].map(|mode| watching(&server, EPOLLIN | mode));
    expect_event(&edge, EPOLLIN);
    expect_event(&once, EPOLLIN);
    give_proxy(&server);
    server.take("unread");
    client.put("more");
    expect_event(&edge, EPOLLIN);
    expect!(once.wait(1, BRIEFLY), Ok(vec![]));
    expect!(once.delete(&server), Ok(()));
    server.take("more");
    Lane::Ring.prove(&client, &server);
    client.put("last");
    expect_event(&edge, EPOLLIN);
}

#[scenario]
fn a_thread_that_waits_for_a_hang_up_still_hears_it() {
    for call in [WaitCall::Poll, WaitCall::EpollWait] {
        let (client, server) = pair_with_unread();
        let inherit_then_close = |_| {
            drop(Bystander::inheriting(&server));
            drop(client);
        };
        let wait = || call.wait_for(&server, EPOLLRDHUP, SOON);
        expect!(while_asleep(wait, inherit_then_close), Ok(EPOLLRDHUP));
        expect!(server.recv_text(16, MSG_WAITALL), text("unread"));
    }
}

#[scenario]
fn a_blocked_sender_goes_on_in_order() {
    let (client, server) = pair_with_unread();
    let (queued, last) = (server.fill(), pattern(0, 1000 * KIB));
    let send = || {
        server.put(last);
        server.put("end");
    };
    while_asleep(send, |_| {
        let _bystander = Bystander::inheriting(&server);
        client.drain(queued);
        client.take(last);
        client.take("end");
    });
    server.take("unread");
    Lane::Tcp.prove(&client, &server);
}

#[scenario]
fn ipv6_keeps_its_addresses() {
    let address = SocketAddr::from((Ipv6Addr::LOCALHOST, 0));
    let listener = Listener::bind(Fd::socket_for(address, SOCK_STREAM), address);
    let (client, server) = (connect(listener.address), listener.accept());
    Lane::Ring.prove(&client, &server);
    client.deliver(&server, "unread");
    give_proxy(&server);
    assert_eq!(server.getpeername(), client.getsockname());
    expect!(server.getsockopt(SOL_SOCKET, SO_DOMAIN), Ok(AF_INET6));
    server.take("unread");
    Lane::Ring.prove(&client, &server);
}

#[scenario]
fn forty_connections_are_inherited_at_once() {
    adopt_orphans();
    let pairs: Vec<_> = (0..40).map(|_| pair_with_unread()).collect();
    for (client, server) in &pairs {
        server.deliver(client, "both ways");
        client.keep_across_exec();
        server.keep_across_exec();
    }
    expect!(system("true").code(), Some(0));
    for (client, server) in pairs {
        server.take("unread");
        client.take("both ways");
        Lane::Tcp.prove(&client, &server);
    }
    outlive_all_children();
}

#[scenario]
fn a_passed_socket_outlives_its_sender_and_is_passed_again() {
    let (ours, theirs) = Fd::unix_pair();
    let sender = fork(|| {
        let (client, server) = pair_with_unread();
        server.deliver(&client, "both ways");
        for end in [client, server] {
            theirs.send_descriptor(&end).expect("SCM_RIGHTS");
        }
    });
    sender.join();
    let [client, server] = [(); 2].map(|()| ours.recv_descriptor().expect("SCM_RIGHTS"));
    server.take("un");
    let server = ours.pass_descriptor(&server, &theirs).expect("SCM_RIGHTS");
    server.take("read");
    client.take("both ways");
    Lane::Tcp.prove(&client, &server);
}

/// Each program finds the streams at another point, with the rings in any state.
fn streams_survive_programs(style: Style) {
    let (client, server) = upgraded_pair();
    let flow = |seed| Flow::new(seed, 16 * MIB);
    thread::scope(|scope| {
        let ends = [(&client, 0, 1), (&server, 1, 0)].map(|(end, sent, received)| {
            scope.spawn(move || style.pump(end, flow(sent), flow(received), &|| true))
        });
        while !ends.iter().all(|end| end.is_finished()) {
            drop(Bystander::inheriting(&server));
            thread::sleep(Duration::from_millis(5));
        }
    });
    drop(server);
    expect!(client.recv_text(1, 0), text(""));
}

#[scenario]
fn blocking_threads_stream_while_programs_come_and_go() {
    streams_survive_programs(Style::BlockingThreads);
}

#[scenario]
fn poll_streams_while_programs_come_and_go() {
    streams_survive_programs(Style::Poll);
}

#[scenario]
fn edge_triggered_epoll_streams_while_programs_come_and_go() {
    streams_survive_programs(Style::EpollEdge);
}
