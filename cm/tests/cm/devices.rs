//! What only the kernel back end does, and the choice between the two.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rsocket_cm::{Error, Event, Id, Rejection, Setting};
use rsocket_providers::ProviderKind::{Rxe, Shm};
use rsocket_providers::{ProviderKind, Selection};

use crate::support::{
    End, Fixture, SHM, TIMEOUT, call, connect, expect_nothing, failure, join, listen, rejection,
    request, resolve, route, variable,
};

const ANY: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

on_every_device_provider!(
    the_type_of_service_is_the_paths_traffic_class,
    a_given_path_replaces_the_route,
    a_peers_disconnection_is_answered_when_it_is_heard,
    a_link_local_address_keeps_its_scope,
    an_address_that_nobody_has_times_out,
    one_listener_takes_callers_of_both_back_ends,
    a_port_in_use_on_either_back_end_is_refused,
    an_id_bound_on_both_keeps_the_port_that_it_needs,
    loopback_never_reaches_a_device,
    a_request_on_an_unusable_device_is_turned_away,
    a_user_cannot_be_required_of_a_peer_on_a_device,
    new_credentials_fail_an_id_once,
    disruptive_another_host_stays_foreign_where_any_address_can_be_bound,
    disruptive_removing_the_device_ends_all_but_a_wildcard,
);

fn using(kinds: [ProviderKind; 2]) -> Id {
    Id::with_providers(Selection::named(kinds))
}

fn the_type_of_service_is_the_paths_traffic_class(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let before = resolve(fixture.id(&[Setting::TypeOfService(96)]), address);
    let mut after = resolve(fixture.id(&[]), address);
    after.set(Setting::TypeOfService(32)).unwrap();
    for (id, class) in [(before, 96), (after, 32)] {
        assert_eq!(id.path().unwrap(), None);
        let (mut client, mut server) = join(connect(route(id), &[]), &mut listener);
        for end in [&client, &server] {
            assert_eq!(end.id.path().unwrap().unwrap().traffic_class, class);
        }
        client.reaches(&mut server);
    }
}

fn a_given_path_replaces_the_route(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let resolved = route(resolve(fixture.id(&[]), address));
    assert_eq!(
        resolved.device().unwrap().attributes().name,
        variable("TEST_DEVICE")
    );
    let mut path = resolved.path().unwrap().unwrap();
    assert!(path.mtu > 512 && path.traffic_class != 64, "{path:?}");
    (path.mtu, path.traffic_class, path.flow_label) = (512, 64, 0xabcde);

    let mut id = resolve(fixture.id(&[]), address);
    id.set(Setting::Path(path)).unwrap();
    expect!(id, Event::RouteResolved);
    assert_eq!(id.path().unwrap(), Some(path));
    let (mut client, mut server) = join(connect(id, &[]), &mut listener);
    let theirs = server.id.path().unwrap().unwrap();
    assert_eq!(
        (theirs.mtu, theirs.traffic_class, theirs.flow_label),
        (512, 64, 0xabcde)
    );
    client.reaches(&mut server);
    server.reaches(&mut client);
}

/// How many answers to a disconnection the device's ports have received.
fn answers_received() -> u64 {
    let ports = format!("/sys/class/infiniband/{}/ports", variable("TEST_DEVICE"));
    let counts = std::fs::read_dir(ports).unwrap().map(|port| {
        let count = std::fs::read_to_string(port.unwrap().path().join("cm_rx_msgs/drep"));
        count.unwrap().trim().parse::<u64>().unwrap()
    });
    counts.sum()
}

fn a_peers_disconnection_is_answered_when_it_is_heard(fixture: Fixture) {
    let (mut client, mut server) = fixture.connected();
    let (before, start) = (answers_received(), Instant::now());
    client.disconnect();
    expect!(client.id, Event::Disconnected);
    expect!(server.id, Event::Disconnected);
    while answers_received() == before {
        assert!(Some(start.elapsed()) < TIMEOUT, "no answer came");
        std::thread::sleep(Duration::from_millis(5));
    }
    expect_nothing(&mut client.id);
}

/// The link-local address of the interface that has the test's IPv6 address.
fn link_local(fixture: Fixture) -> SocketAddrV6 {
    let table = std::fs::read_to_string("/proc/net/if_inet6").unwrap();
    let mut rows = table.lines().map(|line| {
        let mut numbers = line.split(' ').map(|word| u128::from_str_radix(word, 16));
        let mut next = || numbers.next().unwrap().unwrap();
        (Ipv6Addr::from_bits(next()), next() as u32)
    });
    let (_, interface) = rows.clone().find(|row| fixture.ipv6() == row.0).unwrap();
    let found = rows.find(|row| row.1 == interface && row.0.is_unicast_link_local());
    SocketAddrV6::new(found.unwrap().0, 0, 0, interface)
}

