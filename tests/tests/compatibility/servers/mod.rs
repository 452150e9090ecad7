//! Debian's servers do verified work on loopback, and the kernel sees their bytes leave TCP.
//!
//! Every case also runs on kernel TCP, which shows that its checks hold there and that the counter
//! counts. `--nocapture` prints the share of bytes that left TCP. The caller's `RSOCKET_LOG` and
//! `RSOCKET_UPGRADE` reach the programs.

/// Makes two tests of each function. Only the first, of a function not marked, runs by default.
macro_rules! cases {
    ($($(#[$long:meta])? $name:ident,)*) => {$(
        mod $name {
            use crate::servers::site::{Lane, Site};

            #[test]
            $(#[$long])?
            fn preloaded() {
                super::$name(&Site::open(Lane::Preloaded));
            }

            #[test]
            #[ignore = "long: tests/run --full runs it"]
            fn on_kernel_tcp() {
                super::$name(&Site::open(Lane::KernelTcp));
            }
        }
    )*};
}

mod haproxy;
mod limited;
mod memcached;
mod nginx;
mod postgresql;
mod redis;
mod site;
mod text;
mod web;
