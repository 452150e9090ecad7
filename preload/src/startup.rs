//! The library's constructor and destructor.
//!
//! The library is linked with `-z initfirst`, so its constructor runs before every other, libc's
//! included. No code can have kept the address of a libc function by then.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::settings::Mode;
use rsocket_intercept::redirect::{LIBC, LoadedLibrary};
use rsocket_intercept::tools::{self, Tool};

use crate::eligibility::{namespaces, scan};
use crate::hooks::Group;
use crate::lifecycle::fork::handlers::{after_fork, before_fork};
use crate::lifecycle::{blind_spots, exec, inherited};
use crate::registry::table;
use crate::runtime::real::Strings;
use crate::runtime::upcalls::{self, Upcalls};
use crate::runtime::{config, log, process, real, sandbox, stack};
use crate::share::relay::reaper;
use crate::stats::coverage::BlindSpot;
use crate::stats::{board, coverage};
use crate::sys::errno;
use crate::{hooks, sys};

#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, Strings, Strings) = construct;

#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = destruct;

unsafe extern "C" fn construct(_: c_int, arguments: Strings, environment: Strings) {
    // SAFETY: the loader runs this, and unloads nothing meanwhile.
    let Some(libc) = (unsafe { LoadedLibrary::find(LIBC) }) else {
        return;
    };
    // This comes first, since any call to libc could otherwise reach the program's own function of that name.
    let bound = libc.bind_own_references();
    real::resolve(&libc);
    upcalls::register(&Upcalls {
        is_socket: table::is_socket,
        filter_sigchld: reaper::filter_sigchld,
        has_sent_children_elsewhere: namespaces::has_sent_children_elsewhere,
    });
    // SAFETY: this is start-up.
    let (tool, is_under_valgrind) = unsafe { tools::detect() };
    // SAFETY: this is start-up.
    tool.inspect(|tool| unsafe { tool.move_library_behind() });
    sys::subprocess::CANNOT_SHARE_MEMORY.store(is_under_valgrind, Relaxed);
    errno::kept(|| {
        // SAFETY: the loader gave the process's own arguments and environment.
        unsafe { sys::publish_environment(arguments, environment) };
        if !sandbox::probe_allows_start_up() {
            return;
        }
        prepare_process();
        report_settings();
        // A leak checker searches only the stacks that it knows for pointers, so under one the library uses
        // no stack of its own.
        if tool.is_none() {
            stack::enable();
        }
        let bound = bound.map_err(BlindSpot::Unhooked);
        match bound.and_then(|()| install_hooks(&libc, tool)) {
            _ if config::why_off().is_some() => {}
            Ok(()) => config::switch_on(),
            Err(blind_spot) => _ = coverage::record(blind_spot),
        }
        if config::is_on() {
            crate::runtime::heap::fit_reserve_to_limits();
        }
        board::join_summary();
        inherited::note_all();
        reaper::note_if_subreaper();
    });
}

extern "C" fn destruct() {
    crate::lifecycle::exit::before_exit();
    reaper::after_destructors();
}

fn prepare_process() {
    process::take_ownership();
    // Only cancellation may unwind out of a hook.
    std::panic::set_hook(Box::new(|panic| {
        log::complain(format_args!("{panic}"));
        std::process::abort();
    }));
    exec::note_own_name();
    rsocket_sys::descriptor::set_placement(&crate::fd::private::PLACEMENT);
    // Ours are the first handlers, and so the innermost: no other one runs, and waits for a lock of
    // its own, while we hold all of ours.
    // SAFETY: the three handlers are made to be called around `fork`.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
}

fn install_hooks(libc: &LoadedLibrary, tool: Option<Tool>) -> Result<(), BlindSpot> {
    let redirect = |library: &LoadedLibrary, groups: &[Group]| {
        // SAFETY: each hook is declared with its function's type.
        unsafe { library.redirect(hooks::in_groups(groups)) }.map_err(BlindSpot::Unhooked)
    };
    if config::why_off().is_some() {
        return redirect(libc, &[Group::Exec]);
    }
    if !libc.is_initialised_after_us() {
        return redirect(libc, &[Group::Exec]).and(Err(BlindSpot::LateStart));
    }
    // Native mode has no TCP to stay on.
    if tool == Some(Tool::Valgrind) && config::settings().mode != Mode::Native {
        return redirect(libc, &[Group::Exec]).and(Err(BlindSpot::Valgrind));
    }
    hooks::resolve_opening(libc);
    redirect(libc, &[Group::Exec, Group::Libc])?;
    // SAFETY: this is still start-up.
    let liburing = unsafe { LoadedLibrary::find("liburing.so") }.filter(|liburing| {
        hooks::resolve_liburing(liburing);
        // If redirecting fails, liburing is scanned like any other object.
        redirect(liburing, &[Group::Liburing]).is_ok()
    });
    let hooked = [Some(libc), liburing.as_ref()].into_iter().flatten();
    let objects = hooked.map(LoadedLibrary::object);
    scan::prepare(objects, blind_spots::fall_back_for_recorded);
    Ok(())
}

fn report_settings() {
    if let Some(error) = config::error() {
        log::complain(format_args!("{error}; running on TCP"));
    }
    for unknown in rsocket_core::config::settings::unknown_names() {
        log::complain(format_args!("{unknown}"));
    }
    if let Some(flag) = config::why_off() {
        std::mem::forget(flag.publish());
        let message = format_args!("on TCP, because {}", flag.cause().1);
        log::log(log::Level::Debug, message);
    }
    if let Err(error) = config::key() {
        let message = format_args!("{error}; connections between hosts stay on TCP");
        log::log(log::Level::Error, message);
    } else if config::is_native() && config::settings().key_file.is_some() {
        let message = format_args!("native mode does not use RSOCKET_KEY_FILE");
        log::log(log::Level::Warn, message);
    }
}
