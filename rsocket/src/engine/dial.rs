//! Ids made from a socket's options, and a call in the native dialect.

use std::net::SocketAddr;
use std::time::Duration;

use rsocket_cm::{Id, Rejection, Setting};
use rsocket_providers::Selection;
use rustix::io::Errno;

use super::{Error, Handshake, Plan, Step, Stream};
use crate::protocol::Dialect;

/// For each step of connecting. A listener whose backlog is full leaves its callers waiting.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const REFUSED: Error = Error::Rejected(Rejection::NobodyListens);

/// Each connection in a listener's backlog holds its rings already.
pub const LONGEST_BACKLOG: usize = 128;
/// Callers beyond the backlog wait in the connection manager's, where they cost little.
pub const WAITING_CALLERS: u32 = 4096;

/// Whether a listener should pause after turning a caller away, as for a lack of descriptors. A
/// pause for each caller's own fault would let a flood of them starve the rest.
pub fn may_last(cause: &rsocket_cm::Error) -> bool {
    use rsocket_cm::Error::{Handshake, Stranger, Version};
    !matches!(cause, Handshake(_) | Stranger { .. } | Version { .. })
}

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
        let mut id = Id::with_providers(self.providers);
        id.set(Setting::Timeout(STEP_TIMEOUT))?;
        id.set(Setting::ReuseAddress(self.reuses_address))?;
        id.set(Setting::Ipv6Only(self.is_ipv6_only))?;
        self.update(&mut id)?;
        address.map_or(Ok(()), |address| id.bind(address))?;
        Ok(id)
    }

    /// Sets what may still change once an id is bound.
    pub fn update(self, id: &mut Id) -> rsocket_cm::Result<()> {
        self.type_of_service
            .map_or(Ok(()), |class| id.set(Setting::TypeOfService(class)))
    }
}

pub struct Dial {
    /// `None` once it has ended.
    handshake: Option<Box<Handshake>>,
    from: Option<SocketAddr>,
    to: SocketAddr,
    options: IdOptions,
    plan: Plan,
    /// A listener on this host that is librdmacm's can be reached only through a device.
    may_try_a_device: bool,
    is_second_try: bool,
}

impl Dial {
    /// `id` was made from `options`, and is bound to `from` if there is one.
    pub fn start(
        id: Id,
        (from, to): (Option<SocketAddr>, SocketAddr),
        options: IdOptions,
        plan: Plan,
    ) -> Result<Self, Error> {
        let handshake = Handshake::call(id, to.into(), Dialect::Native, plan)?;
        let device = handshake.id().device();
        Ok(Self {
            may_try_a_device: device.is_some_and(|device| device.attributes().synchronous)
                && options.providers.has_devices()
                && !to.ip().to_canonical().is_loopback(),
            handshake: Some(handshake),
            from,
            to,
            options,
            plan,
            is_second_try: false,
        })
    }

    /// It says what to wait for, and until when, before the next step.
    pub fn id(&self) -> Option<&Id> {
        self.handshake.as_deref().map(Handshake::id)
    }

    /// Takes every step that needs no waiting.
    pub fn advance(&mut self) -> Result<Option<Box<Stream>>, Error> {
        let mut step = self.handshake.take().ok_or(REFUSED)?.advance();
        if let Err(Error::Manager(rsocket_cm::Error::Disowned)) = step {
            // Threads that were running at a change of credentials each have their own.
            step = self.call_again();
        }
        if matches!(step, Err(Error::Rejected(Rejection::NobodyListens)))
            && std::mem::take(&mut self.may_try_a_device)
        {
            self.options.providers = self.options.providers.without_shm();
            self.is_second_try = true;
            step = self.call_again();
        }
        match step {
            Ok(Step::Waiting(handshake)) => self.handshake = Some(handshake),
            Ok(Step::Done(stream)) => return Ok(Some(stream)),
            // A host with no usable device has nobody listening on one.
            Err(error) if self.is_second_try && error.errno() == Errno::NODEV.raw_os_error() => {
                return Err(REFUSED);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn call_again(&self) -> Result<Step, Error> {
        let id = self.options.id(self.from)?;
        Handshake::call(id, self.to.into(), Dialect::Native, self.plan)?.advance()
    }
}
