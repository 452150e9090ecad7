//! The results of a native socket's calls. An error is an `errno`, with its cause where that alone would not tell.

use std::{fmt, io};

use rsocket_cm::Rejection;
use rustix::io::Errno;

use crate::config::settings::SettingError;
use crate::engine::error as engine;
use crate::engine::stream::MapError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What came of one try at a call that may have to wait.
#[must_use]
pub enum Attempt<T> {
    Done(Result<T>),
    Blocked,
}

impl<T> Attempt<T> {
    #[inline]
    pub fn and_then<U>(self, next: impl FnOnce(T) -> Attempt<U>) -> Attempt<U> {
        match self {
            Self::Done(Ok(value)) => next(value),
            Self::Done(Err(error)) => Attempt::Done(Err(error)),
            Self::Blocked => Attempt::Blocked,
        }
    }

    #[inline]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Attempt<U> {
        self.and_then(|value| Attempt::Done(Ok(change(value))))
    }
}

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

    fn with_raw_errno(errno: i32, cause: impl fmt::Display) -> Self {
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
            _ => Self::with_raw_errno(error.errno(), error),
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
        Self::with_raw_errno(error.errno(), error)
    }
}

impl From<MapError> for Error {
    fn from(error: MapError) -> Self {
        Self::with_raw_errno(error.errno(), error)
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
