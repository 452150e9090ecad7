//! Plain sleeps, before which idle connections give their memory back.

use libc::{c_int, c_uint, clockid_t, timespec, useconds_t};

use crate::runtime::clock::{Deadline, MICROSECOND, Nanos, SECOND};
use crate::runtime::real::direct;
use crate::socket::reclaim::{before_sleep, is_scheduled};
use crate::sys::errno;

/// Zero for a time that the kernel will refuse.
fn to_nanos(time: Option<&timespec>) -> Nanos {
    match Deadline::from_timespec(time) {
        Some(Deadline::After(span)) => span,
        _ => 0,
    }
}

fn time_on(clock: clockid_t) -> Nanos {
    let mut now = crate::runtime::clock::to_c_timespec(0);
    // SAFETY: it writes one `timespec`.
    match errno::kept(|| unsafe { libc::clock_gettime(clock, &raw mut now) }) {
        0 => to_nanos(Some(&now)),
        _ => Nanos::MAX,
    }
}

hooks! {
    fn sleep(seconds: c_uint) -> c_uint {
        if is_scheduled() {
            before_sleep(Nanos::from(seconds) * SECOND);
        }
        direct::sleep(seconds)
    }

    fn usleep(microseconds: useconds_t) -> c_int {
        if is_scheduled() {
            before_sleep(Nanos::from(microseconds) * MICROSECOND);
        }
        direct::usleep(microseconds)
    }

    fn nanosleep(span: *const timespec, left: *mut timespec) -> c_int {
        if is_scheduled() {
            before_sleep(to_nanos(span.as_ref()));
        }
        direct::nanosleep(span, left)
    }

    fn clock_nanosleep(clock: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int {
        if is_scheduled() {
            let start = if flags & libc::TIMER_ABSTIME == 0 { 0 } else { time_on(clock) };
            before_sleep(to_nanos(time.as_ref()).saturating_sub(start));
        }
        direct::clock_nanosleep(clock, flags, time, left)
    }
}
