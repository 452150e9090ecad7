//! The library's constructor and destructor.
//!
//! The library is linked with `-z initfirst`, so its constructor runs before every other, libc's
//! included. No code can have kept the address of a libc function by then.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_core::config::settings::Mode;
use rsocket_intercept::redirect::{LIBC, Library};
use rsocket_intercept::tools::{Tool, is_under_valgrind};

use crate::coverage::{self, BlindSpot};
use crate::fork::handlers::{after_fork, before_fork};
use crate::hooks::{self, Group};
use crate::runtime::real::{self, Strings};
use crate::runtime::{config, log, process, stack};
use crate::stats::board;
use crate::sys::{self, errno};
use crate::{exec, inherited};

#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, Strings, Strings) = construct;

#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = destruct;

unsafe extern "C" fn construct(_: c_int, arguments: Strings, environment: Strings) {
    // SAFETY: the loader runs this, and unloads nothing meanwhile.
    let Some(libc) = (unsafe { Library::find(LIBC) }) else {
        return;
    };
    // First, since any call to libc could reach the program's own function of that name.
    let bound = libc.bind_own_references();
    real::resolve(&libc);
    // SAFETY: this is start-up.
    let tool = unsafe { Tool::find().inspect(|tool| tool.yield_place()) };
    // SAFETY: as above.
    sys::helper::CANNOT_SHARE_MEMORY.store(unsafe { is_under_valgrind() }, Relaxed);
    errno::kept(|| {
        // SAFETY: they are the process's own, from the loader.
        unsafe { sys::publish_environment(arguments, environment) };
        if !sys::sandbox::allows_start_up() {
            return;
        }
        prepare_process();
        report_settings();
        // A leak checker looks for pointers on the stacks that it knows.
        if tool.is_none() {
            stack::enable();
        }
        let installed = bound
            .map_err(BlindSpot::Unhooked)
            .and_then(|()| install_hooks(&libc, tool));
        match installed {
            _ if config::why_off().is_some() => {}
            Ok(()) => config::switch_on(),
            Err(blind_spot) => _ = coverage::record(blind_spot),
        }
        if config::is_on() {
            crate::runtime::heap::follow_limits();
        }
        board::join_summary();
        inherited::note_all();
        crate::share::relay::reaper::check_role();
    });
}

extern "C" fn destruct() {
    crate::exit::before_exit();
    crate::share::relay::reaper::after_destructors();
}

fn prepare_process() {
    process::take_ownership();
    // Only cancellation may unwind out of a hook.
    std::panic::set_hook(Box::new(|panic| {
        log::complain(format_args!("{panic}"));
        std::process::abort();
    }));
    exec::note_own_name();
    rsocket_sys::descriptor::set_keeper(&crate::fd::private::KEEPER);
    // Ours are the first handlers, and so the innermost: no other one runs, and waits for a lock of
    // its own, while we hold all of ours.
    // SAFETY: the three handlers are made to be called around `fork`.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
}

fn install_hooks(libc: &Library, tool: Option<Tool>) -> Result<(), BlindSpot> {
    let redirect = |library: &Library, groups: &[Group]| {
        // SAFETY: each hook is declared with its function's type.
        unsafe { library.redirect(hooks::of(groups)) }.map_err(BlindSpot::Unhooked)
    };
    if config::why_off().is_some() {
        return redirect(libc, &[Group::Exec]);
    }
    if !libc.is_untouched() {
        return redirect(libc, &[Group::Exec]).and(Err(BlindSpot::LateStart));
    }
    // Native mode has no TCP to stay on.
    if tool == Some(Tool::Valgrind) && config::settings().mode != Mode::Native {
        return redirect(libc, &[Group::Exec]).and(Err(BlindSpot::Valgrind));
    }
    hooks::resolve_opening(libc);
    redirect(libc, &[Group::Exec, Group::Libc])?;
    // SAFETY: this is still start-up.
    let liburing = unsafe { Library::find("liburing.so") }.filter(|liburing| {
        hooks::resolve_liburing(liburing);
        // If that fails, it is scanned like any other object.
        redirect(liburing, &[Group::Liburing]).is_ok()
    });
    coverage::prepare(
        [Some(libc), liburing.as_ref()]
            .into_iter()
            .flatten()
            .map(Library::object),
    );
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
