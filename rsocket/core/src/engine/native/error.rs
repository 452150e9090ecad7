//! An `errno`, with the cause where the number alone would not tell it.

use std::{fmt, io};

use rsocket_cm::Rejection;
use rustix::io::Errno;

use crate::config::settings::SettingError;
use crate::engine::{self, MapError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: Errno,
    cause: Option<Box<str>>,
}

impl Error {
    #[cold]
    pub fn caused(errno: Errno, cause: impl fmt::Display) -> Self {
        let cause = Some(cause.to_string().into());
        Self { errno, cause }
    }

    fn numbered(errno: i32, cause: impl fmt::Display) -> Self {
        Self::caused(Errno::from_raw_os_error(errno), cause)
    }

    pub fn errno(&self) -> Errno {
        self.errno
    }

    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }
}

impl From<Errno> for Error {
    #[inline]
    fn from(errno: Errno) -> Self {
        Self { errno, cause: None }
    }
}

impl From<engine::Error> for Error {
    fn from(error: engine::Error) -> Self {
        use rsocket_cm::Error::{AddressInUse, AddressNotAvailable, PrivilegedPort};
        match error {
            // These mean just what they do on TCP.
            engine::Error::Rejected(Rejection::NobodyListens)
            | engine::Error::Manager(
                AddressInUse(_) | AddressNotAvailable(_) | PrivilegedPort(_),
            ) => Errno::from_raw_os_error(error.errno()).into(),
            _ => Self::numbered(error.errno(), error),
        }
    }
}

impl From<rsocket_cm::Error> for Error {
    fn from(error: rsocket_cm::Error) -> Self {
        engine::Error::from(error).into()
    }
}

impl From<rsocket_verbs::Error> for Error {
    fn from(error: rsocket_verbs::Error) -> Self {
        Self::numbered(error.errno(), error)
    }
}

impl From<MapError> for Error {
    fn from(error: MapError) -> Self {
        Self::numbered(error.errno(), error)
    }
}

impl From<SettingError> for Error {
    fn from(error: SettingError) -> Self {
        Self::caused(Errno::INVAL, error)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let plain = Self::from(error.errno);
        match error.cause {
            Some(cause) => Self::new(plain.kind(), format!("{cause}: {plain}")),
            None => plain,
        }
    }
}
