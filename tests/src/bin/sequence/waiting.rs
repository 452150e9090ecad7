//! `poll`, `select`, and three lasting epoll sets: `inner`, `other` and `outer`, which holds `inner`.

use std::time::Duration;

use libc::*;
use rsocket_tests::EDGES;
use rsocket_tests::sys::{Epoll, Errno, Fd, RecvCall, Result, WaitCall};

use crate::model::End;
use crate::pattern::check;
use crate::player::{Descriptor, Player, named, skip};
use crate::quiescence::until;
use crate::transfer::ONE_SEGMENT;

const EVENTS: [(&str, c_int); 6] = [
    ("in", EPOLLIN),
    ("out", EPOLLOUT),
    ("pri", EPOLLPRI),
    ("rdhup", EPOLLRDHUP),
    ("hup", EPOLLHUP),
    ("err", EPOLLERR),
];

/// A token has these bits, and above them the serial number of the copy that was registered.
const SERVER: u64 = 1;
const EDGE: u64 = 2;
const INNER_SET: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Set {
    Outer,
    Inner,
    Other,
}

impl Set {
    const ALL: [Self; 3] = [Self::Outer, Self::Inner, Self::Other];

    fn named(word: &str) -> Self {
        named(&Self::ALL, word).expect("a set")
    }
}

/// The epoll sets are made at the start, so that every forked child shares them.
pub struct Sets([Epoll; 3]);

impl Sets {
    pub fn create() -> Self {
        Self(Set::ALL.map(|_| Epoll::create()))
    }
}

fn parse_events(word: &str) -> c_int {
    let is_named = |(name, _): &&(&str, c_int)| word.split('+').any(|part| part == *name);
    EVENTS.iter().filter(is_named).map(|(_, bit)| bit).sum()
}

fn show(events: c_int) -> String {
    let present = EVENTS.iter().filter(|(_, bit)| events & bit != 0);
    let names = present.map(|(name, _)| *name).collect::<Vec<_>>().join("+");
    assert_eq!(parse_events(&names), events, "events that nobody asked for");
    names
}

fn parse_mode(word: &str) -> c_int {
    match word {
        "level" => 0,
        "edge" => EPOLLET,
        "one-shot" => EPOLLONESHOT,
        "edge-one-shot" => EPOLLET | EPOLLONESHOT,
        "exclusive" => EPOLLEXCLUSIVE,
        _ => panic!("no such mode: {word}"),
    }
}

fn add_or_modify(set: &Epoll, member: &Fd, interest: c_int, token: u64) -> Result<&'static str> {
    match set.add(member, interest, token) {
        Err(Errno(EEXIST)) => set.modify(member, interest, token).map(|()| "modified"),
        added => added.map(|()| "added"),
    }
}

impl Player {
    fn set(&self, set: Set) -> &Epoll {
        &self.sets.as_ref().expect("the sets").0[set as usize]
    }

    pub fn poll(&mut self, call: &str, events: &str, timeout: usize) {
        self.drain_floods();
        let call = named(&WaitCall::ALL, call).expect("a wait call");
        let interest = |end| (self.socket(end), parse_events(events));
        let interests: Vec<_> = self.open_ends().into_iter().map(interest).collect();
        let ready = call.wait(&interests, timeout as c_int).expect("the wait");
        println!("  {:?}", ready.into_iter().map(show).collect::<Vec<_>>());
    }

    pub fn watch(&mut self, end: End, set: &str, events: &str, mode: &str) {
        let (set, mode) = (Set::named(set), parse_mode(mode));
        // A one-shot that may have fired keeps input on TCP until it is re-armed: see docs/troubleshooting.md.
        self.model.excused |= mode & EPOLLONESHOT != 0;
        // Another process may wait on the set, and only the kernel can tell it of unread bytes.
        if self.has_parent && self.model.unread(end) > 0 {
            self.excuse();
        }
        self.model.inner_set_has_edges |= set == Set::Inner && mode == EPOLLET;
        let copy = self.newest(end).expect("an open end");
        let token = (copy.serial as u64) << 3 | (EDGE * u64::from(mode == EPOLLET)) | end as u64;
        let interest = parse_events(events) | mode;
        let (outcome, bit) = (
            add_or_modify(self.set(set), &copy.fd, interest, token),
            copy.bit(),
        );
        println!("  {outcome:?}");
        if outcome.is_ok() {
            self.model[end].registered[set as usize] |= bit;
        }
    }

    pub fn unwatch(&mut self, end: End, set: &str) {
        let (set, copy) = (Set::named(set), self.newest(end).expect("an open end"));
        println!("  {:?}", self.set(set).delete(&copy.fd));
        self.model[end].registered[set as usize] &= !copy.bit();
    }

    pub fn unwatch_all(&self, end: End) {
        for set in Set::ALL {
            for copy in &self.copies[end as usize] {
                if self.model[end].registered[set as usize] & copy.bit() != 0 {
                    println!("  {:?}", self.set(set).delete(&copy.fd));
                }
            }
        }
    }

