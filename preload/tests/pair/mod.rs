//! Two connections on a fake host, driven through upgrade, spill, fallback, fork and close in random
//! order. Whatever the order, the programs must see one TCP stream in each direction.
//!
//! These are unit tests of `connection`, since the library has no API that a test could link.

mod fake_host;
mod program;

use std::cell::RefCell;
use std::collections::BTreeSet;

use fake_host::{FakeSocket, World, world};
use program::Holder;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::Shutdown;

use super::{KernelSocket, closing};
use crate::runtime::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::stats::reason::Reason;
use crate::sys::tcp::NO_LINGER;

const LONGEST_WRITE: usize = 600 << 10;
/// A prime, so that no lost or repeated block of a power of two can go unseen.
const PATTERN_PERIOD: usize = 65_521;

#[derive(Clone, Copy, Debug)]
enum Action {
    Send(usize),
    Receive(usize),
    Peek(usize),
    /// TCP carries up to this many of the side's bytes.
    Deliver(usize),
    /// So many small round trips, which make the connection busy.
    PingPong(usize),
    Wait(Nanos),
    FallBack,
    Fork,
    Shutdown,
    Close,
    SetKernelWaiter(bool),
    SetMemoryShort(bool),
}

#[derive(Clone, Copy, Debug)]
struct Step {
    side: usize,
    /// Which of the side's processes acts, modulo their number.
    holder: usize,
    action: Action,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = || prop_oneof![4 => 1..64usize, 3 => 1..8192usize, 3 => 1..LONGEST_WRITE];
    let action = prop_oneof![
        30 => size().prop_map(Action::Send),
        24 => size().prop_map(Action::Receive),
        3 => size().prop_map(Action::Peek),
        14 => size().prop_map(Action::Deliver),
        10 => (1..120usize).prop_map(Action::PingPong),
        6 => prop_oneof![0..2 * MILLISECOND, 0..1500 * MILLISECOND].prop_map(Action::Wait),
        3 => Just(Action::FallBack),
        3 => Just(Action::Fork),
        1 => Just(Action::Shutdown),
        3 => Just(Action::Close),
        2 => any::<bool>().prop_map(Action::SetKernelWaiter),
        1 => any::<bool>().prop_map(Action::SetMemoryShort),
    ];
    let step = (0..2usize, 0..3usize, action).prop_map(|(side, holder, action)| Step {
        side,
        holder,
        action,
    });
    prop::collection::vec(step, 1..60)
}

/// One end, and what its programs have seen.
struct End {
    holders: Vec<Holder>,
    sent: usize,
    received: usize,
    has_shut_writing: bool,
}

struct Pair {
    ends: [End; 2],
    pattern: &'static [u8],
    /// The transitions that this run has gone through.
    seen: BTreeSet<&'static str>,
}

fn is_reset() -> bool {
    world(|world| world.ends[0].is_reset)
}

