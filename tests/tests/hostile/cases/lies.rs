//! A peer that has upgraded, and then lies in credits, marks, lengths and keys, or stops for ever.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;

use rustix::net::SendFlags;

use crate::memory::{self, FROZEN, SEND};
use crate::rogue::{ARENA_BYTES, CURSOR, INBOX, Rogue, WINDOW, eventually};
use crate::victim::Victim;
use crate::wire::{self, Grant};

type Lie = fn(&mut Rogue);

against! {
    [threads poll epoll edge native_threads native_epoll]
    a_false_message_resets_its_connection
    a_false_window_resets_its_connection
    a_peer_that_never_reads_holds_up_only_itself
    an_abused_doorbell_leaves_the_server_at_rest
}

against! {
    [threads poll epoll edge]
    a_false_mark_resets_its_connection
    bytes_behind_a_mark_that_tcp_never_reaches_are_never_delivered
    a_cursor_that_races_ahead_does_not_keep_a_sender_from_tcp
}

fn each_resets(victim: &mut Victim, lies: &[(Lie, &str)]) {
    for (lie, reason) in lies {
        let mut rogue = victim.upgraded_rogue();
        lie(&mut rogue);
        victim.assert_resets(rogue, reason);
    }
}

fn a_false_message_resets_its_connection(victim: &mut Victim) {
    let lies: [(Lie, _); _] = [
        (|rogue| rogue.post(wire::LARGEST_VALUE), "into a window"),
        (
            |rogue| {
                rogue.poll();
                rogue.post(rogue.windows.iter().map(|window| window.len).sum::<u32>() + 1);
            },
            "into a window",
        ),
        (|rogue| rogue.post(wire::CREDITS + 0x7000), "credits"),
        (|rogue| rogue.post(2 << 29), "unknown message"),
        (|rogue| rogue.post(wire::CONTROL + 99), "unknown message"),
        (|rogue| rogue.post(wire::STAGED + 8), "broke the protocol"),
        (
            |rogue| rogue.post(wire::MAPPING + 0xffff),
            "broke the protocol",
        ),
        (|rogue| rogue.post(wire::SETTLED), "broke the protocol"),
        (
            |rogue| rogue.post_entry(rogue.outbox.entry(SEND, 0, 0)),
            "transport's rules",
        ),
        (
            |rogue| rogue.post_entry(rogue.outbox.entry(SEND, 1 << 25, 0)),
            "longer than its buffer",
        ),
        (|rogue| rogue.grant(Grant::default()), "a window of 0 bytes"),
        (
            |rogue| (0..17).for_each(|_| rogue.grant(WINDOW)),
            "already held",
        ),
    ];
    each_resets(victim, &lies);
}

/// Fills the honest window, and then makes the server use this one.
fn send_to(rogue: &mut Rogue, window: Grant) {
    // The first window has taken the proof of the upgrade.
    let rest = WINDOW.len as usize - b"on the ring".len();
    for piece in vec![0; rest].chunks(2000) {
        rogue.send(piece);
    }
    rogue.grant(window);
    rogue.send(b"these go to the false window");
}

fn a_false_window_resets_its_connection(victim: &mut Victim) {
    const BAD_RANGE: &str = "key, range or access right is wrong";
    fn at(rogue: &mut Rogue, address: u64) {
        send_to(rogue, Grant { address, ..WINDOW });
    }
    /// The rogue's key table allows what its file cannot hold.
    fn beyond_the_file(rogue: &mut Rogue, address: u64) {
        rogue.ours.set(memory::FIRST_ROW + 8, u32::MAX.into());
        at(rogue, address);
    }
    let lies: [(Lie, _); _] = [
        (|rogue| at(rogue, u64::MAX - 3), BAD_RANGE),
        (|rogue| at(rogue, 1 << 32), BAD_RANGE),
        (|rogue| at(rogue, 0), BAD_RANGE),
        (
            |rogue| beyond_the_file(rogue, ARENA_BYTES as u64 - 1),
            BAD_RANGE,
        ),
        (|rogue| beyond_the_file(rogue, 0xf000_0000), BAD_RANGE),
        (
            |rogue| send_to(rogue, Grant { key: 0, ..WINDOW }),
            BAD_RANGE,
        ),
        (
            |rogue| send_to(rogue, Grant { key: 255, ..WINDOW }),
            BAD_RANGE,
        ),
        (
            |rogue| send_to(rogue, Grant { key: 512, ..WINDOW }),
            BAD_RANGE,
        ),
        (
            |rogue| {
                rogue.ours.set(INBOX + memory::GATE, 0);
                rogue.send(b"the answer finds the gate shut");
            },
            "does not answer",
        ),
        (
            |rogue| {
                rogue.poll();
                rogue
                    .ours
                    .set(rogue.inbox.slot(), rogue.inbox.entry(FROZEN, 0, 0));
                rogue.post(wire::DATA + 1);
            },
            "does not answer",
        ),
    ];
    each_resets(victim, &lies);
}

