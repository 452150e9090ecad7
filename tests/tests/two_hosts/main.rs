//! Programs on two hosts with an RDMA device each. `tests/run --lab two_hosts` runs them.

/// Gives each case a module with the listed tests, and calls it with each test's provider.
/// A test whose name ends in `_full_run` is left to `tests/run --full`.
macro_rules! cases {
    ($($name:ident [$($test:ident),+] $case:expr;)*) => {$(
        mod $name {
            use super::*;
            $(
                #[test]
                #[ignore = "needs an RDMA device"]
                fn $test() {
                    let case: fn(crate::library::Provider) = $case;
                    case(crate::library::Provider::of_test(stringify!($test)));
                }
            )+
        }
    )*};
}

mod host;
mod library;
mod link;
mod peer;
mod program;

/// The runner chooses tests by these words.
#[path = "cases"]
mod two_hosts_on_device {
    mod doctor;
    mod endings;
    mod fall_back;
    mod faults;
    mod keys;
    mod native;
    mod programs;
    mod staying_on_tcp;
    mod streams;
}
