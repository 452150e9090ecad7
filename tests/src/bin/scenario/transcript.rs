//! The transcript: a scenario's standard output, which must not depend on the lane.

use rsocket_tests::sys::{Errno, Result};

/// Records a value that Linux decides; the comparison with the oracle's transcript checks it.
macro_rules! observe {
    ($seen:expr) => {{
        let seen = $seen;
        println!("{} => {seen:?}", stringify!($seen));
        seen
    }};
}

/// Records a value, and requires it to be the one given.
macro_rules! expect {
    ($seen:expr, $wanted:expr) => {
        assert_eq!(observe!($seen), $wanted)
    };
}

pub fn text(wanted: &str) -> Result<String> {
    Ok(wanted.into())
}

pub fn fails<T>(errno: libc::c_int) -> Result<T> {
    Err(Errno(errno))
}
