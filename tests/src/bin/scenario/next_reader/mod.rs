//! Bytes that are unread in a ring reach whoever reads the socket next, hooked or not.

mod continuation;
mod route;
mod setup;

use std::os::unix::process::CommandExt;
use std::process::Command;

use continuation::Continuation;
use libc::{EAGAIN, EPOLLHUP, EPOLLIN, F_GETFD, F_GETFL, O_NONBLOCK, SA_RESTART, SIGCHLD};
use route::{Library, Route, Task, take_pattern};
pub use route::{NEXT_READER, run_next_reader};
use rsocket_tests::sys::process::{fork, system};
use rsocket_tests::sys::{Fd, Stream, WaitCall, signal};
use setup::{Backlog, with_unread};

use crate::connection::{SOON, Steps, fresh_pair};
use crate::lane::{Lane, upgraded_pair};
use crate::signals::{count_signal, signals_counted};
use crate::stages::scaled;
use crate::transcript::{fails, text};
use crate::waiting::epoll::{expect_event, watching};

fn pass_to_next_reader(
    route: Route,
    library: Library,
    backlog: Backlog,
    continuation: Continuation,
) {
    println!("{route:?}, library {library:?}, {backlog:?}, {continuation:?}");
    with_unread(backlog, continuation, |socket, unread, peer| {
        signal::sigaction(SIGCHLD, count_signal, SA_RESTART);
        let task = Task {
            unread,
            continuation,
            peer,
        };
        route.pass_to_next_reader(socket, library, &task);
        let children = usize::from(!Route::WITHIN_A_PROCESS.contains(&route));
        assert_eq!(signals_counted(), children, "SIGCHLD");
    });
}

/// Each backlog and each state of the peer, with the library and without it.
fn sample(route: Route) {
    for (index, backlog) in Backlog::ALL.into_iter().enumerate() {
        let turn = index + route as usize;
        let library = [Library::Kept, Library::Dropped][turn % 2];
        pass_to_next_reader(route, library, backlog, Continuation::PEER_STATES[turn % 3]);
    }
}

fn every_route() -> impl Iterator<Item = Route> {
    let others = Route::WITHIN_A_PROCESS.into_iter().chain([Route::Exec]);
    Route::LEAVING_A_HOLDER.into_iter().chain(others)
}

#[scenario]
fn by_fork() {
    sample(Route::Fork);
}

#[scenario]
fn by_fork_and_exec() {
    sample(Route::ForkAndExec);
}

#[scenario]
fn by_exec_in_the_only_holder() {
    for continuation in Continuation::PEER_STATES {
        pass_to_next_reader(Route::Exec, Library::Dropped, Backlog::Small, continuation);
    }
    sample(Route::Exec);
}

#[scenario]
fn by_posix_spawn() {
    sample(Route::Spawn);
}

#[scenario]
fn by_posix_spawn_with_a_dup2_action() {
    sample(Route::SpawnWithDup2);
}

#[scenario]
fn by_system() {
    sample(Route::System);
}

#[scenario]
fn by_popen() {
    sample(Route::Popen);
}

#[scenario]
fn by_a_unix_socket() {
    sample(Route::UnixSocket);
}

#[scenario]
fn by_standard_input() {
    sample(Route::StandardInput);
}

#[scenario]
fn by_fdopen() {
    sample(Route::Fdopen);
}

#[scenario]
fn by_aio_read() {
    sample(Route::AioRead);
}

#[scenario(long)]
fn by_every_route_in_every_state() {
    for route in every_route() {
        for library in [Library::Kept, Library::Dropped] {
            for backlog in Backlog::ALL {
                for continuation in Continuation::PEER_STATES.into_iter().take(scaled(3, 1)) {
                    pass_to_next_reader(route, library, backlog, continuation);
                }
            }
        }
    }
}

fn endings_follow(route: Route) {
    for continuation in Continuation::ENDINGS {
        pass_to_next_reader(route, Library::Dropped, Backlog::Small, continuation);
    }
}

#[scenario]
fn endings_follow_them_across_exec() {
    endings_follow(Route::Exec);
}

#[scenario]
fn endings_follow_them_across_a_unix_socket() {
    endings_follow(Route::UnixSocket);
}

#[scenario(long)]
fn endings_follow_them_by_every_route() {
    every_route().for_each(endings_follow);
}

fn take_the_rest(socket: &Fd, rest: std::ops::Range<usize>) {
    take_pattern(&|buffer| socket.recv(buffer, 0), rest);
    socket.put("have them");
}

