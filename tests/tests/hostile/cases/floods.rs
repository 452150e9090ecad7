//! Handshakes without end, while the server has its own work to do.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::rogue::{Role, Tcp, Visitor, eventually};
use crate::victim::{BYSTANDERS_SECRET, Victim};
use crate::wire;

against! {
    [epoll]
    a_peer_that_upgrades_again_and_again_gets_fewer_and_fewer_tries
    handshakes_on_many_connections_cost_bounded_memory
}

against! {
    [native_epoll]
    callers_that_fail_or_fall_silent_neither_starve_others_nor_pile_up
    callers_that_never_finish_do_not_fill_the_backlog
}

/// In KiB, beyond what the server had at first.
const GROWTH: usize = 8 << 10;

fn a_peer_that_upgrades_again_and_again_gets_fewer_and_fewer_tries(victim: &mut Victim) {
    const ROUND_TRIPS: usize = 20_000;
    let before = victim.server.process_info().status("VmRSS:");
    for finishes in [false, true] {
        let (mut tcp, place) = Tcp::connect(victim.server.address, Clone::clone);
        let (mut visitor, mut answers) = (None::<Visitor>, 0);
        for _ in 0..ROUND_TRIPS {
            tcp.chat(1);
            match visitor
                .as_ref()
                .map(|visitor| wire::receive(&visitor.doorbell))
            {
                Some(None) => {}
                Some(Some((_, memory))) => {
                    answers += memory.len();
                    if let Some(visitor) = visitor.take().filter(|_| finishes) {
                        wire::send(&visitor.doorbell, &wire::message(wire::READY), &[]);
                    }
                }
                None => {
                    let doorbell = UnixStream::connect_addr(&place);
                    visitor = doorbell
                        .ok()
                        .map(|doorbell| Visitor::new(false, doorbell, 0));
                    visitor.iter().for_each(Visitor::speak);
                }
            }
        }
        // Each costs the server about as much as ten round trips.
        assert!(
            (2..ROUND_TRIPS / 200).contains(&answers),
            "{answers} handshakes"
        );
    }
    assert!(victim.server.process_info().status("VmHWM:") < before + GROWTH);
    victim.assert_recovers();
}

fn handshakes_on_many_connections_cost_bounded_memory(victim: &mut Victim) {
    let before = victim.server.process_info().status("VmRSS:");
    let mut stalled = std::collections::VecDeque::new();
    for _ in 0..1000 {
        let mut visitor = victim.visit(Role::Caller);
        visitor.speak();
        assert_eq!(visitor.hear().1.len(), 1, "its memory");
        stalled.push_back(visitor);
        stalled.drain(..stalled.len().saturating_sub(200));
        victim.bystander.echo(BYSTANDERS_SECRET);
    }
    assert!(victim.server.process_info().status("VmHWM:") < before + GROWTH);
    drop(stalled);
    victim.assert_recovers();
}

fn callers_that_fail_or_fall_silent_neither_starve_others_nor_pile_up(victim: &mut Victim) {
    const CALLS: usize = 20_000;
    let (before, at_rest) = (
        victim.server.process_info().status("VmRSS:"),
        victim.server.holdings(),
    );
    let (address, calls, is_over) = (
        victim.server.address,
        AtomicUsize::new(0),
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let mut silent = std::collections::VecDeque::new();
            while calls.fetch_add(1, Relaxed) < CALLS && !is_over.load(Relaxed) {
                silent.push_back(Visitor::native(address).doorbell);
                if silent.len() > 400 {
                    silent.pop_front();
                }
                wire::send(&Visitor::native(address).doorbell, b"nonsense", &[]);
            }
        });
        let _stop = Stop(&is_over);
        while !flood.is_finished() {
            victim.bystander.echo(BYSTANDERS_SECRET);
            // The flood pushes out a caller that is slow to speak, as a full backlog would.
            eventually("an honest caller is answered", || {
                let mut visitor = victim.visit(Role::Caller);
                visitor.speak();
                visitor.hear().1.pop()
            });
            let descriptors = victim.server.holdings().descriptors;
            assert!(
                descriptors < at_rest.descriptors + 150,
                "{descriptors} descriptors"
            );
        }
    });
    assert!(victim.server.process_info().status("VmHWM:") < before + GROWTH);
    victim.assert_recovers();
}

/// Ends the flood if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn callers_that_never_finish_do_not_fill_the_backlog(victim: &mut Victim) {
    let stalled: Vec<_> = (0..60).map(|_| victim.visit(Role::Caller)).collect();
    stalled.iter().for_each(Visitor::speak);
    for visitor in &stalled {
        eventually("it answers", || wire::receive(&visitor.doorbell));
    }
    victim.upgraded_rogue();
    drop(stalled);
    victim.assert_recovers();
}