fn a_link_local_address_keeps_its_scope(fixture: Fixture) {
    let mut to = link_local(fixture);
    for fixture in [fixture, SHM] {
        let mut listener = fixture.id(&[]);
        to.set_port(0);
        listener.bind(SocketAddr::V6(to)).unwrap();
        listener.listen(1).unwrap();
        to.set_port(listener.local_address().unwrap().port());
        let (mut client, mut server) = join(fixture.call(SocketAddr::V6(to), &[]), &mut listener);
        assert_eq!(server.id.local_address(), Some(to.into()));
        assert_eq!(client.id.peer_address(), Some(to.into()));
        assert_eq!(server.id.peer_address(), client.id.local_address());
        client.reaches(&mut server);
    }

    to.set_scope_id(0);
    let mut id = fixture.id(&[]);
    id.resolve_address(SocketAddr::V6(to)).unwrap();
    assert!(failure(&mut id).to_string().contains("needs a scope"));
}

/// On a network reserved for documentation, as the lab's is, one can be assumed. Elsewhere it
/// could be somebody's, and has to be named.
fn vacant_address(fixture: Fixture) -> IpAddr {
    match fixture.ipv4() {
        IpAddr::V4(ours) if ours.is_documentation() => {
            Ipv4Addr::from_bits(ours.to_bits() ^ 0x80).into()
        }
        _ => variable("TEST_VACANT_ADDRESS").parse().unwrap(),
    }
}

fn an_address_that_nobody_has_times_out(fixture: Fixture) {
    let timeout = Duration::from_millis(300);
    let (mut id, start) = (fixture.id(&[Setting::Timeout(timeout)]), Instant::now());
    id.resolve_address(SocketAddr::new(vacant_address(fixture), 7))
        .unwrap();
    let error = failure(&mut id);
    assert_eq!(error.to_string(), "resolving the address timed out");
    // The kernel's own timer runs on a coarser clock.
    assert!((timeout / 2..Duration::from_secs(3)).contains(&start.elapsed()));
}

fn one_listener_takes_callers_of_both_back_ends(fixture: Fixture) {
    for ip in [ANY, fixture.ipv4()] {
        let (mut listener, mut address) = listen(using([Shm, fixture.0]), ip);
        address.set_ip(fixture.ipv4());
        for kinds in [[Shm, fixture.0], [fixture.0, Shm]] {
            let (mut client, mut server) = join(call(using(kinds), address, &[]), &mut listener);
            assert_eq!([client.provider(), server.provider()], [kinds[0].name(); 2]);
            client.reaches(&mut server);
        }
    }
}

fn a_port_in_use_on_either_back_end_is_refused(fixture: Fixture) {
    for (holder, other) in [(fixture, SHM), (SHM, fixture)] {
        let (_holder, address) = listen(holder.id(&[]), fixture.ipv4());
        let mut id = using([Shm, fixture.0]);
        assert!(matches!(id.bind(address), Err(Error::AddressInUse(_))));
        // The failure has left nothing held.
        other.id(&[]).bind(address).unwrap();
    }
}

fn an_id_bound_on_both_keeps_the_port_that_it_needs(fixture: Fixture) {
    let (mut listener, address) = listen(using([Shm, fixture.0]), fixture.ipv4());
    for (needed, spare) in [(fixture, SHM), (SHM, fixture)] {
        let mut id = using([needed.0, spare.0]);
        id.bind(SocketAddr::new(fixture.ipv4(), 0)).unwrap();
        let source = id.local_address().unwrap();
        assert!(spare.id(&[]).bind(source).is_err());
        let (_client, server) = join(call(id, address, &[]), &mut listener);
        assert_eq!(server.id.peer_address(), Some(source));
        assert!(needed.id(&[]).bind(source).is_err());
        spare.id(&[]).bind(source).unwrap();
    }
}

fn loopback_never_reaches_a_device(fixture: Fixture) {
    for ip in [SHM.ipv4(), SHM.ipv6()] {
        let (mut listener, address) = listen(using([fixture.0, Shm]), ip);
        let (client, _server) = join(call(using([fixture.0, Shm]), address, &[]), &mut listener);
        assert_eq!(client.provider(), "shm");
        let mut outsider = fixture.call(SocketAddr::new(fixture.ipv4(), address.port()), &[]);
        assert_eq!(rejection(&mut outsider.id).0, Rejection::NobodyListens);

        let mut id = fixture.id(&[]);
        assert!(matches!(id.bind(address), Err(Error::NoDevice(_))));
        id.resolve_address(address).unwrap();
        expect!(id, Event::Failed(Error::NoDevice(_)));
    }
}

fn a_request_on_an_unusable_device_is_turned_away(fixture: Fixture) {
    let resolved = resolve(fixture.id(&[]), SocketAddr::new(fixture.ipv4(), 7));
    let unfit = match resolved.device().unwrap().attributes().is_software {
        true => Selection::default(),
        false => Selection::named([Shm, Rxe]),
    };
    let (mut listener, address) = listen(Id::with_providers(unfit), fixture.ipv4());
    let mut client = fixture.call(address, &[]);
    expect!(listener, Event::TurnedAway(Error::Unusable(_)));
    assert_eq!(rejection(&mut client.id).0, Rejection::ByPeer);
    join(SHM.call(address, &[]), &mut listener);

    let mut id = Id::with_providers(unfit.without_shm());
    id.resolve_address(address).unwrap();
    expect!(id, Event::Failed(Error::Unusable(_)));
}