/// The next reader takes so many thirds of the bytes, and the old holder the rest.
fn share(route: Route, backlog: Backlog, thirds: usize) {
    println!("{route:?} takes {thirds} thirds of {backlog:?}");
    with_unread(
        backlog,
        Continuation::ReaderLeaves,
        |socket, unread, peer| {
            let cut = unread.start + unread.len() * thirds / 3;
            let task = Task {
                unread: unread.start..cut,
                continuation: Continuation::ReaderLeaves,
                peer,
            };
            route.pass_to_next_reader(socket, Library::Dropped, &task);
            take_the_rest(socket, cut..unread.end);
            socket.put("and goes on");
            socket.take("and goes on");
        },
    );
}

fn share_by_each_route(thirds: usize) {
    for (index, route) in Route::LEAVING_A_HOLDER.into_iter().enumerate() {
        share(route, Backlog::ALL[(index + thirds) % 3], thirds);
    }
}

#[scenario]
fn the_old_holder_goes_on_after_the_reader_took_none() {
    share_by_each_route(0);
}

#[scenario]
fn the_old_holder_goes_on_after_the_reader_took_some() {
    share_by_each_route(1);
}

#[scenario]
fn the_old_holder_goes_on_after_the_reader_took_all() {
    share_by_each_route(3);
}

#[scenario]
fn readers_take_turns() {
    with_unread(
        Backlog::Large,
        Continuation::ReaderLeaves,
        |socket, unread, peer| {
            let mut next = unread.start;
            for route in Route::LEAVING_A_HOLDER {
                let task = Task {
                    unread: next..next + 1000,
                    continuation: Continuation::ReaderLeaves,
                    peer,
                };
                route.pass_to_next_reader(socket, Library::Kept, &task);
                take_pattern(&|buffer| socket.recv(buffer, 0), next + 1000..next + 2000);
                next += 2000;
            }
            take_the_rest(socket, next..unread.end);
        },
    );
}

/// `run` starts a program that inherits the socket and never touches it.
fn spares_the_parent(run: impl FnOnce() -> Option<i32>) {
    let (client, server) = upgraded_pair();
    let set = watching(&server, EPOLLIN);
    server.keep_across_exec();
    server.set_status_flag(O_NONBLOCK, true);
    let state = || {
        let flags = [F_GETFL, F_GETFD].map(|command| server.fcntl(command, 0));
        (flags, server.getsockname(), server.getpeername())
    };
    let before = state();
    client.deliver(&server, "unread");
    expect!(run(), Some(0));
    assert_eq!(state(), before);
    for message in ["unread", "later"] {
        expect_event(&set, EPOLLIN);
        expect!(server.recv_text(16, 0), text(message));
        expect!(server.recv_text(16, 0), fails(EAGAIN));
        expect!(set.wait(1, 0), Ok(vec![]));
        client.put("later");
    }
    server.set_status_flag(O_NONBLOCK, false);
    server.take("later");
    Lane::Tcp.prove(&client, &server);
    client.put("!");
    expect_event(&set, EPOLLIN);
}

#[scenario]
fn an_uninterested_program_from_system_spares_the_parent() {
    spares_the_parent(|| system("true").code());
}

#[scenario]
fn an_uninterested_program_from_popen_spares_the_parent() {
    spares_the_parent(|| Stream::popen("true").pclose().code());
}

#[scenario]
fn an_uninterested_program_from_posix_spawn_spares_the_parent() {
    spares_the_parent(|| Command::new("/bin/true").status().expect("true").code());
}

#[scenario]
fn an_uninterested_program_from_fork_and_exec_spares_the_parent() {
    let exec = || panic!("exec failed: {}", Command::new("/bin/true").exec());
    spares_the_parent(|| fork(exec).wait().code());
}

#[scenario(nic_sample)]
fn a_failed_exec_spares_the_holder() {
    spares_the_parent(|| {
        let error = Command::new("/nonexistent/program").exec();
        expect!(error.raw_os_error(), Some(libc::ENOENT));
        Some(0)
    });
}

/// Whatever carries the bytes across must not keep the program's other files open.
#[scenario]
fn other_descriptors_still_close() {
    let (client, server) = upgraded_pair();
    let ((reader, writer), (near, far)) = (Fd::pipe(), fresh_pair());
    client.deliver(&server, "a line\n");
    let _input = server.dup2(libc::STDIN_FILENO).expect("dup2");
    drop((writer, far));
    expect!(
        WaitCall::Poll.wait_for(&reader, EPOLLIN, SOON),
        Ok(EPOLLHUP)
    );
    expect!(WaitCall::Poll.wait_for(&near, EPOLLIN, SOON), Ok(EPOLLIN));
    expect!(Stream::standard_input().fgets(), Some("a line\n".into()));
}
