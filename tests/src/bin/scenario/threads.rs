//! Several threads on one connection, and many connections at once.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use libc::{EAGAIN, EPOLLIN, MSG_DONTWAIT, MSG_WAITALL, SHUT_WR};
use rsocket_tests::sys::process::fork;
use rsocket_tests::sys::{Errno, Fd, RecvCall};

use crate::connection::{Steps, fresh_pair};
use crate::lane::{Lane, PING, WARM_UP_ROUND_TRIPS, prove_share, round_trip, upgraded_pair};
use crate::pattern::pattern;
use crate::sleeper::{Block, while_asleep};
use crate::transcript::text;

const THREADS: u8 = 4;

/// Runs `body` in several threads, each with its number, while this one runs `meanwhile`.
fn in_parallel<T: Send>(body: impl Fn(u8) -> T + Sync, meanwhile: impl FnOnce()) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..THREADS)
            .map(|number| scope.spawn(move || body(number)))
            .collect();
        meanwhile();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a thread"))
            .collect()
    })
}

#[scenario(native, c_api)]
fn a_blocked_reader_hears_the_reply_after_another_threads_writes_upgrade() {
    for block in Block::EACH_KIND {
        let (client, server) = fresh_pair();
        let write_a_lot_then_reply = |_| {
            for _ in 0..2 * WARM_UP_ROUND_TRIPS {
                client.put(PING);
                server.take(PING);
            }
            server.put("reply");
        };
        expect!(
            while_asleep(|| block.until_input(&client), write_a_lot_then_reply),
            Ok(EPOLLIN)
        );
        client.take("reply");
        Lane::Ring.prove(&client, &server);
    }
}

#[scenario(native, c_api)]
fn writers_records_arrive_whole_and_in_order() {
    // Few enough to fit unread: Linux itself splits a record when a writer has to wait.
    const RECORDS: usize = 2000;
    const SIZE: usize = 48;
    let record = |writer: u8, index: usize| {
        [&[writer], pattern(index + usize::from(writer), SIZE - 1)].concat()
    };
    let (client, server) = upgraded_pair();
    let (before, total) = (client.tcp_bytes_written(), RECORDS * usize::from(THREADS));
    let mut next = [0; THREADS as usize];
    let write = |writer| (0..RECORDS).for_each(|index| client.put(record(writer, index)));
    in_parallel(write, || {
        for _ in 0..total {
            let mut received = [0; SIZE];
            assert_eq!(server.recv(&mut received, MSG_WAITALL), Ok(SIZE));
            let index = &mut next[usize::from(received[0])];
            assert_eq!(received[..], record(received[0], *index));
            *index += 1;
        }
    });
    expect!(next, [RECORDS; THREADS as usize]);
    prove_share(
        client.tcp_bytes_written() - before,
        total * SIZE,
        total * SIZE - 1,
    );
}

#[scenario(native, c_api)]
fn readers_get_each_record_once() {
    const RECORDS: u64 = 20_000;
    let (client, server) = upgraded_pair();
    let read = |_| {
        let (mut records, mut record) = (Vec::new(), [0; 8]);
        while let length @ 1.. = server.recv(&mut record, 0).expect("recv") {
            assert_eq!(length, record.len());
            records.push(u64::from_le_bytes(record));
        }
        assert!(records.is_sorted(), "one reader saw records out of order");
        records
    };
    let write = || {
        (0..RECORDS).for_each(|record| client.put(record.to_le_bytes()));
        client.shutdown(SHUT_WR).expect("shutdown");
    };
    let mut records = in_parallel(read, write).concat();
    records.sort_unstable();
    assert!(
        records.into_iter().eq(0..RECORDS),
        "records were lost or repeated"
    );
}

#[scenario(native, c_api, nic_sample)]
fn each_sleeping_reader_wakes_for_its_own_byte() {
    let (client, server) = upgraded_pair();
    let read_one = || server.recv_text(1, 0);
    let second_reader = |_| expect!(while_asleep(read_one, |_| client.put("!!")), text("!"));
    expect!(while_asleep(read_one, second_reader), text("!"));
}

#[scenario(native, c_api)]
fn a_spinning_reader_gets_only_data_or_eagain_while_another_thread_sends() {
    const BYTES: usize = 5000;
    let (client, server) = fresh_pair();
    let spin = || {
        let (mut offset, mut buffer) = (0, [0; 64]);
        while offset < BYTES {
            match client.recv(&mut buffer, MSG_DONTWAIT) {
                Err(Errno(EAGAIN)) => thread::yield_now(),
                Ok(length @ 1..) => {
                    assert_eq!(buffer[..length], *pattern(offset, length));
                    offset += length;
                }
                other => panic!("recv gave {other:?}"),
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(spin);
        for byte in pattern(0, BYTES).chunks(1) {
            client.put(byte);
            server.take(byte);
            server.put(byte);
        }
    });
    Lane::Ring.prove(&client, &server);
}

#[scenario(native, c_api)]
fn churn_never_reaches_the_wrong_object() {
    // While one thread scans the program's code, the others' connections take longer to upgrade.
    upgraded_pair();
    let churn_sockets = |thread: u8| {
        for round in 0..20 {
            let (client, server) = upgraded_pair();
            let signature = format!("thread {thread}, round {round}");
            client.put(&signature);
            server.take(&signature);
            round_trip(&client, &server);
            // Both ends close at the same moment.
            thread::scope(|scope| {
                scope.spawn(|| drop(client));
                drop(server);
            });
        }
    };
    in_parallel(churn_sockets, || {
        for round in 0..5000 {
            let (file, mut contents) = (Fd::file_with(pattern(round, 16)), [0; 16]);
            assert_eq!(file.recv_by(RecvCall::Read, &mut contents), Ok(16));
            assert_eq!(contents, pattern(round, 16));
        }
    });
}

#[scenario]
fn a_child_can_send_though_another_thread_was_sending_at_the_fork() {
    const BLOCK: usize = 512 << 10;
    const FORKS: usize = 20;
    let (client, server) = upgraded_pair();
    let (block, is_done) = (vec![0; BLOCK], AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut buffer = vec![0; BLOCK];
            while server.recv(&mut buffer, 0) != Ok(0) {}
        });
        let sender = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                client.put(&block);
            }
        });
        for _ in 0..FORKS {
            fork(|| client.put(&block)).join();
        }
        is_done.store(true, Relaxed);
        sender.join().expect("the sender");
        expect!(client.shutdown(SHUT_WR), Ok(()));
    });
}
