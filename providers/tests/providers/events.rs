//! What happens to a device outside any request.

use std::process::Command;

use rsocket_providers::{Any, ProviderKind};
use rsocket_verbs::{
    Access, Capacities, CompletionQueue, Device, DeviceEvent, Gid, Operation, QueuePair, Sharing,
    State,
};

use crate::conformance::fixture::{Side, join};
use crate::support::{connect, setting, shared_device, transfer, wait_for};

#[track_caller]
fn wait_for_event(device: &Device<Any>, wanted: DeviceEvent) {
    wait_for("the event", || {
        device
            .next_event()
            .unwrap()
            .filter(|&event| event == wanted)
    });
}

fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a command when dropped, so that a failing test leaves the host as it was.
struct Restore(String);

impl Drop for Restore {
    fn drop(&mut self) {
        let status = command(&self.0).status().unwrap();
        assert!(status.success() || std::thread::panicking(), "{}", self.0);
    }
}

pub fn an_overflowing_queue_gives_an_event(kind: ProviderKind) {
    let device = shared_device(kind);
    let [mut a, mut b] = [(); 2].map(|()| Side::new(&device, Sharing::Shared));
    let tiny = CompletionQueue::new(&device, 1).unwrap();
    a.pair = QueuePair::new(&a.domain, &tiny, &tiny, Capacities::default()).unwrap();
    join(&mut a.pair, &mut b.pair, Access::all());
    let (to, immediate) = (b.region.remote_address(), None);
    // Drivers round a capacity up.
    (0..64).for_each(|id| a.post(id, Operation::Write { to, immediate }, 0, 1));
    wait_for_event(&device, DeviceEvent::QueueFailed);
    // Dropping the queue now would hang if that event had not been acknowledged.
}

pub fn disruptive_a_new_address_on_soft_roce_gives_an_event(kind: ProviderKind) {
    let (device, netdev) = (shared_device(kind), setting("TEST_NETDEV"));
    let address = std::net::Ipv4Addr::new(198, 51, 100, 9);
    let gid = Some(Gid(address.to_ipv6_mapped().octets()));
    let is_listed = || device.query_port(1).unwrap().gids.contains(&gid);
    wait_for("a table without the address", || {
        (!is_listed()).then_some(())
    });

    let change = |verb| format!("ip address {verb} {address}/32 dev {netdev}");
    assert!(command(&change("add")).status().unwrap().success());
    let _restore = Restore(change("del"));
    wait_for_event(&device, DeviceEvent::PortChanged { port: 1 });
    assert!(is_listed());
}

pub fn disruptive_removing_soft_roce_gives_an_event_and_waits_for_us(kind: ProviderKind) {
    let (name, netdev) = (setting("TEST_DEVICE"), setting("TEST_NETDEV"));
    {
        let _restore = Restore(format!("rdma link add {name} type rxe netdev {netdev}"));
        let device = shared_device(kind);
        let (a, b) = connect(&device, &device);
        let mut removal = command(&format!("rdma link delete {name}"))
            .spawn()
            .unwrap();
        wait_for_event(&device, DeviceEvent::Lost);
        assert!(device.is_lost());
        assert_eq!(a.pair.state(), State::Error);
        assert_eq!(device.next_event().unwrap(), None);
        assert_eq!(removal.try_wait().unwrap(), None);
        drop((a, b, device));
        assert!(wait_for("the removal's end", || removal.try_wait().unwrap()).success());
    }
    let device = shared_device(kind);
    let (mut a, mut b) = connect(&device, &device);
    transfer(&mut a, &mut b, b"back again");
}
