//! Holds a random sequence's connection, and parses and runs each step.

use std::fmt::Debug;
use std::net::SocketAddr;

use libc::*;
use rsocket_tests::sys::Fd;
use rsocket_tests::{NIC_ADDRESS, RING_BYTES};

use crate::calls::{share, watchdog};
use crate::model::{End, Model};
use crate::quiescence::timeout;
use crate::transfer::count_sigpipes;
use crate::waiting::Sets;

/// Linux's default limit. A fixed buffer is sure to take [`crate::model::SURE_TO_ARRIVE`].
pub const RECEIVE_BUFFER: c_int = 212_992;

/// One descriptor of a socket.
pub struct Descriptor {
    pub fd: Fd,
    pub serial: usize,
}

impl Descriptor {
    pub fn bit(&self) -> u128 {
        1 << self.serial
    }
}

pub struct Player {
    pub model: &'static mut Model,
    /// This process's descriptors for each end. Steps use the newest.
    pub copies: [Vec<Descriptor>; 2],
    /// The socket that the last `reconnect` kept.
    pub dead: Option<Fd>,
    pub sets: Option<Sets>,
    /// Whether a waiting parent holds the sockets too.
    pub in_child: bool,
    /// Whether this process was forked, even by a parent that has since closed everything.
    pub has_parent: bool,
}

pub fn number(word: &str) -> usize {
    let parsed = word.parse();
    parsed.unwrap_or_else(|_| panic!("{word} is not a number"))
}

/// Finds the choice whose name, in lower case, is `word`.
pub fn named<T: Debug + Clone>(choices: &[T], word: &str) -> Option<T> {
    let is_named = |choice: &&T| format!("{choice:?}").to_lowercase() == word;
    choices.iter().find(is_named).cloned()
}

pub fn skip(reason: &str) {
    println!("  not taken: {reason}");
}

pub fn new_socket(address: SocketAddr) -> Fd {
    let socket = Fd::socket_for(address, SOCK_STREAM);
    let sized = socket.setsockopt(SOL_SOCKET, SO_RCVBUF, RECEIVE_BUFFER);
    let prompt = socket.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1);
    sized.and(prompt).expect("setsockopt");
    socket
}

/// Both sockets must be bound.
pub fn connect_pair(client: Fd, listener: Fd) -> [Vec<Descriptor>; 2] {
    listener.listen().expect("listen");
    let address = listener.getsockname().expect("getsockname");
    client.connect(address).expect("connect");
    let server = listener.accept4(SOCK_CLOEXEC).expect("accept4");
    [client, server].map(|fd| vec![Descriptor { fd, serial: 0 }])
}

impl Player {
    pub fn connect() -> Self {
        let host = std::env::var(NIC_ADDRESS).unwrap_or("127.0.0.1".into());
        let address = SocketAddr::new(host.parse().expect("an address"), 0);
        // A port from `connect` may be shared with other connections, and could not be bound again.
        let [client, listener] = [(); 2].map(|()| {
            let socket = new_socket(address);
            socket.bind(address).expect("bind");
            socket
        });
        count_sigpipes();
        Self {
            model: share(Model::new()),
            copies: connect_pair(client, listener),
            dead: None,
            sets: Some(Sets::create()),
            in_child: false,
            has_parent: false,
        }
    }

    pub fn newest(&self, end: End) -> Option<&Descriptor> {
        self.copies[end as usize].last()
    }

    pub fn socket(&self, end: End) -> &Fd {
        &self.newest(end).expect("an open end").fd
    }

    pub fn open_ends(&self) -> Vec<End> {
        let is_open = |&end: &End| self.newest(end).is_some();
        End::BOTH.into_iter().filter(is_open).collect()
    }

    /// Every list ends by proving its lane, and by reading each stream to its end.
    pub fn play_to_the_end(&mut self, steps: &[&str]) {
        let last = [
            "upgrade",
            "client drain",
            "server drain",
            "client shutdown write",
            "server recv read 1",
            "server close",
            "client recv read 1",
        ];
        self.play(steps);
        self.play(&last);
        let Model {
            ring_bytes,
            counted_bytes,
            ..
        } = self.model;
        println!("{RING_BYTES} {ring_bytes} of {counted_bytes}");
    }

