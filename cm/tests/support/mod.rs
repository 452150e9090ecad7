//! Steps that the tests share.

use std::net::SocketAddr;
use std::time::Duration;

use rsocket_cm::{Address, Event, Id, Setting};
use rsocket_providers::Any;
use rsocket_verbs::Sharing;
use rsocket_verbs::conformance::Side;

pub const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));

pub fn event(id: &mut Id) -> Event {
    id.wait(PATIENCE).unwrap().expect("no event came")
}

pub fn with(settings: &[Setting]) -> Id {
    let mut id = Id::new();
    settings
        .iter()
        .for_each(|&setting| id.set(setting).unwrap());
    id
}

pub fn listener(address: &str, settings: &[Setting]) -> (Id, SocketAddr) {
    let mut id = with(settings);
    id.bind(address.parse::<SocketAddr>().unwrap()).unwrap();
    id.listen(8).unwrap();
    let address = id.local_address().unwrap();
    (id, address)
}

pub fn prepared(id: &Id) -> Side<Any> {
    let mut side = Side::new(id.device().unwrap(), Sharing::Dedicated);
    id.prepare(&mut side.pair).unwrap();
    side
}

/// Resolves and sends a request.
pub fn call(mut id: Id, to: impl Into<Address>, private_data: &[u8]) -> (Id, Side<Any>) {
    id.resolve_address(to).unwrap();
    assert!(matches!(event(&mut id), Event::AddressResolved));
    id.resolve_route().unwrap();
    assert!(matches!(event(&mut id), Event::RouteResolved));
    let side = prepared(&id);
    id.connect(&side.pair, private_data).unwrap();
    (id, side)
}

pub fn request(listener: &mut Id) -> (Id, Vec<u8>) {
    match event(listener) {
        Event::ConnectRequest { id, private_data } => (*id, private_data),
        other => panic!("expected a request, got {other:?}"),
    }
}