impl Pair {
    fn new(is_eager: bool) -> Self {
        static PATTERN: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
            let byte = |at: usize| {
                ((at % PATTERN_PERIOD) as u32)
                    .wrapping_mul(0x9e37_79b1)
                    .to_be_bytes()[0]
            };
            (0..PATTERN_PERIOD + LONGEST_WRITE).map(byte).collect()
        });
        world(|world| *world = World::new(is_eager));
        let end = |side| End {
            holders: vec![program::open(side)],
            sent: 0,
            received: 0,
            has_shut_writing: false,
        };
        Self {
            ends: [end(0), end(1)],
            pattern: &PATTERN,
            seen: BTreeSet::new(),
        }
    }

    fn note(&mut self, transition: &'static str, has_happened: bool) {
        self.seen.extend(has_happened.then_some(transition));
    }

    fn send(&mut self, side: usize, holder: usize, len: usize) -> Result<usize> {
        let end = &mut self.ends[side];
        let connection = &mut end.holders[holder];
        let (before, was_on_ring) = (connection.counts(), connection.writes_ring());
        let was_writable = connection.readiness().contains(PollFlags::OUT);
        let result = program::send(
            connection,
            &self.pattern[end.sent % PATTERN_PERIOD..][..len],
        );
        match result {
            Ok(_) => assert!(!end.has_shut_writing, "a write succeeded after shutdown"),
            // A writable ring may still send a write to TCP, as a keep-alive or for its size.
            Err(Errno::AGAIN) => assert!(
                !was_writable || was_on_ring,
                "EAGAIN from a writable socket"
            ),
            Err(errno) => assert!(end.has_shut_writing || is_reset(), "a write gave {errno}"),
        }
        end.sent += result.unwrap_or(0);
        let after = connection.counts();
        self.note("write to the ring", after.ring_sent > before.ring_sent);
        self.note(
            "spill",
            after.ring_sent > before.ring_sent && after.tcp_sent > before.tcp_sent,
        );
        result
    }

    fn receive(&mut self, side: usize, holder: usize, len: usize, peeks: bool) -> Result<usize> {
        let [end, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let (is_shared, connection) = (end.holders.len() > 1, &mut end.holders[holder]);
        let was_readable = connection.readiness().contains(PollFlags::IN);
        let (had_leftover, mut buffer) = (connection.is_draining(), vec![0; len]);
        let result = program::receive(connection, &mut buffer, peeks);
        assert_eq!(
            was_readable,
            result != Err(Errno::AGAIN),
            "poll and a read of {result:?} disagree"
        );
        match result {
            Ok(0) if is_reset() => {}
            Ok(0) => assert!(
                peer.has_shut_writing && end.received == peer.sent,
                "an early end of file"
            ),
            Ok(got) => {
                let expected = &self.pattern[end.received % PATTERN_PERIOD..][..got];
                assert!(
                    end.received + got <= peer.sent && buffer[..got] == *expected,
                    "wrong bytes at {}",
                    end.received
                );
                end.received += if peeks { 0 } else { got };
                self.note("read of leftover bytes", had_leftover);
                self.note(
                    "read of leftover bytes after a fork",
                    had_leftover && is_shared,
                );
            }
            Err(errno) => assert!(errno == Errno::AGAIN || is_reset(), "a read gave {errno}"),
        }
        result
    }

    fn close(&mut self, side: usize, holder: usize) {
        let mut connection = self.ends[side].holders.remove(holder);
        let (was_reset, had_ring_bytes) = (is_reset(), connection.unread() > 0);
        closing::close(&mut connection, true);
        let in_flight = world(|world| world.ends[1 - side].in_flight.len());
        world(|world| world.close(side));
        let is_last = self.ends[side].holders.is_empty();
        self.ends[side].has_shut_writing |= is_last;
        if !was_reset {
            let has_unread = self.ends[1 - side].sent > self.ends[side].received + in_flight;
            assert_eq!(
                is_reset(),
                is_last && has_unread,
                "only a last close with unread bytes resets"
            );
            self.note("close with unread ring bytes", is_last && had_ring_bytes);
            self.note("clean close", is_last && !has_unread);
        }
    }

    /// Each end sends a byte, and reads all that has come.
    fn exchange(&mut self) {
        for side in [0, 1] {
            if !self.ends[side].holders.is_empty() {
                let _ = self.send(side, 0, 1);
            }
            self.drain(1 - side);
        }
        world(|world| world.now += 10 * MICROSECOND);
    }

    /// Returns the result that ended the reading.
    fn drain(&mut self, side: usize) -> Option<Result<usize>> {
        loop {
            world(|world| world.deliver(1 - side, usize::MAX));
            self.ends[side].holders.first()?;
            let unread = self.ends[1 - side].sent - self.ends[side].received;
            if let result @ (Ok(0) | Err(_)) =
                self.receive(side, 0, (unread + 1).min(LONGEST_WRITE), false)
            {
                return Some(result);
            }
        }
    }

    fn take(
        &mut self,
        Step {
            side,
            holder,
            action,
        }: Step,
    ) {
        let holders = self.ends[side].holders.len();
        let Some(holder) = holder.checked_rem(holders) else {
            return;
        };
        let connection = &mut self.ends[side].holders[holder];
        match action {
            Action::Send(len) => _ = self.send(side, holder, len),
            Action::Receive(len) => _ = self.receive(side, holder, len, false),
            Action::Peek(len) => _ = self.receive(side, holder, len, true),
            Action::Deliver(most) => world(|world| world.deliver(side, most)),
            Action::PingPong(count) => (0..count).for_each(|_| self.exchange()),
            Action::Wait(time) => world(|world| world.now += time),
            Action::FallBack => connection.fall_back(Reason::Interrupted("was told to")),
            Action::Fork if holders < 3 => {
                let child = program::fork(connection);
                world(|world| world.ends[side].holders += 1);
                self.ends[side].holders.push(child);
            }
            Action::Fork => {}
            Action::Shutdown => {
                let kernel = || Ok(0).inspect(|_| FakeSocket(side).shutdown(Shutdown::Write));
                assert_eq!(closing::shutdown(connection, libc::SHUT_WR, kernel), Ok(0));
                self.ends[side].has_shut_writing = true;
            }
            Action::Close => self.close(side, holder),
            Action::SetKernelWaiter(is_on) => {
                let is_on = is_on && !connection.reads_ring();
                world(|world| world.ends[side].has_kernel_waiter = is_on);
            }
            Action::SetMemoryShort(is_on) => {
                world(|world| world.lacks_memory_for_large_rings = is_on)
            }
        }
        self.check_hosts();
    }

    /// What each connection has told its host must match its state.
    fn check_hosts(&mut self) {
        for (side, end) in self.ends.iter_mut().enumerate() {
            let holders = end.holders.len();
            for connection in &mut end.holders {
                assert!(
                    holders == 1 || !connection.has_rings(),
                    "rings beside another holder"
                );
                assert_eq!(connection.host.has_claimed_waits, connection.reads_ring());
                assert_eq!(
                    connection.host.has_adopted_registrations,
                    connection.reads_ring()
                );
                if holders == 1 && !connection.reads_ring() {
                    let (linger, oob_inline) =
                        world(|world| (world.ends[side].linger, world.ends[side].oob_inline));
                    assert_eq!(
                        (linger, oob_inline),
                        (NO_LINGER, false),
                        "an option of ours is left on"
                    );
                }
            }
        }
    }

    /// Every byte must arrive, and a connection that is still open must get back onto its rings.
    fn finish(&mut self) {
        for side in [0, 1] {
            while self.ends[side].holders.len() > 1 {
                self.close(side, self.ends[side].sent % 2);
            }
            world(|world| world.ends[side].has_kernel_waiter = false);
        }
        for side in [0, 1] {
            if let Some(ending) = self.drain(side).filter(|_| !is_reset()) {
                let (end, peer) = (&self.ends[side], &self.ends[1 - side]);
                assert_eq!(end.received, peer.sent, "bytes are lost");
                assert_eq!(
                    ending == Ok(0),
                    peer.has_shut_writing,
                    "the end of file is wrong"
                );
            }
        }
        if is_reset() || self.ends.iter().any(|end| end.has_shut_writing) {
            return;
        }
        let on_tcp = || world(|world| world.ends[0].written + world.ends[1].written);
        let has_left_tcp = (0..200_000).any(|_| {
            let before = on_tcp();
            self.exchange();
            on_tcp() == before
        });
        assert!(has_left_tcp, "the connection never upgrades again");
        self.note("upgrade at the end", true);
    }
}

#[test]
fn two_connections_keep_their_streams_whole_in_any_interleaving() {
    let seen = RefCell::new(BTreeSet::new());
    let config = Config::default();
    // Fewer cases would not reliably reach every transition below.
    let mut runner = TestRunner::new(Config {
        cases: config.cases.max(512),
        failure_persistence: None,
        ..config
    });
    let result = runner.run(&(any::<bool>(), steps()), |(is_eager, steps)| {
        let mut pair = Pair::new(is_eager);
        steps.into_iter().for_each(|step| pair.take(step));
        pair.finish();
        seen.borrow_mut().append(&mut pair.seen);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    let transitions = [
        "clean close",
        "close with unread ring bytes",
        "read of leftover bytes",
        "read of leftover bytes after a fork",
        "spill",
        "upgrade at the end",
        "write to the ring",
    ];
    assert_eq!(seen.into_inner(), transitions.into());
}