    /// A relay keeps a proxy socket open for a moment after its last holder has died.
    pub fn await_removal_from_sets(&self, end: End) {
        let is_its_entry = |line: &str| {
            let data = line
                .split_once("data:")
                .and_then(|(_, rest)| rest.split_whitespace().next());
            let token = data.and_then(|digits| u16::from_str_radix(digits, 16).ok());
            token.is_some_and(|token| u64::from(token) & (SERVER | INNER_SET) == end as u64)
        };
        for set in Set::ALL {
            let path = format!("/proc/self/fdinfo/{}", self.set(set).0.number());
            until("the closed socket leaves its sets", || {
                let entries = std::fs::read_to_string(&path).expect("the set's entries");
                !entries.lines().any(is_its_entry)
            });
        }
    }

    /// Whether a set has the socket under an fd that has been closed.
    pub fn has_unreachable_registration(&self, end: End) -> bool {
        let held: u128 = self.copies[end as usize].iter().map(Descriptor::bit).sum();
        let registered = self.model[end].registered;
        registered.iter().any(|copies| copies & !held != 0)
    }

    /// A registration that outlives its descriptor sends the socket to TCP: see docs/troubleshooting.md.
    pub fn note_closed_copies(&mut self, end: End) {
        if self.has_unreachable_registration(end) {
            self.excuse();
        }
    }

    fn bar_inner_set(&mut self) {
        self.model.inner_set_is_barred = true;
        self.model.fallbacks += 1;
    }

    pub fn nest(&mut self, mode: &str) {
        self.bar_inner_set();
        let (mode, inner) = (parse_mode(mode), &self.set(Set::Inner).0);
        let token = INNER_SET | (EDGE * u64::from(mode == EPOLLET));
        let outcome = add_or_modify(self.set(Set::Outer), inner, EPOLLIN | mode, token);
        println!("  {outcome:?}");
    }

    /// Returns the events that are due exactly, then those that an extra edge could have caused.
    fn events_of(&self, set: Set) -> [Vec<String>; 2] {
        let mut lists = [Vec::new(), Vec::new()];
        for (token, events) in self.set(set).wait(64, 0).expect("epoll_wait") {
            let end = End::BOTH[(token & SERVER) as usize];
            let (member, by_edge) = match token & INNER_SET {
                0 => (format!("{end:?}.{}", token >> 3), false),
                _ => ("Inner".into(), self.model.inner_set_has_edges),
            };
            if let (EDGE, Some(copy)) = (token & (EDGE | INNER_SET), self.newest(end)) {
                let level = WaitCall::Poll.wait_for(&copy.fd, events, 0);
                assert_eq!(level, Ok(events), "an edge whose events are not true");
            }
            let list = usize::from(by_edge || token & EDGE != 0);
            lists[list].push(format!("{set:?}/{member}={}", show(events)));
        }
        lists
    }

    fn report(&self, [exact, by_edge]: [Vec<String>; 2]) {
        println!("  {exact:?}");
        println!("{EDGES} {} {}", self.model.fallbacks, by_edge.join(" "));
    }

    /// Like a real program, it turns to the inner set when it has heard from the outer one.
    pub fn wait(&mut self, set: &str) {
        self.drain_floods();
        let set = Set::named(set);
        self.report(self.events_of(set));
        if set == Set::Outer {
            self.report(self.events_of(Set::Inner));
        }
    }

    pub fn poll_set(&mut self, call: &str) {
        self.drain_floods();
        self.bar_inner_set();
        let call = named(&WaitCall::ALL, call).expect("a wait call");
        let events = call.wait_for(&self.set(Set::Inner).0, EPOLLIN, 0);
        let mut lists = [Vec::new(), Vec::new()];
        if let events @ 1.. = events.expect("the wait") {
            let list = usize::from(self.model.inner_set_has_edges);
            lists[list].push(format!("{call:?}/Inner={}", show(events)));
        }
        self.report(lists);
        self.report(self.events_of(Set::Inner));
    }

    pub fn wait_on_every_set(&self) {
        for set in Set::ALL {
            self.report(self.events_of(set));
        }
    }

    pub fn forget_edges(&self) {
        for set in Set::ALL {
            println!("  {:?}", self.events_of(set)[0]);
        }
    }

    /// A thread waits at `end` for a message that is sent a moment later.
    pub fn sleep_in(&mut self, end: End, call: &str, length: usize) {
        let (writer, length) = (end.peer(), length.clamp(1, ONE_SEGMENT));
        if !self.model.streams_from(writer) || self.model[end].low_water > length {
            return skip("nothing would wake it");
        }
        self.drain_floods();
        self.drain(end);
        let state = self.model[end];
        let recv = named(&RecvCall::ALL, call).filter(|_| !state.nonblocking);
        let wait = named(&WaitCall::ALL, call).unwrap_or(WaitCall::Poll);
        let copies = std::mem::take(&mut self.copies[end as usize]);
        let socket = &copies.last().expect("an open end").fd;
        let sleep = || {
            let Some(recv) = recv else {
                return println!("  {:?}", wait.wait_for(socket, EPOLLIN, -1).map(show));
            };
            let mut buffer = [0; 2 * ONE_SEGMENT];
            assert_eq!(socket.recv_by(recv, &mut buffer), Ok(length));
            check(state.received, &buffer[..length]);
        };
        std::thread::scope(|scope| {
            scope.spawn(sleep);
            std::thread::sleep(Duration::from_micros(500));
            self.put(writer, length);
        });
        self.copies[end as usize] = copies;
        self.model[end].received += recv.map_or(0, |_| length);
        self.await_quiescence();
    }
}
