//! Calls that a signal's handler interrupts.
#![allow(unsafe_code)]

use std::io::ErrorKind::Interrupted;
use std::io::{Read, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use super::support::{listen, pair};
use super::{TcpStream, cases};
use crate::harness::process::{blocked, is_asleep, this_thread};
use crate::harness::{eventually, kind, pattern, until};

static HANDLED: AtomicUsize = AtomicUsize::new(0);
static TARGET: AtomicI32 = AtomicI32::new(0);

fn handle(signal: i32, flags: i32) {
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, SeqCst);
    }
    // SAFETY: zeros are a valid action, and the handler only counts.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (count as *const () as usize, flags);
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

fn as_target<T>(call: impl FnOnce() -> T) -> impl FnOnce() -> T {
    || {
        TARGET.store(this_thread(), SeqCst);
        call()
    }
}

/// Signals the target as it sleeps, so many times or until it has returned.
fn interrupt<T>(call: &ScopedJoinHandle<'_, T>, times: usize) {
    for _ in (0..times).take_while(|_| !call.is_finished()) {
        let (before, target) = (HANDLED.load(SeqCst), TARGET.load(SeqCst));
        until(|| is_asleep(target));
        // SAFETY: it only sends a signal, which has a handler, to a thread of this process.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), target, libc::SIGUSR1) };
        until(|| HANDLED.load(SeqCst) > before || call.is_finished());
    }
}

fn a_read_is_interrupted_unless_it_is_restarted_and_has_no_time_out() {
    let long = Some(Duration::from_secs(1000));
    let (mut client, server) = pair();
    for (flags, timeout) in [
        (0, None),
        (libc::SA_RESTART, long),
        (libc::SA_RESTART, None),
    ] {
        handle(libc::SIGUSR1, flags);
        server.set_read_timeout(timeout).unwrap();
        thread::scope(|scope| {
            let reader = blocked(scope, as_target(|| (&server).read(&mut [0; 2])));
            if flags == 0 || timeout.is_some() {
                interrupt(&reader, usize::MAX);
                assert_eq!(kind(reader.join().unwrap()), Interrupted);
            } else {
                interrupt(&reader, 3);
                client.write_all(b"!").unwrap();
                assert_eq!(reader.join().unwrap().unwrap(), 1);
            }
        });
    }
}

fn an_interrupted_write_counts_what_it_sent() {
    for flags in [0, libc::SA_RESTART] {
        handle(libc::SIGUSR1, flags);
        let ((mut client, server), bytes) = (pair(), pattern::bytes(0, 32 << 20));
        thread::scope(|scope| {
            let writer = blocked(scope, as_target(move || client.write(&bytes).unwrap()));
            server.peek(&mut [0]).unwrap();
            interrupt(&writer, usize::MAX);
            assert_eq!(pattern::receive(&server), writer.join().unwrap());
        });
    }
}

fn an_accept_goes_on() {
    handle(libc::SIGUSR1, 0);
    let (listener, address) = listen();
    thread::scope(|scope| {
        let acceptor = blocked(scope, as_target(|| listener.accept().unwrap().1));
        interrupt(&acceptor, 3);
        let client = TcpStream::connect(address).unwrap();
        assert_eq!(acceptor.join().unwrap(), client.local_addr().unwrap());
    });
}

fn a_broken_pipe_raises_no_signal() {
    handle(libc::SIGPIPE, 0);
    let (mut client, _) = pair();
    eventually(|| client.write(b"!").err());
    assert_eq!(kind(client.write(b"!")), std::io::ErrorKind::BrokenPipe);
    assert_eq!(HANDLED.load(SeqCst), 0);
}

cases! {
    always: [],
    others: [
        a_read_is_interrupted_unless_it_is_restarted_and_has_no_time_out,
        an_interrupted_write_counts_what_it_sent,
        an_accept_goes_on,
        a_broken_pipe_raises_no_signal,
    ],
}
