//! The blocking API. `like_std` is compiled twice, and `std::net` is its oracle.
#![allow(clippy::duplicate_mod, reason = "that is how one suite serves both")]

mod builder;
mod counters;
mod harness;
mod in_place;
mod linking;
mod poller;
mod processes;
mod regions;
mod resources;
mod support;
mod two_hosts;
mod views;
mod waking;

fn drive(case: fn()) {
    case();
}

macro_rules! like_std {
    () => {
        mod connecting;
        mod ending;
        mod signals;
        pub mod support;
        mod threads;
        mod transfer;
        mod waiting;
    };
}

#[path = "like_std"]
mod std_net {
    use std::net::{TcpListener, TcpStream};

    use crate::harness::on_tcp as cases;
    like_std!();
}

#[path = "like_std"]
mod rsocket_net {
    use rsocket::{Listener as TcpListener, Stream as TcpStream};

    use crate::harness::on_providers as cases;
    like_std!();
}
