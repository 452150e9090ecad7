//! Fuzzes the Unix socket names by which other users hold local ports, which `bind` reads from `/proc`.

use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram};

use rsocket_cm::{Error, Id};

use crate::target::{Target, reach};

pub const TARGET: Target = Target {
    name: "port_names",
    goals: &["a name is ignored", "a name conflicts"],
    body: |input| {
        // The port is below the ephemeral range, and differs between processes that run side by side.
        let port = 2000 + (std::process::id() % 8000) as u16;
        let name = [format!("rsocket/port/{port}/").as_bytes(), input].concat();
        let holder = unix::SocketAddr::from_abstract_name(name);
        let Ok(_holder) = holder.and_then(|name| UnixDatagram::bind_addr(&name)) else {
            return;
        };
        match Id::new().bind(SocketAddr::from(([127, 0, 0, 1], port))) {
            Ok(()) => reach("a name is ignored"),
            Err(Error::AddressInUse(_)) => reach("a name conflicts"),
            Err(other) => panic!("{other}"),
        }
    },
};
