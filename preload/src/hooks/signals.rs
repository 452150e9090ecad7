//! Installing signal handlers. The program is always told of its own, never of our trampoline.

use std::ptr;

use libc::{c_int, sighandler_t};

use crate::runtime::real;
use crate::runtime::signals::{self, Installed};
use crate::sys::errno;

/// For the older calls, which choose their own flags.
fn install(signal: c_int, kernel: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let before = Installed::on(signal);
    let previous = kernel();
    if previous != libc::SIG_ERR {
        errno::kept(|| signals::wrap_installed(signal));
    }
    before.unwrap_handler(previous)
}

hooks! {
    fn sigaction | __sigaction(signal: c_int, action: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        let before = Installed::on(signal);
        let wrapped = action.as_ref().and_then(|&action| errno::kept(|| signals::wrap(signal, action)));
        let result = real::sigaction(signal, wrapped.as_ref().map_or(action, ptr::from_ref), old);
        if let (0, Some(old)) = (result, old.as_mut()) {
            before.unwrap_action(old);
        }
        result
    }

    fn signal | bsd_signal | ssignal(number: c_int, handler: sighandler_t) -> sighandler_t {
        install(number, || real::signal(number, handler))
    }

    fn sysv_signal | __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        install(signal, || real::sysv_signal(signal, handler))
    }

    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
        install(signal, || real::sigset(signal, handler))
    }
}
