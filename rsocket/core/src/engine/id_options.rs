//! Ids made from a socket's options, and the addresses that a socket shows.

use std::net::SocketAddr;
use std::time::Duration;

use rsocket_cm::{Id, Permit, Setting};
use rsocket_providers::Selection;

/// For each step of connecting. A listener whose backlog is full leaves its callers waiting.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// The socket options that the connection manager has as well.
#[derive(Clone, Copy, Debug, Default)]
pub struct IdOptions {
    pub providers: Selection,
    pub reuses_address: bool,
    pub is_ipv6_only: bool,
    pub type_of_service: Option<u8>,
}

impl IdOptions {
    pub fn id(self, address: Option<SocketAddr>) -> rsocket_cm::Result<Id> {
        self.id_with(address, None)
    }

    /// For a socket that has had the address before, and may have dropped its privileges since.
    pub fn id_with(
        self,
        address: Option<SocketAddr>,
        permit: Option<&Permit>,
    ) -> rsocket_cm::Result<Id> {
        let mut id = Id::with_providers(self.providers);
        id.set(Setting::Timeout(STEP_TIMEOUT))?;
        id.set(Setting::ReuseAddress(self.reuses_address))?;
        id.set(Setting::Ipv6Only(self.is_ipv6_only))?;
        self.update(&mut id)?;
        address.map_or(Ok(()), |address| id.bind_with(address, permit))?;
        Ok(id)
    }

    /// Sets what may still change once an id is bound.
    pub fn update(self, id: &mut Id) -> rsocket_cm::Result<()> {
        self.type_of_service
            .map_or(Ok(()), |class| id.set(Setting::TypeOfService(class)))
    }
}

/// An IPv6 socket shows IPv4 addresses as mapped ones.
pub fn in_family(address: SocketAddr, is_ipv6: bool) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if is_ipv6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        SocketAddr::V6(v6) if !is_ipv6 => (v6.ip().to_canonical(), v6.port()).into(),
        _ => address,
    }
}
