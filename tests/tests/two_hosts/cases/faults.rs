//! Loss changes no byte, and a broken connection gives an error: never a hang or an end of file.

use crate::host::Host;
use crate::library::Provider;
use crate::link::{Device, Loss};
use crate::peer::{ENDLESS, MIB, Pair, Peer};
use crate::program::TIME_LIMIT;
use std::time::{Duration, Instant};

/// Kernel TCP would take a quarter of an hour to give up on a dead link, and a reader for ever.
const BOUND: Duration = Duration::from_secs(40);

type Connect = fn(Provider) -> Pair;

cases! {
    a_killed_peer_when_upgraded [ibverbs, rxe_full_run] |provider| killed_peer(provider, Pair::upgraded);
    a_killed_peer_when_native [ibverbs_full_run, rxe_full_run] |provider| killed_peer(provider, Pair::native);
}

mod disruptive_on_soft_roce {
    use super::*;

    cases! {
        // The writer may spill while the device waits to retransmit, but must come back.
        loss_when_upgraded [ibverbs_full_run, rxe_full_run] |provider| under_loss(provider, Pair::upgraded, Pair::upgrade);
        loss_when_native [ibverbs_full_run, rxe_full_run] |provider| under_loss(provider, Pair::native, |_, _| ());
        a_cut_link_when_upgraded [ibverbs_full_run, rxe_full_run] |provider| cut_link(provider, Pair::upgraded);
        a_cut_link_when_native [ibverbs_full_run, rxe_full_run] |provider| cut_link(provider, Pair::native);
        // Deleting a device that is in use can crash Soft-RoCE's kernel, so the default run does not.
        a_deleted_device_when_upgraded [ibverbs_full_run, rxe_full_run] |provider| deleted_device(provider, Pair::upgraded);
        a_deleted_device_when_native [ibverbs_full_run, rxe_full_run] |provider| deleted_device(provider, Pair::native);
    }
}

/// Goes on until enough packets have been lost to mean something.
fn under_loss(provider: Provider, connect: Connect, after_each_round: fn(&mut Pair, Provider)) {
    let loss = Loss::none_yet();
    let mut pair = connect(provider);
    loss.set_percent(1);
    let enough = (0..20).any(|_| {
        pair.chat();
        pair.exchange(MIB);
        after_each_round(&mut pair, provider);
        loss.packets_lost() >= 15
    });
    assert!(enough, "too few packets were lost");
    pair.close();
}

/// Connections with each end in one of the states in which a fault can find it.
struct Scene {
    /// The server writes and the client reads.
    download: Pair,
    /// The client writes and the server reads.
    upload: Pair,
    /// The client waits for the rest of a stream. The server is in no call.
    waiting_to_read: Pair,
    /// The client waits for room. The server is in no call.
    waiting_to_write: Pair,
}

impl Scene {
    fn set(provider: Provider, connect: Connect) -> Self {
        let [
            mut download,
            mut upload,
            mut waiting_to_read,
            mut waiting_to_write,
        ] = [provider; 4].map(connect);
        // An idle connection with a large ring soon goes back to TCP, so this one keeps its small one.
        waiting_to_read.server.run("send 1000");
        keep_on(&mut waiting_to_read.client, "receive 1000", "receive");
        for (writer, reader) in [
            (&mut download.server, &mut download.client),
            (&mut upload.client, &mut upload.server),
        ] {
            writer.begin(&format!("send {ENDLESS}"));
            keep_on(reader, "receive 500000", "receive");
        }
        keep_on(&mut waiting_to_write.client, "fill", "send");
        let mut scene = Self {
            download,
            upload,
            waiting_to_read,
            waiting_to_write,
        };
        // Otherwise the errors after the fault would prove nothing.
        for pair in scene.pairs() {
            for end in [&mut pair.client, &mut pair.server] {
                assert_eq!(end.program.count("> failed"), 0, "failed before the fault");
            }
        }
        scene
    }

