//! Ids made from a socket's options, and connecting.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use rsocket::engine::{self, Handshake, Step};
use rsocket::protocol::{Dialect, Geometry, Lanes};
use rsocket_cm::{Id, Rejection, Setting};
use rsocket_providers::Selection;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

use super::{Native, Stage};
use crate::runtime::config;
use crate::service::Agenda;
use crate::socket::leftover::Rest;
use crate::sys::bell::Bell;
use crate::sys::{borrow, tcp};

/// For each step of connecting. A listener whose backlog is full leaves its callers waiting.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// The socket options that the connection manager has as well.
#[derive(Clone, Copy)]
pub struct Options {
    providers: Selection,
    reuses_address: bool,
    is_ipv6_only: bool,
    type_of_service: Option<u8>,
}

impl Options {
    pub fn of(fd: RawFd) -> Self {
        Self {
            providers: config::settings().providers,
            reuses_address: sockopt::socket_reuseaddr(borrow(fd)) == Ok(true),
            is_ipv6_only: sockopt::ipv6_v6only(borrow(fd)) == Ok(true),
            type_of_service: tcp::type_of_service(fd),
        }
    }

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
    handshake: Option<Box<Handshake>>,
    to: SocketAddr,
    /// A listener on this host that is librdmacm's can be reached only through a device.
    second_try: Option<Options>,
    is_second_try: bool,
    options: Options,
    pub bell: Bell,
}

fn call(id: Id, to: SocketAddr) -> std::result::Result<Box<Handshake>, engine::Error> {
    Handshake::call(id, to.into(), &[], Dialect::Native, Geometry::NATIVE)
}

impl Native {
    /// The service thread takes it from here.
    pub(super) fn start_dial(&mut self, to: SocketAddr, options: Options) -> Result<()> {
        let bell = Bell::new()?;
        let handshake = (self.take_id(options).map_err(Into::into))
            .and_then(|id| call(id, to))
            .map_err(|error| self.refuse("connect", error))?;
        let device = handshake.id().device();
        let may_try_again = device.is_some_and(|device| device.attributes().synchronous)
            && options.providers.has_devices()
            && !to.ip().to_canonical().is_loopback();
        let providers = options.providers.without_shm();
        self.stage = Stage::Connecting(Box::new(Dial {
            handshake: Some(handshake),
            to,
            second_try: may_try_again.then_some(Options {
                providers,
                ..options
            }),
            is_second_try: false,
            options,
            bell,
        }));
        self.news.needs_service = true;
        Ok(())
    }

    pub(super) fn advance_dial(&mut self, agenda: &mut Agenda<'_>) {
        const REFUSED: engine::Error = engine::Error::Rejected(Rejection::NobodyListens);
        let Stage::Connecting(dial) = &mut self.stage else {
            return;
        };
        let Some(mut step) = dial.handshake.take().map(Handshake::advance) else {
            return;
        };
        let (local, to) = (self.local, dial.to);
        let again = |options: Options| call(options.id(local)?, to)?.advance();
        if let Err(engine::Error::Manager(rsocket_cm::Error::Disowned)) = step {
            // Threads that were running at a change of credentials each have their own.
            step = again(dial.options);
        }
        if let Err(engine::Error::Rejected(Rejection::NobodyListens)) = step
            && let Some(options) = dial.second_try.take()
        {
            dial.is_second_try = true;
            step = again(options);
        }
        match step {
            Ok(Step::Waiting(handshake)) => agenda.watch(dial.handshake.insert(handshake).id()),
            Ok(Step::Done(stream)) => self.open(stream),
            Err(error) => {
                // A host with no usable device has nobody listening on one.
                let lacks_device = error.errno() == Errno::NODEV.raw_os_error();
                let error = if dial.is_second_try && lacks_device {
                    REFUSED
                } else {
                    error
                };
                let errno = self.refuse("connect", error);
                self.fail(errno);
            }
        }
    }

    /// Ends whatever the socket was doing, with an error for the program's next call.
    pub(super) fn fail(&mut self, errno: Errno) {
        self.end(false);
        (self.error, self.write_shut) = (Some(errno), true);
        self.enter(Stage::Over(Rest::new(Vec::new(), Lanes::default())));
    }

    /// The address of a socket that is still connecting, if it has one yet.
    pub(super) fn dialling_from(&self) -> Option<SocketAddr> {
        match &self.stage {
            Stage::Connecting(dial) => dial.handshake.as_ref()?.id().local_address(),
            _ => None,
        }
    }
}
