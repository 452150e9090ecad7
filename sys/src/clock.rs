//! Monotonic time as plain nanoseconds, and the deadline of a blocking call.

use std::time::Duration;

use rustix::event::Timespec;
use rustix::time::{ClockId, clock_gettime};

pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

#[inline]
fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

#[inline]
pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// The time of the kernel's last tick, 1 to 10 ms ago. It costs a third of [`now`].
#[inline]
pub fn last_tick() -> Nanos {
    read(ClockId::MonotonicCoarse)
}

pub fn to_timespec(span: Nanos) -> Timespec {
    Timespec {
        tv_sec: (span / SECOND) as _,
        tv_nsec: (span % SECOND) as _,
    }
}

pub fn to_c_timespec(span: Nanos) -> libc::timespec {
    let Timespec { tv_sec, tv_nsec } = to_timespec(span);
    libc::timespec { tv_sec, tv_nsec }
}

/// When a wait ends. The clock is not read until the call has to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    Never,
    After(Nanos),
    At(Nanos),
}

impl Deadline {
    /// A negative timeout means no limit, as in `poll`.
    pub fn from_millis(timeout: i32) -> Self {
        Nanos::try_from(timeout).map_or(Self::Never, |millis| Self::After(millis * MILLISECOND))
    }

    pub fn from_duration(timeout: Option<Duration>) -> Self {
        let span = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        span.map_or(Self::Never, Self::After)
    }

    /// Returns `None` for a timeout that the kernel would refuse with `EINVAL`.
    pub fn from_timespec(timeout: Option<&libc::timespec>) -> Option<Self> {
        let Some(timeout) = timeout else {
            return Some(Self::Never);
        };
        let seconds = timeout.tv_sec.try_into().ok()?;
        let nanos = u32::try_from(timeout.tv_nsec).ok()?;
        let is_valid = Nanos::from(nanos) < SECOND;
        is_valid.then(|| Self::from_duration(Some(Duration::new(seconds, nanos))))
    }

    /// The time left, or `None` for no limit. The first call starts the count.
    #[inline]
    pub fn left(&mut self) -> Option<Nanos> {
        match *self {
            Self::Never => None,
            Self::After(0) => Some(0),
            Self::After(span) => {
                *self = Self::At(now().saturating_add(span));
                Some(span)
            }
            Self::At(end) => Some(end.saturating_sub(now())),
        }
    }

    /// Whether the deadline is past at `now`. Starts the count, as [`Self::left`] does.
    #[inline]
    pub fn has_passed(&mut self, now: Nanos) -> bool {
        if let Self::After(span) = *self {
            *self = Self::At(now.saturating_add(span));
        }
        matches!(*self, Self::At(end) if end <= now)
    }
}
