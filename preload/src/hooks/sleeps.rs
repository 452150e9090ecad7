//! `sleep`, `pause` and their like. The library has no timer thread, so these hooks
//! [sweep](crate::socket::sweep) before or during a long sleep: idle connections then free their rings.

use std::ptr;

use libc::{
    CLOCK_MONOTONIC, CLOCK_REALTIME, c_int, c_uint, clockid_t, sigset_t, timespec, useconds_t,
};

use super::polling;
use crate::budget::has_large_rings;
use crate::budget::sweep_timer::is_scheduled;
use crate::runtime::blocking;
use crate::runtime::clock::{Deadline, MICROSECOND, Nanos, SECOND, to_c_timespec};
use crate::runtime::signals::{CallKind, call};
use crate::socket::sweep::{before_sleep, before_wait};
use crate::sys::{direct, errno};

/// Zero for a time that the kernel will refuse.
fn to_nanos(time: Option<&timespec>) -> Nanos {
    match Deadline::from_timespec(time) {
        Some(Deadline::After(span)) => span,
        _ => 0,
    }
}

fn time_on(clock: clockid_t) -> Nanos {
    let mut now = to_c_timespec(0);
    // SAFETY: the call writes one `timespec`.
    match errno::kept(|| unsafe { libc::clock_gettime(clock, &raw mut now) }) {
        0 => to_nanos(Some(&now)),
        _ => Nanos::MAX,
    }
}

/// Sleeps for `span`, waking for each sweep. If a signal ends the sleep, returns -1 with `EINTR` and fills in
/// `left`, unless that is null.
#[inline(never)]
unsafe fn sleep_in_steps(span: Nanos, left: *mut timespec) -> c_int {
    let mut deadline = Deadline::After(span);
    let mut steps = || {
        while let Some(rest @ 1..) = deadline.left() {
            let step = before_wait(Some(rest)).unwrap_or(rest);
            if !blocking::sleep_for(to_c_timespec(step)) {
                // SAFETY: the program gave this record to be filled.
                if let Some(left) = unsafe { left.as_mut() } {
                    *left = to_c_timespec(deadline.left().unwrap_or(0));
                }
                errno::set(libc::EINTR);
                return -1;
            }
        }
        0
    };
    let guarded = || call::with_unwind_cleanup(&mut steps);
    call::run(CallKind::CancellationPoint, guarded) as c_int
}

hooks!(
    fn sleep(seconds: c_uint) -> c_uint {
        let span = Nanos::from(seconds) * SECOND;
        if is_scheduled() && before_sleep(span) {
            let mut left = to_c_timespec(0);
            sleep_in_steps(span, &raw mut left);
            return left.tv_sec as c_uint;
        }
        direct::sleep(seconds)
    }

    fn usleep(microseconds: useconds_t) -> c_int {
        let span = Nanos::from(microseconds) * MICROSECOND;
        match is_scheduled() && before_sleep(span) {
            true => sleep_in_steps(span, ptr::null_mut()),
            false => direct::usleep(microseconds),
        }
    }

    fn nanosleep(span: *const timespec, left: *mut timespec) -> c_int {
        match is_scheduled() && before_sleep(to_nanos(span.as_ref())) {
            true => sleep_in_steps(to_nanos(span.as_ref()), left),
            false => direct::nanosleep(span, left),
        }
    }

    fn clock_nanosleep(
        clock: clockid_t,
        flags: c_int,
        time: *const timespec,
        left: *mut timespec,
    ) -> c_int {
        if is_scheduled() {
            let is_relative = flags & libc::TIMER_ABSTIME == 0;
            let start = if is_relative { 0 } else { time_on(clock) };
            let span = to_nanos(time.as_ref()).saturating_sub(start);
            // Linux times a relative sleep on the real-time clock by the monotonic one.
            let is_monotonic = clock == CLOCK_MONOTONIC || clock == CLOCK_REALTIME && is_relative;
            if before_sleep(span) && is_monotonic {
                let left = if is_relative { left } else { ptr::null_mut() };
                let result = errno::kept(|| sleep_in_steps(span, left));
                return if result == 0 { 0 } else { libc::EINTR };
            }
        }
        direct::clock_nanosleep(clock, flags, time, left)
    }

    fn pause() -> c_int {
        match has_large_rings() {
            true => polling::ppoll(ptr::null_mut(), 0, ptr::null(), ptr::null()),
            false => direct::pause(),
        }
    }

    fn sigsuspend(mask: *const sigset_t) -> c_int {
        match has_large_rings() && !mask.is_null() {
            true => polling::ppoll(ptr::null_mut(), 0, ptr::null(), mask),
            false => direct::sigsuspend(mask),
        }
    }
);
