//! Start-up and exit, and whether the caller is the process that this memory belongs to.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::board;
use crate::descriptors::each_socket;
use crate::descriptors::{self, tags};
use crate::fork::handlers::{after_fork, before_fork};
use crate::runtime::local::local;
use crate::runtime::signals::Shield;
use crate::runtime::{config, log, real};
use crate::socket::State;
use crate::sys::errno;

/// What the descriptor table is to the calling thread.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Standing {
    Owner = 0,
    /// It holds every lock, so other libraries' fork handlers must go straight to libc.
    Forking,
    /// It was last seen as a `vfork` child, which shares our memory but not our descriptors.
    Guest,
}

/// The process that this memory belongs to, or zero before start-up.
static OWNER: AtomicI32 = AtomicI32::new(0);

#[cfg(not(test))]
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        start();
        errno::kept(report_settings);
        errno::kept(board::join_summary);
        crate::inherited::note_all();
    }
    construct
};

#[cfg(not(test))]
#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn destruct() {
        before_exit();
    }
    destruct
};

#[cfg(not(test))]
fn report_settings() {
    if let Some(error) = config::error() {
        log::complain(format_args!("{error}; running on TCP"));
    }
    for unknown in rsocket::settings::unknown_names() {
        log::complain(format_args!("{unknown}"));
    }
    if let Some(flag) = config::why_off() {
        std::mem::forget(flag.raise());
        log::log(
            log::Level::Debug,
            format_args!("on TCP, because {}", flag.cause().1),
        );
    }
    if let Err(error) = config::key() {
        let message = format_args!("{error}; connections between hosts stay on TCP");
        log::log(log::Level::Error, message);
    } else if config::is_native() && config::settings().key_file.is_some() {
        let message = format_args!("native mode does not use RSOCKET_KEY_FILE");
        log::log(log::Level::Warn, message);
    }
}

/// Runs once, from our constructor or from a hook that an earlier constructor calls.
pub fn start() {
    if OWNER
        .compare_exchange(0, this_process(), Relaxed, Relaxed)
        .is_err()
    {
        return;
    }
    errno::kept(|| {
        // Only cancellation may unwind out of a hook.
        #[cfg(not(test))]
        std::panic::set_hook(Box::new(|panic| {
            log::complain(format_args!("{panic}"));
            std::process::abort();
        }));
        real::prepare();
        crate::exec::note_own_name();
        rsocket_verbs::descriptor::set_keeper(&descriptors::private::KEEPER);
        // SAFETY: the three handlers are made to be called around `fork`.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    });
}

pub fn this_process() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// The process whose memory this is: the caller, or its `vfork` parent.
pub fn owner() -> i32 {
    OWNER.load(Relaxed)
}

/// After a fork. Returns whether the caller is the child.
pub fn take_ownership() -> bool {
    OWNER.swap(this_process(), Relaxed) != this_process()
}

/// Whether the caller is a `vfork` child. It costs a system call.
pub fn is_guest() -> bool {
    owner() != this_process()
}

fn is_running() -> bool {
    if OWNER.load(Relaxed) == 0 {
        start();
    }
    config::is_on()
}

/// Whether the caller may add to the table. A `vfork` child that has not shown itself by closing
/// anything may too: its parent gets an entry for a number that it does not use, which is harmless.
pub fn may_track() -> bool {
    is_running() && trusts_table()
}

/// Whether the library is on and the caller may change its state. It costs a system call.
#[inline(never)]
pub fn owns_memory() -> bool {
    if !is_running() || is_forking() {
        return false;
    }
    let owns = OWNER.load(Relaxed) == this_process();
    local().standing.set(if owns {
        Standing::Owner
    } else {
        Standing::Guest
    });
    owns
}

/// Whether the table describes the caller's descriptors. A `vfork` child's may have changed.
#[inline(always)]
pub fn trusts_table() -> bool {
    local().standing.get() == Standing::Owner || owns_memory()
}

pub fn is_forking() -> bool {
    local().standing.get() == Standing::Forking
}

/// Leaves the rings as `close` would, so that peers need not find out that we have gone.
pub fn before_exit() {
    // The handler of a fault in one of our own hooks may be calling, with a lock held.
    if tags::has_had_private() && !Shield::is_raised() && owns_memory() {
        if config::may_use_service() {
            each_socket(State::start_leaving);
        }
        each_socket(State::prepare_to_exit);
        crate::inherited::before_exit();
    }
}