    pub fn play(&mut self, mut steps: &[&str]) {
        while let Some(step) = steps.split_off_first() {
            println!("{step}");
            watchdog(2 * timeout());
            self.use_dead_socket();
            self.step(&step.split_whitespace().collect::<Vec<_>>(), &mut steps);
        }
    }

    /// A `fork` takes its child's steps from `rest`.
    pub fn step(&mut self, words: &[&str], rest: &mut &[&str]) {
        match *words {
            ["upgrade"] => self.prove_lane(),
            ["grow"] => self.grow(),
            ["chat", round_trips] => self.chat(number(round_trips)),
            ["poll", call, events, timeout] => self.poll(call, events, number(timeout)),
            ["wait", set] => self.wait(set),
            ["nest", mode] => self.nest(mode),
            ["poll-set", call] => self.poll_set(call),
            ["fork", steps, ending] => self.fork(None, ending, number(steps), rest),
            ["move-to-child"] => self.move_to_child(rest),
            [end, ref words @ ..] => match named(&End::BOTH, end).expect("a step or an end") {
                end if self.newest(end).is_some() => self.step_at(end, words, rest),
                _ => skip("it is closed"),
            },
            [] => unreachable!("empty steps are left out"),
        }
    }

    fn step_at(&mut self, end: End, words: &[&str], rest: &mut &[&str]) {
        match *words {
            ["send", call, length] => self.send(end, call, number(length)),
            ["recv", call, length] => self.receive(end, call, number(length)),
            ["urgent"] => self.urgent(end),
            ["fill"] => self.flood(end, usize::MAX),
            ["drain"] => self.drain(end),
            ["stream", send, recv, length] => self.stream(end, send, recv, number(length)),
            ["sleep-in", call, length] => self.sleep_in(end, call, number(length)),
            ["interrupt", how, call, when, length] => {
                self.interrupt(end, [how, call, when], number(length))
            }
            ["dup2-race", rival, length] => self.dup2_race(end, rival, number(length)),
            ["reconnect"] => self.reconnect(end),
            ["get-option", level, name, length] => {
                self.get_option(end, level, number(name), number(length))
            }
            ["set-option", level, name, length, value] => {
                self.set_option(end, level, number(name), number(length), value)
            }
            ["fionread"] => self.fionread(end),
            ["error"] => self.pending_error(end),
            ["nonblocking", how, on] => self.set_nonblocking(end, how, number(on) != 0),
            ["low-water", bytes] => self.set_low_water(end, number(bytes)),
            ["watch", set, events, mode] => self.watch(end, set, events, mode),
            ["unwatch", set] => self.unwatch(end, set),
            ["dup", how] => self.dup(end, how),
            ["close-copy", which] => self.close_copy(end, which),
            ["linger", seconds] => self.set_linger(end, number(seconds)),
            ["shutdown", how] => self.shutdown(end, how),
            ["close"] => self.close(end),
            ["leave-to-child", steps, ending] => self.fork(Some(end), ending, number(steps), rest),
            ["exec", how, library, length] => self.exec(end, how, library, number(length)),
            ["pass"] => self.pass(end),
            ["fdopen", length] => self.fdopen(end, number(length)),
            _ => panic!("no such step: {words:?}"),
        }
    }

    fn fionread(&mut self, end: End) {
        self.drain_floods();
        println!("  {:?}", self.socket(end).fionread());
    }

    fn pending_error(&self, end: End) {
        println!("  {:?}", self.socket(end).getsockopt(SOL_SOCKET, SO_ERROR));
    }

    fn set_nonblocking(&mut self, end: End, how: &str, on: bool) {
        match how {
            "ioctl" => self.socket(end).fionbio(on).expect("FIONBIO"),
            _ => self.socket(end).set_status_flag(O_NONBLOCK, on),
        }
        self.model[end].nonblocking = on;
    }

    fn set_low_water(&mut self, end: End, bytes: usize) {
        let socket = self.socket(end);
        let set = socket.setsockopt(SOL_SOCKET, SO_RCVLOWAT, bytes as c_int);
        println!("  {set:?} {:?}", socket.getsockopt(SOL_SOCKET, SO_RCVLOWAT));
        self.model[end].low_water = bytes.max(1);
        self.model.fallbacks += 1;
    }
}
