//! A native socket's options, and connecting.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rsocket_core::engine::wait::bell::Bell;
use rsocket_core::engine::{self, IdOptions};
use rsocket_core::protocol::{Geometry, Lanes};
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

use super::{Native, Stage};
use crate::runtime::config;
use crate::service::Agenda;
use crate::socket::leftover::Rest;
use crate::sys::{borrow, tcp};

pub fn options_of(fd: RawFd) -> IdOptions {
    IdOptions {
        providers: config::settings().providers,
        reuses_address: sockopt::socket_reuseaddr(borrow(fd)) == Ok(true),
        is_ipv6_only: sockopt::ipv6_v6only(borrow(fd)) == Ok(true),
        type_of_service: tcp::type_of_service(fd),
    }
}

pub struct Dial {
    call: engine::Dial,
    pub bell: Bell,
}

impl Native {
    /// The service thread takes it from here.
    pub(super) fn start_dial(&mut self, to: SocketAddr, options: IdOptions) -> Result<()> {
        let (bell, ends) = (Bell::new()?, (self.local, to));
        let call = (self.take_id(options).map_err(Into::into))
            .and_then(|id| engine::Dial::start(id, ends, options, Geometry::NATIVE.into()))
            .map_err(|error| self.refuse("connect", error))?;
        self.stage = Stage::Connecting(Box::new(Dial { call, bell }));
        self.news.needs_service = true;
        Ok(())
    }

    pub(super) fn advance_dial(&mut self, agenda: &mut Agenda<'_>) {
        let Stage::Connecting(dial) = &mut self.stage else {
            return;
        };
        match dial.call.advance() {
            Ok(None) => dial.call.id().into_iter().for_each(|id| agenda.watch(id)),
            Ok(Some(stream)) => self.open(stream),
            Err(error) => {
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
            Stage::Connecting(dial) => dial.call.id()?.local_address(),
            _ => None,
        }
    }
}
