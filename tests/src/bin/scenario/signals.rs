//! Signals that interrupt socket calls, and handlers that make them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use libc::*;
use rsocket_tests::sys::process::thread_id;
use rsocket_tests::sys::signal::{self, Handler, send_to_thread};
use rsocket_tests::sys::{Errno, Fd, WaitCall};
use rsocket_tests::{TIMEOUT, wait_until};

use crate::connection::Steps;
use crate::lane::{Lane, before_and_after_upgrade, upgraded_pair};
use crate::sleeper::{Block, wait_until_asleep, while_asleep};
use crate::transcript::{fails, text};

static COUNTED: AtomicUsize = AtomicUsize::new(0);

/// Where `send_from_handler` sends. Set before the handler is installed.
static HANDLERS_SOCKET: OnceLock<Fd> = OnceLock::new();

pub extern "C" fn count_signal(_: c_int) {
    COUNTED.fetch_add(1, Ordering::SeqCst);
}

pub fn signals_counted() -> usize {
    COUNTED.load(Ordering::SeqCst)
}

extern "C" fn send_from_handler(signal: c_int) {
    let errno = Errno::current();
    HANDLERS_SOCKET
        .get()
        .expect("the handler's socket")
        .put("!");
    errno.make_current();
    count_signal(signal);
}

/// Returns once the handler has run.
pub fn interrupt(thread: pid_t) {
    let before = signals_counted();
    send_to_thread(thread, SIGUSR1);
    wait_until("the handler runs", || signals_counted() > before);
}

#[scenario(native, c_api, nic_sample)]
fn a_handler_interrupts_recv() {
    signal::sigaction(SIGUSR1, count_signal, 0);
    before_and_after_upgrade(|client, server| {
        let recv_all = || server.recv_text(8, MSG_WAITALL);
        expect!(while_asleep(recv_all, interrupt), fails(EINTR));
        client.deliver(server, "part");
        expect!(while_asleep(recv_all, interrupt), text("part"));
    });
}

#[scenario(native, c_api)]
fn sa_restart_resumes_recv_unless_it_has_a_timeout() {
    signal::sigaction(SIGUSR1, count_signal, SA_RESTART);
    before_and_after_upgrade(|client, server| {
        let interrupt_then_send = |thread| {
            interrupt(thread);
            wait_until_asleep(thread);
            client.put("resumed");
        };
        expect!(
            while_asleep(|| server.recv_text(8, 0), interrupt_then_send),
            text("resumed")
        );
        server.set_timeout(SO_RCVTIMEO, TIMEOUT);
        expect!(
            while_asleep(|| server.recv_text(8, 0), interrupt),
            fails(EINTR)
        );
    });
}

#[scenario(native, c_api)]
fn sa_restart_never_resumes_a_readiness_wait() {
    signal::sigaction(SIGUSR1, count_signal, SA_RESTART);
    before_and_after_upgrade(|_, server| {
        for call in WaitCall::ALL {
            expect!(
                while_asleep(|| Block::In(call).until_input(server), interrupt),
                fails(EINTR)
            );
        }
    });
}

#[scenario(native, c_api)]
fn an_ignored_signal_interrupts_nothing() {
    before_and_after_upgrade(|client, server| {
        for block in Block::EACH_KIND {
            let signal_then_send = |thread| {
                send_to_thread(thread, SIGWINCH);
                wait_until_asleep(thread);
                client.put("!");
            };
            expect!(
                while_asleep(|| block.until_input(server), signal_then_send),
                Ok(EPOLLIN)
            );
            server.take("!");
        }
    });
}

/// An upgraded connection whose client end sends a byte on each `SIGUSR1`.
fn pair_with_sending_handler() -> (&'static Fd, Fd) {
    let (client, server) = upgraded_pair();
    let client = HANDLERS_SOCKET.get_or_init(|| client);
    signal::sigaction(SIGUSR1, send_from_handler, SA_RESTART);
    (client, server)
}

#[scenario(native)]
fn a_handler_sends_on_the_socket_whose_recv_it_interrupted() {
    let (client, server) = pair_with_sending_handler();
    let answer_the_handler = |thread| {
        interrupt(thread);
        server.take("!");
        server.put("answer");
    };
    expect!(
        while_asleep(|| client.recv_text(8, 0), answer_the_handler),
        text("answer")
    );
    Lane::Ring.prove(client, &server);
}

#[scenario(native)]
fn a_handler_sends_on_the_socket_whose_send_it_interrupted() {
    const SIGNALS: usize = 200;
    let ((client, server), sender) = (pair_with_sending_handler(), thread_id());
    let (mut sent, mut received) = (0, String::new());
    thread::scope(|scope| {
        let signaller = scope.spawn(|| (0..SIGNALS).for_each(|_| interrupt(sender)));
        while !signaller.is_finished() {
            client.put(".");
            sent += 1;
            received += &server.recv_text(SIGNALS, 0).expect("recv");
        }
    });
    expect!(client.shutdown(SHUT_WR), Ok(()));
    received += &server.recv_text(1 << 20, MSG_WAITALL).expect("recv");
    expect!(received.matches('!').count(), SIGNALS);
    assert_eq!(received.matches('.').count(), sent);
}

#[scenario(native)]
fn the_program_sees_its_own_handlers() {
    let _bystanders = upgraded_pair();
    let [counting, sending] = [count_signal as Handler, send_from_handler];
    let address = |handler: Handler| handler as sighandler_t;
    expect!(signal::sigaction(SIGUSR1, sending, SA_NODEFER), SIG_DFL);
    assert_eq!(signal::installed(SIGUSR1).0, address(sending));
    observe!(signal::installed(SIGUSR1).1);
    assert_eq!(signal::signal(SIGUSR1, counting), address(sending));
    observe!(signal::installed(SIGUSR1).1);
    assert_eq!(
        signal::sigaction(SIGUSR1, counting, SA_RESETHAND),
        address(counting)
    );
    interrupt(thread_id());
    expect!(signal::installed(SIGUSR1).0, SIG_DFL);
}
