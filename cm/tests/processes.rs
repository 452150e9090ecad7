//! Peers in other processes, and copies of ids in forked children, on every back end.
//!
//! These tests have a binary of their own. A new process holds copies of all its parent's fds until
//! its `exec`, which would keep another test's port in use after that test has freed it.
#![allow(unsafe_code)]

#[macro_use]
#[allow(dead_code, reason = "these tests use only a part")]
#[path = "cm/support.rs"]
mod support;

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};

use rsocket_cm::{Error, Event, Rejection};
use rsocket_verbs::CompletionKind;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::support::{End, Fixture, SEND, TIMEOUT, expect_nothing, join, rejection, request};

on_every_provider!(
    a_message_from_another_process_arrives_and_its_death_disconnects,
    a_child_that_drops_its_copies_disturbs_nothing,
    a_child_that_keeps_its_copies_does_not_keep_the_ids_alive,
);

/// Tells a process that a test has started what its part is.
const PART: &str = "CM_TEST_PART";

/// Runs the current test again, in a process of its own.
fn this_test(part: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact"]);
    command.arg(std::thread::current().name().unwrap());
    command.env(PART, part);
    command
}

/// Runs `test` in a new process: a fork beside other tests would copy their descriptors and locks.
fn in_own_process(test: impl FnOnce()) {
    if std::env::var_os(PART).is_some() {
        return test();
    }
    let output = this_test("in_own_process").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

/// A forked child that has done its work, and stays until it is dropped.
struct Child(Pid, UnixStream);

impl Child {
    fn fork(work: impl FnOnce()) -> Self {
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(TIMEOUT).unwrap();
        theirs.set_read_timeout(TIMEOUT).unwrap();
        // SAFETY: the only other thread waits for this test, and the child leaves by `_exit`.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let has_passed = catch_unwind(AssertUnwindSafe(work)).is_ok();
            let _ = theirs.write(&[has_passed.into()]);
            let _ = theirs.read(&mut [0]);
            // SAFETY: it has no preconditions.
            unsafe { libc::_exit(0) }
        };
        let mut has_passed = [0];
        ours.read_exact(&mut has_passed).unwrap();
        let child = Self(child, ours);
        assert_eq!(has_passed, [1], "the child panicked");
        child
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.1.write(&[0]);
        let _ = waitpid(Some(self.0), WaitOptions::empty());
    }
}

fn a_message_from_another_process_arrives_and_its_death_disconnects(fixture: Fixture) {
    if let Ok(address) = std::env::var(PART) {
        let mut client = fixture.call(address.parse::<SocketAddr>().unwrap(), &[]);
        client.establish();
        client.side.fill(8192, &std::process::id().to_le_bytes());
        client.side.post(3, SEND, 8192, 4);
        return drop(client.id.wait(TIMEOUT));
    }
    let (mut listener, address) = fixture.listener();
    let mut command = this_test(&address.to_string());
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let mut server = End::accept(request(&mut listener).0, &[]);
    expect!(server.id, Event::Established);
    assert!(matches!(
        server.side.completion().outcome,
        Ok(CompletionKind::Received { bytes: 4, .. })
    ));
    child.kill().unwrap();
    child.wait().unwrap();
    expect!(server.id, Event::Disconnected);
    assert_eq!(server.side.bytes(0, 4), child.id().to_le_bytes());
}

fn a_child_that_drops_its_copies_disturbs_nothing(fixture: Fixture) {
    in_own_process(|| {
        let (mut listener, address) = fixture.listener();
        let (mut client, mut server) = join(fixture.call(address, &[]), &mut listener);
        let waiting = fixture.call(address, &[]);
        drop(Child::fork(|| {
            if !fixture.is_local() {
                for id in [&mut listener, &mut server.id] {
                    expect!(*id, Event::Failed(Error::Disowned));
                    assert!(id.next_event().is_none() && id.interests().is_empty());
                }
            }
            for id in [&mut listener, &mut client.id, &mut server.id] {
                drop(std::mem::take(id));
            }
        }));
        expect_nothing(&mut client.id);
        expect_nothing(&mut server.id);
        client.reaches(&mut server);
        let (mut client, mut server) = join(waiting, &mut listener);
        server.reaches(&mut client);
    });
}

fn a_child_that_keeps_its_copies_does_not_keep_the_ids_alive(fixture: Fixture) {
    in_own_process(|| {
        let (mut listener, address) = fixture.listener();
        let (client, mut server) = join(fixture.call(address, &[]), &mut listener);
        let mut waiting = fixture.call(address, &[]);
        let _child = Child::fork(|| ());
        drop((client.id, listener));
        expect!(server.id, Event::Disconnected);
        expect!(waiting.id, Event::Rejected { .. });
        let (reason, _) = rejection(&mut fixture.call(address, &[]).id);
        assert_eq!(reason, Rejection::NobodyListens);
    });
}
