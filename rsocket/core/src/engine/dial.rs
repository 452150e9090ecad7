//! A call in the native dialect.

use std::net::SocketAddr;

use rsocket_cm::{Id, Rejection};
use rustix::io::Errno;

use super::{Error, Handshake, IdOptions, Plan, Step, Stream};
use crate::protocol::Dialect;

const REFUSED: Error = Error::Rejected(Rejection::NobodyListens);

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
