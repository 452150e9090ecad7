//! What the log says of a socket.

use std::fmt::Display;

use rsocket_core::config::stats::Counts;

use super::{Path, State};
use crate::runtime::log::{Level, log};

impl State {
    pub(super) fn log_ending(&self, ending: &str) {
        let level = if self.addresses.is_some() {
            Level::Info
        } else {
            Level::Debug
        };
        let Counts {
            ring_sent,
            ring_received,
            tcp_sent,
            tcp_received,
        } = self.counts();
        let because = match &self.path {
            Path::Rings(link) => link
                .hindrance
                .as_ref()
                .map(|hindrance| ("with its input on TCP", hindrance as &dyn Display)),
            Path::Native(_) => None,
            _ => Some(("on TCP", &self.reason as &dyn Display)),
        };
        let bytes = format_args!(
            "sent {ring_sent} bytes on the ring and {tcp_sent} on TCP, received {ring_received} and {tcp_received}"
        );
        match because {
            Some((how, why)) => self.log(
                level,
                format_args!("{ending} {how}, because {why}: {bytes}"),
            ),
            None => self.log(level, format_args!("{ending}: {bytes}")),
        }
    }

    pub(super) fn log(&self, level: Level, message: std::fmt::Arguments<'_>) {
        match self.addresses {
            Some((local, peer)) => log(level, format_args!("{local} to {peer}: {message}")),
            None => log(level, format_args!("descriptor {}: {message}", self.fd())),
        }
    }
}