fn a_user_cannot_be_required_of_a_peer_on_a_device(fixture: Fixture) {
    let us = [Setting::PeerUser(rustix::process::geteuid().as_raw())];
    let (mut listener, address) = listen(fixture.id(&us), fixture.ipv4());
    let mut client = call(fixture.id(&us), address, b"secret");
    expect!(client.id, Event::Failed(Error::UnknownUser));
    expect_nothing(&mut listener);
    let _stranger = fixture.call(address, &[]);
    expect!(listener, Event::TurnedAway(Error::UnknownUser));
}

fn new_credentials_fail_an_id_once(fixture: Fixture) {
    let (mut listener, address) = fixture.listener();
    let mut client = fixture.call(address, &[]);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // This needs no privilege, and gives only this thread new credentials.
            rustix::thread::set_keep_capabilities(true).unwrap();
            expect!(listener, Event::Failed(Error::Disowned));
        });
    });
    assert!(listener.next_event().is_none() && listener.interests().is_empty());
    expect!(client.id, Event::Rejected { .. });
}

/// Turns on a kernel setting until it is dropped.
struct Switch(String, String);

impl Switch {
    fn on(name: &str) -> Self {
        variable("TEST_NETDEV");
        let path = format!("/proc/sys/net/{name}");
        let before = std::fs::read_to_string(&path).unwrap();
        std::fs::write(&path, "1").unwrap();
        Self(path, before)
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        std::fs::write(&self.0, &self.1).unwrap();
    }
}

fn disruptive_another_host_stays_foreign_where_any_address_can_be_bound(fixture: Fixture) {
    let _switches = ["ipv4/ip_nonlocal_bind", "ipv6/ip_nonlocal_bind"].map(Switch::on);
    let IpAddr::V6(ours) = fixture.ipv6() else {
        panic!("TEST_ADDRESS6 is not IPv6");
    };
    // Shared memory sends nothing to these: it only compares them with this host's addresses.
    let neighbour = Ipv6Addr::from_bits(ours.to_bits() ^ 0x8000_0000);
    for foreign in [vacant_address(fixture), neighbour.into()] {
        let mut id = SHM.id(&[]);
        id.resolve_address(SocketAddr::new(foreign, 7)).unwrap();
        expect!(id, Event::Failed(Error::NoDevice(_)));
    }
    for own in [fixture.ipv4(), fixture.ipv6()] {
        resolve(SHM.id(&[]), SocketAddr::new(own, 7));
    }
}

/// Deletes the test's device, and adds it again when dropped.
struct Removal(Child);

impl Removal {
    fn begin() -> Self {
        variable("TEST_NETDEV");
        let delete = ["link", "delete", &variable("TEST_DEVICE")];
        Self(Command::new("rdma").args(delete).spawn().unwrap())
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(Some(start.elapsed()) < TIMEOUT, "the device is still held");
            std::thread::sleep(Duration::from_millis(20));
        }
        let (device, netdev) = (variable("TEST_DEVICE"), variable("TEST_NETDEV"));
        let add = ["link", "add", &device, "type", "rxe", "netdev", &netdev];
        assert!(Command::new("rdma").args(add).status().unwrap().success());
    }
}

fn disruptive_removing_the_device_ends_all_but_a_wildcard(fixture: Fixture) {
    // Declared first, so that after a panic it is dropped after all that holds the device.
    let removal;
    let (mut wildcard, mut anywhere) = listen(using([fixture.0, Shm]), ANY);
    anywhere.set_ip(fixture.ipv4());
    let (mut listener, address) = fixture.listener();
    let (mut bound, _) = fixture.reserved();
    let (client, server) = join(fixture.call(anywhere, &[]), &mut wildcard);
    let (mut leaver, mut left) = fixture.connected();
    leaver.disconnect();
    expect!(leaver.id, Event::Disconnected);
    expect!(left.id, Event::Disconnected);
    let routed = End::new(route(resolve(fixture.id(&[]), address)));

    removal = Removal::begin();
    for mut end in [client, server, leaver, left, routed] {
        // A peer that the kernel closes first may still get its last message out.
        while !matches!(crate::support::event(&mut end.id), Event::DeviceRemoved) {}
        assert!(end.id.device().unwrap().is_lost());
        assert!(end.id.next_event().is_none() && end.id.interests().is_empty());
    }
    expect!(listener, Event::DeviceRemoved);
    expect!(bound, Event::DeviceRemoved);
    expect_nothing(&mut wildcard);

    // The address now has no device, which leaves shared memory.
    assert!(matches!(
        fixture.id(&[]).bind(address),
        Err(Error::NoDevice(_))
    ));
    listen(using([fixture.0, Shm]), fixture.ipv4());
    let (client, _) = join(call(using([fixture.0, Shm]), anywhere, &[]), &mut wildcard);
    assert_eq!(client.provider(), "shm");

    drop(removal);
    let mut client = fixture.call(anywhere, &[]);
    let mut server = End::accept(request(&mut wildcard).0, &[]);
    client.establish();
    expect!(server.id, Event::Established);
    client.reaches(&mut server);
}
