//! The environment and the name that the program was started with.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::direct::Strings;

unsafe extern "C" {
    safe static environ: AtomicPtr<*const c_char>;
    safe static program_invocation_name: AtomicPtr<c_char>;
}

/// Sets the two variables that we read, and that libc's own constructor has yet to set.
///
/// # Safety
/// The lists must be those that the process was started with.
pub unsafe fn publish_environment(arguments: Strings, environment: Strings) {
    if environ.load(Relaxed).is_null() {
        environ.store(environment.cast_mut(), Relaxed);
        // SAFETY: the list has at least the null that ends it.
        if let Some(name) = unsafe { arguments.read().as_ref() } {
            program_invocation_name.store(std::ptr::from_ref(name).cast_mut(), Relaxed);
        }
    }
}

/// The paths that this program goes by: the one that was executed, its first argument, and its file.
pub fn program_paths() -> Vec<String> {
    // SAFETY: each is null, or a string that lasts as long as the process.
    let given = unsafe {
        let executed = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        [executed, program_invocation_name.load(Relaxed)]
            .map(|path| (!path.is_null()).then(|| CStr::from_ptr(path)))
    };
    let file = rustix::fs::readlink(c"/proc/self/exe", Vec::new()).ok();
    let paths = given.into_iter().chain([file.as_deref()]).flatten();
    paths.map(|path| path.to_string_lossy().into()).collect()
}
