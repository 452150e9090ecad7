//! Patterned data arrives exactly, whichever lanes it takes.

use std::process::{Child, Command};
use std::thread;

use libc::SHUT_WR;
use rsocket_tests::sys::Fd;
use rsocket_tests::sys::process::pin_to_one_core;
use rsocket_tests::tests_native_sockets;

use crate::connection::{Steps, fresh_pair, through_nic};
use crate::lane::{Lane, preloaded, prove_share};
use crate::pattern::{KIB, LARGEST_PIECE, MIB, pattern, seeds};
use crate::peer::{forked_client, spawn_echo_client, spawn_echo_server, this_program};
use crate::pump::{Flow, Style};
use crate::transcript::text;

/// Far more than a ring holds, and than a connection needs to prove busy.
const BULK: usize = 16 * MIB;

/// More than the one piece that may take TCP while a ring grows.
const CERTAIN_SPILL: usize = 2 * LARGEST_PIECE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Upgrade,
    Spill,
    Close,
}

/// Moves data both ways at once, and returns how much each end gave to TCP.
fn exchange(ends: [&Fd; 2], style: Style, phase: Phase, seed: u64) -> [usize; 2] {
    println!("{phase:?}, seed {seed}");
    let before = ends.map(Fd::tcp_bytes_written);
    let on_tcp = || [0, 1].map(|end| ends[end].tcp_bytes_written() - before[end]);
    let may_read = || phase != Phase::Spill || on_tcp().iter().all(|&bytes| bytes > CERTAIN_SPILL);
    let flow_from = |end: usize| Flow::new(seed * 6 + phase as u64 * 2 + end as u64, BULK);
    let run_end = |end: usize| {
        style.pump(ends[end], flow_from(end), flow_from(1 - end), &may_read);
        if phase == Phase::Close {
            // The other end may still be reading, so the FIN overtakes what is in the ring.
            ends[end].shutdown(SHUT_WR).expect("shutdown");
            assert_eq!(ends[end].recv_text(1, 0), text(""));
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| run_end(0));
        run_end(1);
    });
    on_tcp()
}

fn survive_upgrade_spill_and_close(style: Style) {
    for seed in seeds() {
        let (client, server) = fresh_pair();
        if through_nic() {
            // There the upgrade takes time, in which a whole phase could cross TCP.
            Lane::Ring.prove(&client, &server);
        }
        for phase in [Phase::Upgrade, Phase::Spill, Phase::Close] {
            if phase == Phase::Spill && tests_native_sockets() {
                continue;
            }
            for on_tcp in exchange([&client, &server], style, phase, seed) {
                prove_share(on_tcp, BULK, BULK - 1);
                assert!(
                    phase != Phase::Spill || on_tcp > CERTAIN_SPILL,
                    "nothing spilled"
                );
            }
            if phase != Phase::Close {
                Lane::Ring.prove(&client, &server);
            }
        }
    }
}

#[scenario(native, c_api)]
fn arrive_exactly_with_blocking_threads() {
    survive_upgrade_spill_and_close(Style::BlockingThreads);
}

#[scenario(native, c_api)]
fn arrive_exactly_with_poll() {
    survive_upgrade_spill_and_close(Style::Poll);
}

#[scenario(native, c_api)]
fn arrive_exactly_with_select() {
    survive_upgrade_spill_and_close(Style::Select);
}

#[scenario(native, c_api)]
fn arrive_exactly_with_level_triggered_epoll() {
    survive_upgrade_spill_and_close(Style::EpollLevel);
}

#[scenario(native, c_api)]
fn arrive_exactly_with_edge_triggered_epoll() {
    survive_upgrade_spill_and_close(Style::EpollEdge);
}

#[scenario(native, c_api)]
fn arrive_exactly_on_one_core() {
    pin_to_one_core();
    survive_upgrade_spill_and_close(Style::BlockingThreads);
}

/// Sends `total` bytes to another process, which checks them. Under a tenth may cross TCP.
fn transfer(total: usize) {
    const PIECE: usize = 128 * KIB;
    let pieces = || {
        (0..total)
            .step_by(PIECE)
            .map(|offset| pattern(offset, PIECE))
    };
    let (socket, reader) = forked_client(|socket| pieces().for_each(|piece| socket.take(piece)));
    pieces().for_each(|piece| socket.put(piece));
    expect!(reader.wait().code(), Some(0));
    prove_share(socket.tcp_bytes_written(), total, total / 10);
}

#[scenario(
    alone,
    not_on_nic = "a NIC upgrades in the background, within no promised number of bytes"
)]
fn under_a_tenth_of_a_gibibyte_crosses_tcp() {
    transfer(1024 * MIB);
}

#[scenario(
    alone,
    not_on_nic = "a NIC upgrades in the background, within no promised number of bytes"
)]
fn a_transfer_on_one_core_stays_on_the_ring() {
    pin_to_one_core();
    transfer(256 * MIB);
}

#[scenario(
    alone,
    long,
    not_on_nic = "a NIC upgrades in the background, within no promised number of bytes"
)]
fn a_transfer_outlasts_32_bit_counters() {
    transfer(5 * 1024 * MIB);
}

fn talk_to_echoing_program((socket, mut program): (Fd, Child), lane: Lane) {
    lane.prove_with_echo(&socket);
    let before = socket.tcp_bytes_written();
    Style::BlockingThreads.pump(&socket, Flow::new(0, BULK), Flow::new(0, BULK), &|| true);
    let on_tcp = socket.tcp_bytes_written() - before;
    assert_eq!(
        on_tcp < BULK,
        lane == Lane::Ring && preloaded(),
        "{on_tcp} bytes crossed TCP"
    );
    // A stray byte of the library's would have been echoed too.
    expect!(socket.shutdown(SHUT_WR), Ok(()));
    expect!(socket.recv_text(1, 0), text(""));
    expect!(program.wait().expect("wait").code(), Some(0));
}

fn plain_program() -> Command {
    let mut program = this_program();
    program.env_remove("LD_PRELOAD");
    program
}

#[scenario(native, c_api)]
fn separate_programs_upgrade() {
    talk_to_echoing_program(spawn_echo_server(this_program()), Lane::Ring);
}

#[scenario]
fn a_plain_server_gets_exactly_the_programs_bytes() {
    talk_to_echoing_program(spawn_echo_server(plain_program()), Lane::Tcp);
}

#[scenario]
fn a_plain_client_gets_exactly_the_programs_bytes() {
    talk_to_echoing_program(spawn_echo_client(plain_program()), Lane::Tcp);
}

#[scenario]
fn a_long_waitall_from_a_plain_peer_is_never_cut_short() {
    const BYTES: usize = 8 << 20;
    for _ in 0..5 {
        let (socket, mut peer) = spawn_echo_client(plain_program());
        std::thread::scope(|scope| {
            scope.spawn(|| socket.put(vec![7; BYTES]));
            expect!(
                socket.recv(&mut vec![0; BYTES], libc::MSG_WAITALL),
                Ok(BYTES)
            );
        });
        Lane::Tcp.prove_with_echo(&socket);
        drop(socket);
        assert!(peer.wait().expect("the peer").success());
    }
}
