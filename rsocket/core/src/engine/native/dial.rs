//! A native socket's outgoing handshake, which is tried again where another id could fare better.

use std::net::SocketAddr;

use rsocket_cm::{Id, Rejection};
use rustix::io::Errno;

use super::binding::Binding;
use super::options::Options;
use crate::engine::error::Error;
use crate::engine::handshake::{Handshake, HandshakeProgress};
use crate::engine::stream::Stream;
use crate::protocol::Dialect;

const REFUSED: Error = Error::Rejected(Rejection::NobodyListens);

pub struct Dial {
    /// `None` once the handshake has ended.
    handshake: Option<Box<Handshake>>,
    to: SocketAddr,
    options: Options,
    /// A listener on this host that is librdmacm's can be reached only through a device.
    may_try_a_device: bool,
    is_second_try: bool,
}

impl Dial {
    pub fn start(binding: &mut Binding, to: SocketAddr, options: Options) -> Result<Self, Error> {
        let handshake = start(binding, to, options)?;
        let device = handshake.id().device();
        Ok(Self {
            may_try_a_device: device.is_some_and(|device| device.attributes().synchronous)
                && options.id.providers.has_nics()
                && !to.ip().to_canonical().is_loopback(),
            handshake: Some(handshake),
            to,
            options,
            is_second_try: false,
        })
    }

    /// The id whose next event calls for [`Self::advance`].
    pub fn id(&self) -> Option<&Id> {
        self.handshake.as_deref().map(Handshake::id)
    }

    /// Takes every step that needs no waiting. Returns the stream once there is one.
    pub fn advance(&mut self, binding: &mut Binding) -> Result<Option<Box<Stream>>, Error> {
        let mut step = self.handshake.take().ok_or(REFUSED)?.advance();
        if let Err(Error::Manager(rsocket_cm::Error::Disowned)) = step {
            // The id was made by a thread with other credentials, so the kernel refuses ours.
            step = start(binding, self.to, self.options)?.advance();
        }
        if matches!(step, Err(Error::Rejected(Rejection::NobodyListens)))
            && std::mem::take(&mut self.may_try_a_device)
        {
            self.options.id.providers = self.options.id.providers.without_shm();
            self.is_second_try = true;
            step = start(binding, self.to, self.options).and_then(Handshake::advance);
        }
        match step {
            Ok(HandshakeProgress::Waiting(handshake)) => self.handshake = Some(handshake),
            Ok(HandshakeProgress::Done(stream)) => return Ok(Some(stream)),
            // A host with no usable device has nobody listening on one.
            Err(error) if self.is_second_try && error.errno() == Errno::NODEV.raw_os_error() => {
                return Err(REFUSED);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }
}

/// Starts one try's handshake.
fn start(binding: &mut Binding, to: SocketAddr, options: Options) -> Result<Box<Handshake>, Error> {
    let id = binding.take_id(options.id)?;
    Handshake::connect(id, to.into(), Dialect::Native, options.params)
}
