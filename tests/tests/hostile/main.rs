//! Hostile peers, other users and seccomp filters cannot harm a server that runs under the library.
//!
//! The rogue is written from the layouts alone and shares no code with the product, so these tests
//! also hold those layouts still.

/// Gives each case a module, with a test for each of the listed kinds of server.
macro_rules! against {
    ($servers:tt $($case:ident)*) => {$(
        against!(@case $case $servers);
    )*};
    (@case $case:ident [$($server:ident)*]) => {
        mod $case {$(
            #[test]
            fn $server() {
                super::$case(&mut crate::victim::Victim::named(stringify!($server)));
            }
        )*}
    };
}

mod diag;
mod memory;
mod rogue;
mod victim;
mod wire;

mod cases {
    mod budgets;
    mod files;
    mod floods;
    mod handshakes;
    mod inherited_filters;
    mod lies;
    mod ports;
    mod privacy;
    mod sandboxes;
    mod scribbles;
    mod strangers;
}
