//! The tokio types. `like_tokio` is compiled twice, and `tokio::net` is its oracle.
#![allow(clippy::duplicate_mod, reason = "that is how one suite serves both")]

mod conversions;
#[path = "../api/harness/mod.rs"]
mod harness;
mod processes;
mod tasks;
mod waking;

use tokio::runtime::Builder;

/// Runs a case as a task of each kind of runtime.
fn drive<F: Future<Output = ()> + Send + 'static>(case: fn() -> F) {
    for (kind, mut builder) in [
        ("current-thread", Builder::new_current_thread()),
        ("multi-thread", Builder::new_multi_thread()),
    ] {
        eprintln!("on a {kind} runtime");
        let runtime = builder.worker_threads(3).enable_all().build().unwrap();
        runtime.block_on(runtime.spawn(case())).unwrap();
    }
}

macro_rules! like_tokio {
    () => {
        mod cancelling;
        mod connecting;
        mod halves;
        mod sharing;
        pub mod support;
        mod transfer;
    };
}

#[path = "like_tokio"]
mod tokio_net {
    use tokio::net::{TcpListener, TcpStream};

    use crate::harness::on_tcp as cases;
    like_tokio!();
}

#[path = "like_tokio"]
mod rsocket_net {
    use rsocket::tokio::{Listener as TcpListener, Stream as TcpStream};

    use crate::harness::on_providers as cases;
    like_tokio!();
}
