//! Detects the debugging tools that run inside a process, valgrind and the sanitizers, by the symbols that
//! they define. Each limits what the preloaded library may do.
#![allow(unsafe_code)]

use crate::object::Object;
use crate::symbols::Definitions;

/// Valgrind's name for a replacement of libc's `malloc`. Its profilers, such as callgrind, have none.
const VALGRIND_MALLOC: &[u8] = b"_vgr10010ZU_libcZdsoZa_malloc";
/// Valgrind loads an object that defines this under each of its tools.
const VALGRIND_CORE: &[u8] = b"_vgnU_freeres";
/// Every sanitizer's runtime defines this.
const SANITIZER: &[u8] = b"__sanitizer_set_report_path";
/// A runtime that is linked into the program exports only the functions that it replaces.
const INTERCEPTED: [&[u8]; 3] = [b"malloc", b"pthread_create", b"sigaction"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    /// A valgrind tool that follows memory: memcheck, helgrind, DRD, massif or DHAT.
    Valgrind,
    /// A sanitizer, whose runtime is in this object.
    Sanitizer(Object),
}

/// The first [`Tool`] in the process, and whether it runs under any valgrind tool, profilers included.
///
/// # Safety
/// This may be called, and the result used, only at start-up.
pub unsafe fn detect() -> (Option<Tool>, bool) {
    let (mut tool, mut is_under_valgrind) = (None, false);
    // SAFETY: nothing is unloaded at start-up.
    for object in unsafe { Object::all() } {
        let Some(definitions) = Definitions::of(object) else {
            continue;
        };
        let defines = |name: &&[u8]| definitions.find(name).is_some();
        is_under_valgrind |= defines(&VALGRIND_CORE);
        if defines(&VALGRIND_MALLOC) {
            tool.get_or_insert(Tool::Valgrind);
        } else if defines(&SANITIZER) || object.is_program() && INTERCEPTED.iter().all(defines) {
            tool.get_or_insert(Tool::Sanitizer(object));
        }
    }
    (tool, is_under_valgrind)
}

impl Tool {
    /// Moves our library behind a sanitizer's runtime in the loader's list. AddressSanitizer refuses to
    /// start unless it is first there, in case another library defines its functions. Ours defines none.
    ///
    /// # Safety
    /// As for [`detect`].
    pub unsafe fn move_library_behind(self) {
        let Self::Sanitizer(runtime) = self else {
            return;
        };
        // SAFETY: there is one thread, and the loader is not walking its list.
        unsafe {
            let mut before = Object::all().take_while(|&object| object != runtime);
            if let Some(ours) = before.find(|object| object.is_ours()) {
                ours.move_behind(runtime);
            }
        }
    }
}
