//! Hooks in a shared liburing, whose inline system calls bypass libc. Many programs link it and never set up
//! an io_uring, so it is not scanned: connections fall back to TCP at the first call that makes or uses one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use rsocket_core::config::settings::InlineCalls;
use rsocket_intercept::audit;
use rsocket_intercept::redirect::LoadedLibrary;

use crate::lifecycle::blind_spots;
use crate::runtime::config;
use crate::stats::coverage::BlindSpot;
use crate::sys::errno;

/// The library's path, for the fallback reason. Set once, at start-up.
static PATH: OnceBox<String> = OnceBox::new();

fn fall_back() {
    if config::settings().inline_calls == InlineCalls::Check && !blind_spots::has_fallen_back() {
        let path = PATH.get().cloned().unwrap_or_default();
        blind_spots::fall_back(BlindSpot::Liburing(path));
    }
}

/// Falls back, and calls the liburing function at `address`. Each takes at most six integers or pointers.
#[inline(always)]
unsafe fn enter(address: &AtomicUsize, [a, b, c, d, e, f]: [usize; 6]) -> usize {
    type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;
    errno::kept(fall_back);
    // SAFETY: the function ignores the registers that it has no parameter for.
    unsafe { std::mem::transmute::<usize, Function>(address.load(Relaxed))(a, b, c, d, e, f) }
}

/// Call this before the library is redirected.
pub fn resolve(liburing: &LoadedLibrary) {
    PATH.get_or_init(|| Box::new(audit::name_of(liburing.object())));
    resolve_functions(liburing);
}

untyped_hooks! {
    Liburing, (a, b, c, d, e, f);
    enter => io_uring_queue_init io_uring_queue_init_params io_uring_queue_init_mem io_uring_queue_mmap
        io_uring_setup io_uring_enter io_uring_enter2 io_uring_register;
}
