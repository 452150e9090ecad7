//! A peer that spoils the handshake, or stops in it. Beside TCP, its connection goes on there.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::sockopt::set_socket_linger;

use crate::memory::{self, Memory};
use crate::rogue::{ARENA_BYTES, INBOX, Role, Visitor, eventually, own_arena};
use crate::victim::{BYSTANDERS_SECRET, Victim};
use crate::wire::{self, GREETING};

type Spoil = fn(&mut Visitor);

against! {
    [threads epoll native_epoll]
    a_bad_message_is_refused
    bad_memory_is_refused
    another_version_is_named
    a_peer_that_stops_at_any_step_holds_up_nothing
    a_descriptor_that_is_slow_to_close_holds_up_nothing
}

against! {
    [threads]
    an_outsize_ring_is_refused
}

against! {
    [native_epoll]
    a_caller_cannot_pass_for_another_host
    descriptors_that_are_slow_to_close_do_not_pile_up
}

/// The server must hang up, and name the cause.
#[track_caller]
fn each_is_refused(victim: &mut Victim, cases: &[(Spoil, &str)]) {
    for (spoil, reason) in cases {
        for &role in victim.roles() {
            let mut visitor = victim.visit(role);
            spoil(&mut visitor);
            while let (message, descriptors) = visitor.hear()
                && !message.is_empty()
            {
                assert!(descriptors.is_empty(), "{reason}: it gave its memory");
            }
            victim.server.assert_says(reason);
            visitor.tcp.iter_mut().for_each(|tcp| tcp.chat(100));
            drop(visitor);
            victim.assert_recovers();
        }
    }
}

fn say(visitor: &mut Visitor, offset: usize, bytes: &[u8]) {
    wire::put(&mut visitor.message, offset, bytes);
    visitor.speak();
}

fn a_bad_message_is_refused(victim: &mut Victim) {
    let cases: [(Spoil, _); _] = [
        (|visitor| say(visitor, 0, b"GET "), "not an rsocket peer"),
        (|visitor| say(visitor, wire::KIND, &[9]), "an unknown kind"),
        (
            |visitor| say(visitor, wire::PRIVATE_LEN, &[255]),
            "too much private data",
        ),
        (
            |visitor| say(visitor, wire::PRIVATE_LEN, &[39]),
            "greeting is malformed",
        ),
        (
            |visitor| say(visitor, GREETING + 2, &[0, 0]),
            "greeting is malformed",
        ),
        (
            |visitor| say(visitor, GREETING + 20, &[0; 4]),
            "greeting is malformed",
        ),
        (
            |visitor| say(visitor, wire::NUMBER, &[255; 4]),
            "lies outside it",
        ),
        (
            |visitor| say(visitor, wire::NUMBER, &[0, 0, 16]),
            "lies outside it",
        ),
        (
            |visitor| {
                visitor.message.pop();
                visitor.speak();
            },
            "a short message",
        ),
        (
            |visitor| {
                visitor.message = wire::message(wire::READY);
                visitor.speak();
            },
            "broke the handshake",
        ),
    ];
    each_is_refused(victim, &cases);
}

fn pass(visitor: &Visitor, file: impl AsFd) {
    assert!(wire::send(
        &visitor.doorbell,
        &visitor.message,
        &[file.as_fd()]
    ));
}

fn pass_sealed(visitor: &Visitor, memory: Memory) {
    memory.seal();
    pass(visitor, &memory.file);
}

fn with_word(visitor: &mut Visitor, offset: usize, value: u64) {
    visitor.ours.set(offset, value);
    visitor.speak();
}

fn bad_memory_is_refused(victim: &mut Victim) {
    let cases: [(Spoil, _); _] = [
        (
            |visitor| pass(visitor, &own_arena(ARENA_BYTES).file),
            "not sealed",
        ),
        (
            |visitor| pass_sealed(visitor, Memory::unsealed(8)),
            "size is out of range",
        ),
        (
            |visitor| pass_sealed(visitor, Memory::unsealed(1 << 40)),
            "size is out of range",
        ),
        (
            |visitor| pass_sealed(visitor, Memory::unsealed(4096)),
            "not a protection domain",
        ),
        (
            |visitor| with_word(visitor, INBOX + memory::SHAPE, 14 << 32),
            "impossible size",
        ),
        (
            |visitor| with_word(visitor, INBOX + memory::SHAPE, u64::MAX),
            "impossible size",
        ),
        (
            |visitor| pass(visitor, File::open("/dev/zero").unwrap()),
            "not memory",
        ),
        (
            |visitor| pass(visitor, std::io::pipe().unwrap().0),
            "not memory",
        ),
        (
            |visitor| _ = wire::send(&visitor.doorbell, &visitor.message, &[]),
            "needs memory",
        ),
        (
            |visitor| {
                _ = wire::send(
                    &visitor.doorbell,
                    &visitor.message,
                    &[visitor.ours.file.as_fd(); 2],
                )
            },
            "surplus descriptors",
        ),
        (
            |visitor| {
                _ = wire::send(
                    &visitor.doorbell,
                    &visitor.message,
                    &[visitor.ours.file.as_fd(); 253],
                )
            },
            "surplus descriptors",
        ),
        (
            |visitor| {
                let file =
                    memfd_create("rogue", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
                ftruncate(&file, ARENA_BYTES as u64).unwrap();
                fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::WRITE).unwrap();
                pass(visitor, file);
            },
            "mmap",
        ),
    ];
    each_is_refused(victim, &cases);
}