    fn pairs(&mut self) -> [&mut Pair; 4] {
        [
            &mut self.download,
            &mut self.upload,
            &mut self.waiting_to_read,
            &mut self.waiting_to_write,
        ]
    }

    fn assert_clients_fail(&mut self, fault: Instant) {
        assert_fails(
            &mut self.download.client,
            "a busy reader",
            READ_ERRORS,
            fault,
        );
        assert_fails(
            &mut self.upload.client,
            "a busy writer",
            WRITE_ERRORS,
            fault,
        );
        assert_fails(
            &mut self.waiting_to_read.client,
            "a waiting reader",
            READ_ERRORS,
            fault,
        );
        assert_fails(
            &mut self.waiting_to_write.client,
            "a waiting writer",
            WRITE_ERRORS,
            fault,
        );
        for pair in self.pairs() {
            pair.client.run("close");
            pair.client.exit();
        }
    }

    fn assert_servers_fail(&mut self, fault: Instant) {
        assert_fails(
            &mut self.download.server,
            "a busy writer",
            WRITE_ERRORS,
            fault,
        );
        assert_fails(&mut self.upload.server, "a busy reader", READ_ERRORS, fault);
        let late = Instant::now();
        self.waiting_to_read
            .server
            .begin(&format!("send {ENDLESS}"));
        self.waiting_to_write
            .server
            .begin(&format!("receive {ENDLESS}"));
        assert_fails(
            &mut self.waiting_to_read.server,
            "a late writer",
            WRITE_ERRORS,
            late,
        );
        assert_fails(
            &mut self.waiting_to_write.server,
            "a late reader",
            READ_ERRORS,
            late,
        );
        for pair in self.pairs() {
            pair.server.run("close");
            pair.server.exit();
        }
    }
}

/// Returns once `first` is done, leaving the peer in an endless `step`.
fn keep_on(peer: &mut Peer, first: &str, step: &str) {
    peer.begin(&format!("{first} say under-way {step} {ENDLESS}"));
    peer.program.next_line("under-way", TIME_LIMIT);
}

const READ_ERRORS: &[&str] = &["ECONNRESET"];
const WRITE_ERRORS: &[&str] = &["ECONNRESET", "EPIPE"];

#[track_caller]
fn assert_fails(peer: &mut Peer, who: &str, errors: &[&str], fault: Instant) {
    println!("waiting for {who}, {:.1?} after the fault", fault.elapsed());
    let outcome = peer.outcome(BOUND.saturating_sub(fault.elapsed()));
    let cause = outcome.expect_err("an endless step cannot end");
    assert!(
        errors.contains(&cause.as_str()),
        "{who} got {cause}, not one of {errors:?}"
    );
}

fn killed_peer(provider: Provider, connect: Connect) {
    let mut scene = Scene::set(provider, connect);
    for pair in scene.pairs() {
        pair.server.program.signal(libc::SIGKILL);
    }
    scene.assert_clients_fail(Instant::now());
}

fn cut_link(provider: Provider, connect: Connect) {
    let loss = Loss::none_yet();
    let mut scene = Scene::set(provider, connect);
    loss.set_percent(100);
    let fault = Instant::now();
    scene.assert_clients_fail(fault);
    scene.assert_servers_fail(fault);
}

/// Two of the servers are in no call, and must let the device go all the same.
fn deleted_device(provider: Provider, connect: Connect) {
    let mut device = Device::on(Host::Far);
    let mut scene = Scene::set(provider, connect);
    let fault = Instant::now();
    device.start_deleting();
    device.finish_deleting();
    println!("the deletion took {:.1?}", fault.elapsed());
    assert!(
        fault.elapsed() < BOUND,
        "the deletion took {:?}",
        fault.elapsed()
    );
    scene.assert_clients_fail(fault);
    scene.assert_servers_fail(fault);
}
