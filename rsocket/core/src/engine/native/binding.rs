//! A native socket's local port, and the connection manager ids that hold it.
//!
//! An id serves for one `listen` or `connect`, and frees its port when that ends. A TCP socket keeps
//! its port until it is closed, so the port is then taken again with a new id.

use std::net::SocketAddr;
use std::time::Duration;

use rsocket_cm::{Id, Permit, Result, Setting};
use rsocket_providers::Selection;

/// For each step of connecting. A listener whose backlog is full leaves its clients waiting.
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
    /// Sets the options that may still change once an id is bound.
    pub(super) fn update(self, id: &mut Id) -> Result<()> {
        self.type_of_service
            .map_or(Ok(()), |class| id.set(Setting::TypeOfService(class)))
    }
}

/// What `bind` has given a socket. The default is unbound.
#[derive(Default)]
pub struct Binding {
    pub address: Option<SocketAddr>,
    /// The right to a privileged port, for a process that has dropped its privileges since.
    permit: Option<Permit>,
    /// Holds the port while no listener or connection does.
    pub id: Option<Box<Id>>,
}

impl Binding {
    pub fn new(address: SocketAddr, options: IdOptions) -> Result<Self> {
        let mut id = Self::default().take_id(options)?;
        id.bind(address)?;
        Ok(Self {
            address: id.local_address(),
            permit: id.permit(),
            id: Some(Box::new(id)),
        })
    }

    /// The id that holds the port, or else a new one that is bound to the address if there is one.
    pub fn take_id(&mut self, options: IdOptions) -> Result<Id> {
        if let Some(mut id) = self.id.take() {
            return options.update(&mut id).map(|()| *id);
        }
        let mut id = Id::with_providers(options.providers);
        id.set(Setting::Timeout(STEP_TIMEOUT))?;
        id.set(Setting::ReuseAddress(options.reuses_address))?;
        id.set(Setting::Ipv6Only(options.is_ipv6_only))?;
        options.update(&mut id)?;
        if let Some(address) = self.address {
            id.bind_with(address, self.permit.as_ref())?;
        }
        Ok(id)
    }

    /// Takes the port again. If that fails, the next `listen` or `connect` tries, and reports why.
    pub fn restore(&mut self, options: IdOptions) {
        if self.address.is_some() && self.id.is_none() {
            self.id = self.take_id(options).ok().map(Box::new);
        }
    }
}

/// Spells an address in a socket's family: an IPv6 socket shows IPv4 addresses as mapped ones.
pub fn in_family(address: SocketAddr, is_ipv6: bool) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if is_ipv6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        SocketAddr::V6(v6) if !is_ipv6 => (v6.ip().to_canonical(), v6.port()).into(),
        _ => address,
    }
}
