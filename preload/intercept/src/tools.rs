//! The debugging tools that run inside a process, which are known by the symbols that they define.
#![allow(unsafe_code)]

use crate::object::Object;
use crate::symbols::Definitions;

/// Valgrind's name for a replacement of libc's `malloc`. Its profilers, such as callgrind, have none.
const VALGRIND_MALLOC: &[u8] = b"_vgr10010ZU_libcZdsoZa_malloc";
/// Valgrind loads an object with this name under each of its tools.
const VALGRIND_CORE: &[u8] = b"_vgnU_freeres";
/// Every sanitizer's runtime has it.
const SANITIZER: &[u8] = b"__sanitizer_set_report_path";
/// A runtime that is linked into the program exports only the functions that it replaces.
const INTERCEPTED: [&[u8]; 3] = [b"malloc", b"pthread_create", b"sigaction"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    /// One of valgrind's that follow memory: memcheck, helgrind, DRD, massif or DHAT.
    Valgrind,
    /// The object holds the runtime.
    Sanitizer(Object),
}

/// # Safety
/// It may be called only at start-up.
pub unsafe fn is_under_valgrind() -> bool {
    // SAFETY: nothing is unloaded at start-up.
    let mut all = unsafe { Object::all() }.filter_map(Definitions::of);
    all.any(|definitions| definitions.find(VALGRIND_CORE).is_some())
}

impl Tool {
    /// # Safety
    /// It may be called, and the result used, only at start-up.
    pub unsafe fn find() -> Option<Self> {
        // SAFETY: nothing is unloaded at start-up.
        unsafe { Object::all() }.find_map(|object| {
            let definitions = Definitions::of(object)?;
            let defines = |name: &&[u8]| definitions.find(name).is_some();
            if defines(&VALGRIND_MALLOC) {
                return Some(Self::Valgrind);
            }
            let is_linked_in = object.is_program() && INTERCEPTED.iter().all(defines);
            (is_linked_in || defines(&SANITIZER)).then_some(Self::Sanitizer(object))
        })
    }

    /// AddressSanitizer refuses to start unless it is the first library in the loader's list, lest
    /// another define its functions. This library defines none, so it can give up its place.
    ///
    /// # Safety
    /// As for [`Self::find`].
    pub unsafe fn yield_place(self) {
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