fn a_false_mark_resets_its_connection(victim: &mut Victim) {
    let lies: [(Lie, _); _] = [
        (|rogue| rogue.mark(1 << 40), "out of turn"),
        (
            |rogue| {
                rogue.post(wire::SPILL);
                rogue.post(wire::DATA + 1);
            },
            "out of turn",
        ),
        (
            |rogue| {
                rogue.post(wire::SPILL);
                rogue.mark(0);
            },
            "its mark went back",
        ),
        (
            |rogue| {
                rogue.post(wire::SHUTDOWN);
                rogue.post(wire::DATA + 1);
            },
            "out of turn",
        ),
        (
            // Each run is behind TCP bytes that never come, so the server would have to remember them all.
            |rogue| {
                for run in 1..250 {
                    rogue.post(wire::SPILL);
                    rogue.mark(run << 32);
                    rogue.post(wire::DATA + 1);
                    let posted = rogue.outbox.offset + memory::POSTED;
                    eventually("it has taken them", || {
                        let is_taken = rogue.theirs.get(posted) > rogue.outbox.used + 256;
                        let is_over = rogue.theirs.get(rogue.outbox.offset) >> 30 & 1 == 0;
                        (is_taken || is_over).then_some(())
                    });
                }
            },
            "without a credit",
        ),
    ];
    each_resets(victim, &lies);
}

fn bytes_behind_a_mark_that_tcp_never_reaches_are_never_delivered(victim: &mut Victim) {
    for mark in [1 << 20, (1 << 58) - 1] {
        let mut rogue = victim.upgraded_rogue();
        rogue.post(wire::SPILL);
        rogue.mark(mark);
        rogue.send(b"from the far future");
        victim.assert_well();
        let mut tcp = rogue.tcp.take().unwrap().stream;
        tcp.shutdown(Shutdown::Write).unwrap();
        let ending = tcp.read(&mut [0]).map_err(|error| error.kind());
        assert!(
            matches!(ending, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)),
            "{ending:?}"
        );
        rogue.poll();
        assert_eq!(rogue.unread, b"");
        drop(rogue);
        victim.assert_recovers();
    }
}

/// Sends until the server takes no more, since it cannot write either.
fn clog(rogue: &mut Rogue, victim: &mut Victim) {
    for _ in 0..10_000 {
        if rogue.offer(&[0; 32 << 10]) == 0 {
            victim.server.assert_rests();
            if rogue.offer(&[0; 32 << 10]) == 0 {
                return;
            }
        }
    }
    panic!("the server takes bytes without end");
}

fn a_peer_that_never_reads_holds_up_only_itself(victim: &mut Victim) {
    let mut rogue = victim.upgraded_rogue();
    clog(&mut rogue, victim);
    victim.assert_well();
    drop(rogue);
    victim.assert_recovers();
}

fn a_cursor_that_races_ahead_does_not_keep_a_sender_from_tcp(victim: &mut Victim) {
    let mut rogue = victim.upgraded_rogue();
    let mut tcp = rogue.tcp.take().unwrap().stream;
    rogue.post(wire::SPILL);
    let (sent, ours) = (2 * WINDOW.len as usize, &rogue.ours);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            tcp.write_all(&vec![0; sent]).unwrap();
            tcp.read_exact(&mut vec![0; sent - WINDOW.len as usize])
        });
        while !reader.is_finished() {
            for word in [CURSOR, CURSOR + 8] {
                ours.set(word, ours.get(word).wrapping_add(1 << 24));
            }
        }
        reader
            .join()
            .unwrap()
            .expect("what the ring has no room for comes by TCP");
    });
    victim.assert_well();
}

fn an_abused_doorbell_leaves_the_server_at_rest(victim: &mut Victim) {
    let abuses: [Lie; _] = [
        |rogue| (0..100_000).for_each(|_| rogue.ring()),
        |rogue| while wire::send(&rogue.doorbell, &[1; 4096], &[]) {},
        |rogue| _ = rustix::net::send(&rogue.doorbell, &[1], SendFlags::OOB),
        |rogue| rogue.doorbell.shutdown(Shutdown::Write).unwrap(),
        |rogue| rogue.doorbell.shutdown(Shutdown::Read).unwrap(),
        |rogue| _ = wire::send(&rogue.doorbell, &[1], &[rogue.ours.file.as_fd(); 253]),
        |rogue| (0..5000).for_each(|_| rogue.post(wire::KEEP_ALIVE)),
    ];
    for abuse in abuses {
        let mut rogue = victim.upgraded_rogue();
        victim.server.assert_rests();
        abuse(&mut rogue);
        victim.assert_well();
        drop(rogue);
        victim.assert_recovers();
    }
}
