//! Choosing the back end that reaches a peer, and finding the way there.

use std::net::SocketAddr;

use super::{Id, Role};
use crate::address::destination;
use crate::connection::Phase;
use crate::local::ports::Port;
use crate::{Address, Error, Event, PathRecord, Result, host, kernel, local};

/// A peer on this host, for which shared memory is the second choice.
#[derive(Debug)]
pub struct Fallback {
    port: Option<Port>,
    peer: SocketAddr,
}

impl Id {
    /// Finds the device that reaches `to`, and takes a source port if the id has none.
    ///
    /// A peer on this host is reached through shared memory if that is the first provider, or is
    /// a later one and no usable device has the address. Any other peer needs a device.
    pub fn resolve_address(&mut self, to: impl Into<Address>) -> Result<()> {
        let (local, kernel) = match &mut self.role {
            Role::None if self.phase == Phase::New => (None, None),
            Role::Bound(binding) if matches!(binding.address, Address::Port(_)) => {
                (binding.local.take(), binding.kernel.take())
            }
            _ => return Err(self.phase.refuse("resolve")),
        };
        let begun = match to.into() {
            Address::Port(peer) => self.resolve_port(destination(peer), local, kernel),
            meeting => self.resolve_locally(meeting, local).map(Some),
        };
        let event = begun.unwrap_or_else(|error| Some(Event::Failed(error)));
        self.advance(Phase::ResolvingAddress, event);
        Ok(())
    }

    fn resolve_port(
        &mut self,
        peer: SocketAddr,
        port: Option<Port>,
        on_kernel: Option<kernel::Port>,
    ) -> Result<Option<Event>> {
        let options = self.details.options;
        let (providers, is_loopback) = (options.providers, peer.ip().is_loopback());
        if providers.has_shm() && host::is_this_host(peer)? {
            if providers.prefers_shm() || is_loopback {
                return self.resolve_locally(peer.into(), port).map(Some);
            }
            self.fallback = Some(Fallback { port, peer });
        }
        let source_has_device = self.phase == Phase::New || on_kernel.is_some();
        if !providers.has_devices() || is_loopback || !source_has_device {
            return Err(Error::NoDevice(peer.ip()));
        }
        let connection = kernel::Connection::resolve(on_kernel, peer, options)?;
        self.role = Role::Connection(Box::new(connection));
        Ok(None)
    }

    fn resolve_locally(&mut self, to: Address, port: Option<Port>) -> Result<Event> {
        let connection = local::Connection::resolve(to, port, &mut self.details)?;
        self.role = Role::Connection(Box::new(connection));
        Ok(Event::AddressResolved)
    }

    /// Turns the kernel's lack of a device into shared memory's answer, where that is allowed.
    pub(super) fn fall_back(&mut self, event: Event) -> Event {
        match (self.fallback.take(), event) {
            (
                Some(Fallback { port, peer }),
                Event::Failed(Error::NoDevice(_) | Error::Unusable(_)),
            ) => self
                .resolve_locally(peer.into(), port)
                .unwrap_or_else(Event::Failed),
            (_, event) => event,
        }
    }

    pub fn resolve_route(&mut self) -> Result<()> {
        let (connection, details) = self.connection("route", &[Phase::AddressResolved])?;
        let event = connection.resolve_route(details.options);
        self.advance(Phase::ResolvingRoute, event);
        Ok(())
    }

    pub(super) fn set_path(&mut self, path: &PathRecord) -> Result<()> {
        path.check()?;
        let (connection, _) = self.connection("set the path of", &[Phase::AddressResolved])?;
        let event = connection.set_path(path)?;
        self.advance(Phase::ResolvingRoute, event);
        Ok(())
    }
}