fn an_outsize_ring_is_refused(victim: &mut Victim) {
    let outsize: Spoil = |visitor| pass_sealed(visitor, own_arena(9 << 20));
    each_is_refused(victim, &[(outsize, "size is out of range")]);
}

fn another_version_is_named(victim: &mut Victim) {
    let cases: [(Spoil, _); _] = [
        (
            |visitor| say(visitor, wire::VERSION, &[2]),
            "handshake has version 2, and ours has 1",
        ),
        (
            |visitor| with_word(visitor, 0, memory::IDENTITY + 1),
            "layout has version 3, and ours has 2",
        ),
        (
            |visitor| say(visitor, GREETING + 4, &[7]),
            "version 1.7 of the protocol",
        ),
    ];
    each_is_refused(victim, &cases);
}

fn a_caller_cannot_pass_for_another_host(victim: &mut Victim) {
    fn claim(visitor: &mut Visitor, offset: usize, address: &str) {
        wire::put_address(&mut visitor.message, offset, address.parse().unwrap());
        visitor.speak();
    }
    const REASON: &str = "addresses that are not this host's";
    let cases: [(Spoil, _); _] = [
        (
            |visitor| claim(visitor, wire::SOURCE, "192.0.2.1:999"),
            REASON,
        ),
        (
            |visitor| claim(visitor, wire::SOURCE, "[2001:db8::1]:999"),
            REASON,
        ),
        (
            |visitor| claim(visitor, wire::DESTINATION, "127.0.0.1:1"),
            REASON,
        ),
    ];
    each_is_refused(victim, &cases);
}

fn a_peer_that_stops_at_any_step_holds_up_nothing(victim: &mut Victim) {
    for &role in victim.roles() {
        let mut silent = victim.visit(role);
        let mut unready = victim.visit(role);
        unready.speak();
        unready.hear();
        let mut linked = victim.visit(role).link();
        let mut offered = victim.visit(role).link();
        offered.await_window();
        for tcp in [
            &mut silent.tcp,
            &mut unready.tcp,
            &mut linked.tcp,
            &mut offered.tcp,
        ] {
            tcp.iter_mut().for_each(|tcp| tcp.chat(1000));
        }
        victim.assert_well();
        victim.upgraded_rogue();
    }
    victim.assert_recovers();
}

/// The socket's last `close` waits for an hour, or until the returned peer is dropped.
fn lingering_socket() -> (OwnedFd, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 1 << 16]).is_ok() {}
    set_socket_linger(&socket, Some(Duration::from_secs(3600))).unwrap();
    (socket.into(), listener.accept().unwrap().0)
}

fn a_descriptor_that_is_slow_to_close_holds_up_nothing(victim: &mut Victim) {
    // In place of its memory, behind a message that is refused, and on the doorbell.
    for step in 0..3 {
        let (visitor, (socket, far_end)) = (victim.visit(Role::Caller), lingering_socket());
        let (message, mut rogue) = (visitor.message.clone(), None);
        let (doorbell, mut tcp) = if step < 2 {
            (visitor.doorbell, visitor.tcp)
        } else {
            let linked = rogue.insert(visitor.link().upgrade());
            (linked.doorbell.try_clone().unwrap(), linked.tcp.take())
        };
        // The server must be the last to hold it.
        victim.server.while_stopped(|| {
            if step == 1 {
                assert!(wire::send(&doorbell, &[0; wire::MESSAGE_BYTES], &[]));
            }
            assert!(wire::send(&doorbell, &message, &[socket.as_fd()]));
            drop(socket);
        });
        let has_hung_up = || wire::receive(&doorbell).filter(|(bytes, _)| bytes.is_empty());
        match &mut tcp {
            Some(tcp) if step < 2 => tcp.chat_until("it hangs up", has_hung_up),
            _ => eventually("it hangs up", has_hung_up),
        };
        tcp.iter_mut().for_each(|tcp| tcp.chat(100));
        victim.assert_well();
        drop((victim.upgraded_rogue(), tcp, doorbell, rogue, far_end));
        victim.assert_recovers();
    }
}

fn descriptors_that_are_slow_to_close_do_not_pile_up(victim: &mut Victim) {
    let (at_rest, mut held) = (victim.server.holdings().descriptors, Vec::new());
    // The listener's queue holds that many. A second stop would cut the lingering short.
    victim.server.assert_rests();
    let call = || held.extend((0..17).map(|_| call_with_a_lingering_socket(victim)));
    victim.server.while_stopped(call);
    victim.server.assert_says("closing earlier callers");
    victim.bystander.echo(BYSTANDERS_SECRET);
    assert!(victim.server.holdings().descriptors <= at_rest + 16);
    assert!(victim.server.process_info().status("Threads:") <= 2 + 17);
    drop(held);
    victim.assert_recovers();
    victim.upgraded_rogue();
}

fn call_with_a_lingering_socket(victim: &Victim) -> (Visitor, TcpStream) {
    let (visitor, (socket, far_end)) = (victim.visit(Role::Caller), lingering_socket());
    assert!(wire::send(
        &visitor.doorbell,
        &visitor.message,
        &[socket.as_fd()]
    ));
    (visitor, far_end)
}
