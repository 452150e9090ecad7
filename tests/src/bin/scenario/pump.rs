//! Drives one end of a connection: patterned data out and in at once, by random calls and sizes.

use crate::connection::FOREVER;
use crate::pattern::{LARGEST_PIECE, pattern, piece_size};
use libc::{EAGAIN, EPOLLET, EPOLLIN, EPOLLOUT, O_NONBLOCK, c_int};
use rsocket_tests::Random;
use rsocket_tests::sys::{Epoll, Errno, Fd, RecvCall, SendCall, WaitCall};
use rsocket_tests::wait_until;
use std::ops::Range;
use std::thread;
use std::time::Duration;

/// How a program is built around its socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    BlockingThreads,
    Poll,
    Select,
    EpollLevel,
    EpollEdge,
}

/// One direction at one end: what remains of its part of the pattern.
pub struct Flow {
    remaining: Range<usize>,
    random: Random,
    buffer: Vec<u8>,
}

impl Flow {
    /// A sender and a receiver with the same seed agree on the bytes.
    pub fn new(seed: u64, length: usize) -> Self {
        let mut random = Random(seed);
        let start = random.below(1 << 30);
        Self {
            remaining: start..start + length,
            random,
            buffer: vec![0; LARGEST_PIECE],
        }
    }

    fn is_done(&self) -> bool {
        self.remaining.is_empty()
    }

    fn next_size(&mut self) -> usize {
        piece_size(&mut self.random).min(self.remaining.len())
    }

    /// Returns false on `EAGAIN`.
    fn send(&mut self, socket: &Fd) -> bool {
        let piece = pattern(self.remaining.start, self.next_size());
        let call = self.random.choose(&SendCall::ALL);
        match socket.send_by(call, piece) {
            Err(Errno(EAGAIN)) => return false,
            Ok(sent @ 1..) => self.remaining.start += sent,
            other => panic!(
                "{call:?} gave {other:?} with {} bytes to go",
                self.remaining.len()
            ),
        }
        true
    }

    /// Returns false on `EAGAIN`.
    fn receive(&mut self, socket: &Fd) -> bool {
        // A reader that sometimes stalls makes the sender change lanes at unplanned places.
        if self.random.below(200) == 0 {
            thread::sleep(Duration::from_millis(2));
        }
        let (size, call) = (self.next_size(), self.random.choose(&RecvCall::ALL));
        let to_go = self.remaining.len();
        let received = match socket.recv_by(call, &mut self.buffer[..size]) {
            Err(Errno(EAGAIN)) => return false,
            Ok(received @ 1..) => received,
            other => panic!("{call:?} gave {other:?} with {to_go} bytes to go"),
        };
        let intact = self.buffer[..received] == *pattern(self.remaining.start, received);
        assert!(
            intact,
            "{call:?} gave {received} wrong bytes with {to_go} to go"
        );
        self.remaining.start += received;
        true
    }

    fn finish(mut self, socket: &Fd, step: fn(&mut Self, &Fd) -> bool) {
        while !self.is_done() {
            assert!(step(&mut self, socket), "a blocking call gave EAGAIN");
        }
    }
}

impl Style {
    /// Completes both flows, but reads nothing until `may_read` holds.
    pub fn pump(self, socket: &Fd, mut output: Flow, input: Flow, may_read: &dyn Fn() -> bool) {
        if self == Self::BlockingThreads {
            return thread::scope(|scope| {
                scope.spawn(|| output.finish(socket, Flow::send));
                wait_until("reading may start", may_read);
                input.finish(socket, Flow::receive);
            });
        }
        socket.set_status_flag(O_NONBLOCK, true);
        wait_until("reading may start", || {
            while !may_read() && !output.is_done() && output.send(socket) {}
            may_read()
        });
        self.run_event_loop(socket, output, input);
        socket.set_status_flag(O_NONBLOCK, false);
    }

    fn run_event_loop(self, socket: &Fd, mut output: Flow, mut input: Flow) {
        let mut wait = self.waiter(socket);
        // Only an edge-triggered program must remember readiness until it sees EAGAIN.
        let remembers = self == Self::EpollEdge;
        let mut ready = 0;
        while !(output.is_done() && input.is_done()) {
            let wanted = (EPOLLOUT * c_int::from(!output.is_done()))
                | (EPOLLIN * c_int::from(!input.is_done()));
            if ready & wanted == 0 {
                ready |= wait(wanted);
            }
            if ready & wanted & EPOLLOUT != 0 && !(output.send(socket) && remembers) {
                ready &= !EPOLLOUT;
            }
            if ready & wanted & EPOLLIN != 0 {
                let received = input.receive(socket);
                assert!(received || remembers, "reported readable, then gave EAGAIN");
                if !(received && remembers) {
                    ready &= !EPOLLIN;
                }
            }
        }
    }

    /// A function that waits for the events that it is given, and returns those that occurred.
    fn waiter<'a>(self, socket: &'a Fd) -> Box<dyn FnMut(c_int) -> c_int + 'a> {
        let stateless = |call: WaitCall| {
            Box::new(move |wanted| call.wait_for(socket, wanted, FOREVER).expect("a wait"))
        };
        let mut registered = match self {
            Self::Poll => return stateless(WaitCall::Poll),
            Self::Select => return stateless(WaitCall::Select),
            Self::EpollEdge => EPOLLIN | EPOLLOUT | EPOLLET,
            Self::EpollLevel => EPOLLIN | EPOLLOUT,
            Self::BlockingThreads => unreachable!("blocking calls do their own waiting"),
        };
        let set = Epoll::create();
        set.add(socket, registered, 0).expect("EPOLL_CTL_ADD");
        Box::new(move |wanted| {
            if self == Self::EpollLevel && wanted != registered {
                set.modify(socket, wanted, 0).expect("EPOLL_CTL_MOD");
                registered = wanted;
            }
            set.wait(1, FOREVER).expect("epoll_wait")[0].1
        })
    }
}
