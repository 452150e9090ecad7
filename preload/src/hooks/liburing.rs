//! A shared liburing makes its system calls inline. Many programs link it and never set up a ring,
//! so it is not scanned, and counts from the first call that makes or uses one.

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

/// Set at start-up, like the functions' addresses.
static PATH: OnceBox<String> = OnceBox::new();

fn fall_back() {
    if config::settings().inline_calls == InlineCalls::Check && !blind_spots::has_fallen_back() {
        let path = PATH.get().cloned().unwrap_or_default();
        blind_spots::fall_back(BlindSpot::Liburing(path));
    }
}

/// Each takes at most six integers or pointers, so one type passes them all on.
macro_rules! entry_points {
    ($($name:ident),*) => {
        #[allow(non_upper_case_globals)]
        mod own {
            $(pub static $name: super::AtomicUsize = super::AtomicUsize::new(0);)*
        }

        /// Call this before the library is redirected.
        pub fn resolve(liburing: &LoadedLibrary) {
            PATH.get_or_init(|| Box::new(audit::name_of(liburing.object())));
            $(own::$name.store(liburing.function(stringify!($name).as_bytes()).unwrap_or(0), Relaxed);)*
        }

        hooks! {
            in Liburing;
            $(fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;
                errno::kept(fall_back);
                std::mem::transmute::<usize, Function>(own::$name.load(Relaxed))(a, b, c, d, e, f)
            })*
        }
    };
}

entry_points!(
    io_uring_queue_init,
    io_uring_queue_init_params,
    io_uring_queue_init_mem,
    io_uring_queue_mmap,
    io_uring_setup,
    io_uring_enter,
    io_uring_enter2,
    io_uring_register
);
