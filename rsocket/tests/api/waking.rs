//! Threads that sleep in calls and in pollers, with spinning off and no service to rescue them.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rsocket::{Interest, Poller, Stream};

use crate::harness::process::{blocked, without_service};
use crate::harness::{BRIEF, on_providers, pattern, scaled, unless_blocked};
use crate::support::{pair_from, sleepy, tokens};

fn ask(mut stream: &Stream, times: usize) {
    for turn in 0..times {
        let mut answer = [0];
        stream.write_all(&[turn as u8]).unwrap();
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(answer, [turn as u8]);
    }
}

fn readers_and_writers_that_share_a_doorbell_are_all_woken() {
    let ((client, server), total) = (pair_from(&sleepy()), scaled(8 << 20, 200_000));
    without_service(|| {
        thread::scope(|scope| {
            for stream in [&client, &server] {
                scope.spawn(move || {
                    pattern::send(stream, total);
                    stream.shutdown(Shutdown::Write).unwrap();
                });
                scope.spawn(move || assert_eq!(pattern::receive(stream), total));
            }
        });
    });
}

fn every_request_and_answer_wakes_its_reader() {
    let (client, server) = pair_from(&sleepy());
    without_service(|| {
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server, &mut &server).unwrap());
            ask(&client, scaled(5000, 200));
            client.shutdown(Shutdown::Write).unwrap();
        });
    });
}

fn threads_that_share_a_poller_answer_every_request() {
    let pairs = [(); 4].map(|()| pair_from(&sleepy()));
    let (poller, (stop, stopper)) = (Poller::new().unwrap(), io::pipe().unwrap());
    poller.add(&stop, u64::MAX, Interest::READABLE).unwrap();
    for (token, (_, server)) in pairs.iter().enumerate() {
        server.set_nonblocking(true).unwrap();
        poller
            .add(server, token as u64, Interest::READABLE)
            .unwrap();
    }
    let (times, answered) = (scaled(1500, 60), AtomicUsize::new(0));
    let serve = || {
        loop {
            for token in tokens(&poller, None) {
                let Some((_, server)) = pairs.get(token as usize) else {
                    return;
                };
                let (mut server, mut byte): (&Stream, _) = (server, [0]);
                if unless_blocked(server.read(&mut byte)).is_some() {
                    answered.fetch_add(1, Relaxed);
                    server.write_all(&byte).unwrap();
                }
            }
        }
    };
    without_service(|| {
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(serve);
            }
            let askers = pairs
                .each_ref()
                .map(|(client, _)| scope.spawn(|| ask(client, times)));
            askers.into_iter().for_each(|asker| asker.join().unwrap());
            drop(stopper);
        });
    });
    assert_eq!(answered.into_inner(), 4 * times);
}

fn a_poller_and_a_blocked_writer_share_a_stream() {
    let ((client, server), total) = (pair_from(&sleepy()), scaled(4 << 20, 150_000));
    let poller = Poller::new().unwrap();
    poller.add(&client, 1, Interest::READABLE).unwrap();
    without_service(|| {
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut (&server).take(total as u64), &mut &server).unwrap());
            scope.spawn(|| pattern::send(&client, total));
            let (mut buffer, mut got) = ([0; 3000], 0);
            while got < total {
                assert_eq!(tokens(&poller, None), [1]);
                let len = (&client).read(&mut buffer).unwrap();
                pattern::check(got, &buffer[..len]);
                got += len;
            }
        });
    });
}

fn a_change_by_another_thread_wakes_every_waiter() {
    let ((mut client, server), (_reader, pipe)) = (pair_from(&sleepy()), io::pipe().unwrap());
    let (poller, clone) = (Poller::new().unwrap(), client.try_clone().unwrap());
    let wakes = |token, change: &mut dyn FnMut()| {
        thread::scope(|scope| {
            let waiters = [(); 3].map(|()| blocked(scope, || tokens(&poller, None)));
            change();
            assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [[token]; 3]);
        });
    };
    without_service(|| {
        wakes(1, &mut || poller.add(&pipe, 1, Interest::WRITABLE).unwrap());
        poller.remove(&pipe).unwrap();
        wakes(2, &mut || {
            poller.add(&server, 2, Interest::WRITABLE).unwrap()
        });
        poller.modify(&server, 3, Interest::READABLE).unwrap();
        wakes(4, &mut || {
            poller.modify(&server, 4, Interest::WRITABLE).unwrap()
        });
        poller.modify(&server, 5, Interest::READABLE).unwrap();
        wakes(5, &mut || server.shutdown(Shutdown::Read).unwrap());
        poller.remove(&server).unwrap();

        let mut room = Some(client.reserve(1).unwrap());
        poller.add(&clone, 6, Interest::WRITABLE).unwrap();
        wakes(6, &mut || drop(room.take()));
    });
}

fn whoever_silences_the_doorbell_arms_it_again_for_the_others() {
    let ((mut client, mut server), poller) = (pair_from(&sleepy()), Poller::new().unwrap());
    poller.add(&client, 1, Interest::WRITABLE).unwrap();
    client.write_all(&[0; 8192]).unwrap();
    without_service(|| {
        assert_eq!(tokens(&poller, Some(BRIEF)), []);
        thread::scope(|scope| {
            let reader = blocked(scope, || client.peek(&mut [0]).unwrap());
            server.write_all(b"!").unwrap();
            assert_eq!(reader.join().unwrap(), 1);
        });
        server.read_exact(&mut [0; 8192]).unwrap();
        assert_eq!(tokens(&poller, None), [1]);
    });
}

on_providers! {
    always: [threads_that_share_a_poller_answer_every_request],
    others: [
        readers_and_writers_that_share_a_doorbell_are_all_woken,
        every_request_and_answer_wakes_its_reader,
        a_poller_and_a_blocked_writer_share_a_stream,
        a_change_by_another_thread_wakes_every_waiter,
        whoever_silences_the_doorbell_arms_it_again_for_the_others,
    ],
}
