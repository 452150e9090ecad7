//! Sockets that several threads share.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::thread;

use super::support::{listen, pair};
use super::{TcpListener, TcpStream, cases};
use crate::harness::process::blocked;
use crate::harness::{Carried, pattern, scaled};

const _: () = {
    const fn is_shareable<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    is_shareable::<TcpStream>();
    is_shareable::<TcpListener>();
};

fn four_threads_stream_both_ways() {
    let (client, server) = pair();
    let total = scaled(16 << 20, 1 << 20);
    thread::scope(|scope| {
        for stream in [&client, &server] {
            scope.spawn(move || {
                pattern::send(stream, total);
                stream.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(move || assert_eq!(pattern::receive(stream), total));
        }
    });
}

fn several_readers_and_writers_lose_and_repeat_nothing() {
    const WRITERS: usize = 3;
    let (client, server) = pair();
    let each = scaled(3 << 20, 300_000);
    let count = |mut stream: &TcpStream| {
        let (mut counts, mut buffer) = ([0; WRITERS], [0; 5000]);
        while let len @ 1.. = stream.read(&mut buffer).unwrap() {
            for &writer in &buffer[..len] {
                counts[usize::from(writer)] += 1;
            }
        }
        counts
    };
    let counts = thread::scope(|scope| {
        let readers = [(); 3].map(|()| scope.spawn(|| count(&server)));
        for writer in 0..WRITERS {
            let mut clone = client.try_clone().unwrap();
            scope.spawn(move || {
                for part in vec![writer as u8; each].chunks(700 << (3 * writer)) {
                    clone.write_all(part).unwrap();
                }
            });
        }
        drop(client);
        readers.map(|reader| reader.join().unwrap())
    });
    for writer in 0..WRITERS {
        assert_eq!(counts.iter().map(|of| of[writer]).sum::<usize>(), each);
    }
}

fn each_of_several_acceptors_gets_a_caller() {
    let (listener, address) = listen();
    thread::scope(|scope| {
        let acceptors = [(); 4].map(|()| blocked(scope, || listener.accept().unwrap()));
        let clients = [(); 4].map(|()| TcpStream::connect(address).unwrap().proven());
        let mut callers = clients.each_ref().map(|end| end.local_addr().unwrap());
        let mut accepted = acceptors.map(|acceptor| acceptor.join().unwrap().1);
        callers.sort();
        accepted.sort();
        assert_eq!(callers, accepted);
    });
}

fn short_connections_from_several_threads_are_each_answered() {
    let (listener, address) = listen();
    let each = scaled(50, 3);
    thread::scope(|scope| {
        for caller in 0..4 {
            scope.spawn(move || {
                for turn in 0..each {
                    let mut stream = TcpStream::connect(address).unwrap().proven();
                    let request = format!("{caller} {turn}");
                    stream.write_all(request.as_bytes()).unwrap();
                    stream.shutdown(Shutdown::Write).unwrap();
                    assert_eq!(std::io::read_to_string(stream).unwrap(), request);
                }
            });
        }
        for stream in listener.incoming().take(4 * each) {
            let stream = stream.unwrap();
            scope.spawn(move || std::io::copy(&mut &stream, &mut &stream).unwrap());
        }
    });
}

cases! {
    always: [four_threads_stream_both_ways],
    others: [
        several_readers_and_writers_lose_and_repeat_nothing,
        each_of_several_acceptors_gets_a_caller,
        short_connections_from_several_threads_are_each_answered,
    ],
}
