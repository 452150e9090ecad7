//! Copying and closing fds, and which fds the program gets beside the library's own.

use libc::{EAGAIN, EPOLLIN, F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, MSG_DONTWAIT, O_CLOEXEC};
use rsocket_tests::sys::process::descriptor_limit;
use rsocket_tests::sys::{Epoll, Fd, RecvCall, Result, SendCall};

use crate::connection::{BRIEFLY, Steps, fresh_pair};
use crate::lane::{Lane, upgraded_pair};
use crate::leaks::open_descriptors;
use crate::sleeper::{Block, while_asleep};
use crate::transcript::{fails, text};

#[scenario(native)]
fn every_copy_shares_the_stream_and_outlives_the_original() {
    let copiers: [fn(&Fd) -> Result<Fd>; 5] = [
        Fd::dup,
        |fd| fd.dup2(100),
        |fd| fd.dup3(101, O_CLOEXEC),
        |fd| fd.dup_by_fcntl(F_DUPFD, 200),
        |fd| fd.dup_by_fcntl(F_DUPFD_CLOEXEC, 300),
    ];
    let (client, mut server) = upgraded_pair();
    for copier in copiers {
        client.deliver(&server, "abcdef");
        let copy = observe!(copier(&server)).expect("a copy");
        observe!(copy.fcntl(F_GETFD, 0)).expect("F_GETFD");
        expect!(copy.recv_text(2, 0), text("ab"));
        expect!(server.recv_text(2, 0), text("cd"));
        server = copy;
        expect!(server.recv_text(2, 0), text("ef"));
        expect!(client.recv_text(1, MSG_DONTWAIT), fails(EAGAIN));
        Lane::Ring.prove(&client, &server);
    }
    drop(server);
    expect!(client.recv_text(1, 0), text(""));
}

/// Requires the descriptor to be the writing end of the pipe, and no longer a socket.
fn expect_pipe(writer: &Fd, reader: &Fd) {
    expect!(writer.send(b"x", 0), fails(libc::ENOTSOCK));
    expect!(writer.send_by(SendCall::Write, b"pipe"), Ok(4));
    expect!(reader.recv_by(RecvCall::Read, &mut [0; 16]), Ok(4));
}

#[scenario(native, nic_sample)]
fn dup2_over_a_socket_closes_it() {
    let (client, server) = upgraded_pair();
    let (reader, writer) = Fd::pipe();
    let replacement = writer.dup2(server.leak()).expect("dup2");
    expect!(client.recv_text(8, 0), text(""));
    expect_pipe(&replacement, &reader);
}

#[scenario(native)]
fn a_closed_sockets_fd_reaches_its_next_owner() {
    let closers: [fn(Fd); 2] = [drop, |fd| fd.close_range_upwards().expect("close_range")];
    for close in closers {
        let (reader, writer) = Fd::pipe();
        let (client, server) = upgraded_pair();
        let number = server.number();
        close(server);
        let successor = writer.dup_by_fcntl(F_DUPFD, number).expect("F_DUPFD");
        expect!(successor.number(), number);
        expect!(client.recv_text(8, 0), text(""));
        expect_pipe(&successor, &reader);
    }
}

/// Sleeping needs the library's own descriptors, which the ring alone does not.
fn expect_wake_ups_and_ring(client: &Fd, server: &Fd) {
    for block in Block::EACH_KIND {
        expect!(
            while_asleep(|| block.until_input(server), |_| client.put("!")),
            Ok(EPOLLIN)
        );
        server.take("!");
    }
    Lane::Ring.prove(client, server);
}

#[scenario(native)]
fn closing_all_higher_fds_spares_a_connection() {
    let (client, server) = upgraded_pair();
    expect!(client.dup2(50).and_then(Fd::close_range_upwards), Ok(()));
    expect_wake_ups_and_ring(&client, &server);
}

#[scenario]
fn taking_the_highest_fds_spares_a_connection() {
    let (client, server) = upgraded_pair();
    let (reader, writer) = Fd::pipe();
    // Whatever the program did not open itself is, as far as it knows, free.
    let mut numbers: Vec<_> = open_descriptors()
        .into_iter()
        .filter(|&number| number >= 50)
        .collect();
    numbers.push(descriptor_limit() - 1);
    numbers.dedup();
    let taken: Vec<_> = numbers
        .iter()
        .map(|&number| writer.dup2(number).expect("dup2"))
        .collect();
    expect_wake_ups_and_ring(&client, &server);
    expect!(reader.fionread(), Ok(0));
    expect_pipe(&taken[0], &reader);
}

#[scenario(native)]
fn the_program_gets_the_lowest_free_fds() {
    let mut kept = Vec::new();
    for _ in 0..4 {
        let ((client, server), set) = (upgraded_pair(), Epoll::create());
        set.add(&server, EPOLLIN, 0).expect("EPOLL_CTL_ADD");
        expect!(set.wait(1, BRIEFLY), Ok(vec![]));
        kept.extend([client, server, set.0]);
    }
    observe!(&kept);
    kept.remove(4);
    observe!((Fd::pipe(), fresh_pair()));
}
