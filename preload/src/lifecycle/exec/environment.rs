//! Takes the library out of `LD_PRELOAD` for a new program whose loader cannot load it.
//!
//! This happens even while the library is switched off, and may run in a `vfork` child or a signal handler.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::{ptr, slice};

use once_cell::race::OnceBox;
use rsocket_intercept::program::{PreloadLibrary, Program, Verdict, preload_list};
use rustix::fs::CWD;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use zerocopy::IntoBytes;

use super::actions::FileActions;
use crate::runtime::log::{Level, log};
use crate::runtime::process::is_vfork_child;
use crate::runtime::real::Strings;
use crate::runtime::{sandbox, stack};

const PRELOAD: &[u8] = b"LD_PRELOAD=";

/// The names of the library's own file. Set at start-up, and only read after that.
pub(super) static LIBRARY: OnceBox<PreloadLibrary<'static>> = OnceBox::new();

/// Runs at start-up, since `dladdr` is not safe in a signal handler.
pub fn note_own_name() {
    if let Some(library) = PreloadLibrary::loaded() {
        let _ = LIBRARY.set(Box::new(library));
    }
}

/// An array of C strings that ends in a null pointer.
#[derive(Clone, Copy)]
pub struct Environment<'a>(Strings, PhantomData<&'a CStr>);

impl<'a> Environment<'a> {
    /// # Safety
    /// `strings` must be as `execve` takes it, for as long as the result is used.
    pub unsafe fn new(strings: Strings) -> Self {
        Self(strings, PhantomData)
    }

    pub(super) fn variables(self) -> impl Iterator<Item = &'a CStr> {
        let indexes = (0..).take_while(move |_| !self.0.is_null());
        // SAFETY: `new`'s caller vouches for the array, and nothing past its end is read.
        indexes.map_while(move |index| unsafe {
            let variable: *const c_char = *self.0.add(index);
            (!variable.is_null()).then(|| CStr::from_ptr(variable))
        })
    }

    pub fn path(self) -> Option<&'a [u8]> {
        self.variables()
            .find_map(|variable| variable.to_bytes().strip_prefix(b"PATH="))
    }

    /// Calls `start` with the environment that `program` should get: this one, or a copy without the library.
    pub fn adapt_to<T>(
        self,
        program: Option<Program<'_>>,
        actions: FileActions<'_>,
        mut start: impl FnMut(Strings) -> T,
    ) -> T {
        let (Some(library), Some(program)) = (LIBRARY.get(), program) else {
            return start(self.0);
        };
        let names_library = |variable: &&CStr| list_with(library, variable).is_some();
        let lists = self.variables().filter(names_library);
        let list_bytes: usize = lists.map(|variable| variable.count_bytes() + 1).sum();
        if list_bytes == 0
            || sandbox::may_have_kill_filter()
            || !stack::run(|| is_unloadable(library, program, actions))
        {
            return start(self.0);
        }
        let slots = self.variables().count() + 1;
        let words = slots + list_bytes.div_ceil(size_of::<usize>());
        with_scratch(words, &mut |scratch| {
            start(self.copy_without(library, scratch, slots).unwrap_or(self.0))
        })
    }

    /// Copies the environment without the library. `scratch` must be zeroed: its first `slots` words become
    /// the array, and the rest hold the new `LD_PRELOAD` values.
    fn copy_without(
        self,
        library: &PreloadLibrary<'_>,
        scratch: &mut [usize],
        slots: usize,
    ) -> Option<Strings> {
        let (array, text) = scratch.split_at_mut_checked(slots)?;
        let (mut free_slots, mut text) = (array.iter_mut().take(slots - 1), text.as_mut_bytes());
        for variable in self.variables() {
            let Some(list) = list_with(library, variable) else {
                *free_slots.next()? = variable.as_ptr().expose_provenance();
                continue;
            };
            let (copy, mut len) = (text.split_off_mut(..=variable.count_bytes())?, 0);
            for entry in preload_list::entries(list).filter(|entry| !library.is_named_by(entry)) {
                for part in [if len == 0 { PRELOAD } else { b":" }, entry] {
                    copy.get_mut(len..len + part.len())?.copy_from_slice(part);
                    len += part.len();
                }
            }
            if len > 0 {
                *free_slots.next()? = copy.as_ptr().expose_provenance();
            }
        }
        Some(array.as_ptr().cast())
    }
}

/// The value of `variable`, if it is an `LD_PRELOAD` that names the library.
fn list_with<'a>(library: &PreloadLibrary<'_>, variable: &'a CStr) -> Option<&'a [u8]> {
    let list = variable.to_bytes().strip_prefix(PRELOAD)?;
    let is_named = preload_list::entries(list).any(|entry| library.is_named_by(entry));
    is_named.then_some(list)
}

/// Whether `program`'s loader would refuse the library. Logs the reason if so.
fn is_unloadable(library: &PreloadLibrary, program: Program, actions: FileActions) -> bool {
    let Ok(cwd) = actions.open_cwd() else {
        return false;
    };
    let verdict = library.check_program(cwd.as_ref().map_or(CWD, AsFd::as_fd), program, |_, _| {});
    let Verdict::Unloadable(why) = verdict else {
        return false;
    };
    let (Program::Path(name) | Program::At(_, name) | Program::Search(name, _)) = program;
    let message = format_args!("{name:?} starts without the library, because it {why}");
    log(Level::Info, message);
    true
}

/// Lends `work` at least `words` zeroed words, or none if there is no memory.
///
/// A mapping that a `vfork` child made would stay in its parent, so that child uses the library's stack.
fn with_scratch<T>(words: usize, work: &mut dyn FnMut(&mut [usize]) -> T) -> T {
    let spare = stack::spare_words();
    let on_stack = |work: &mut dyn FnMut(&mut [usize]) -> T| {
        // SAFETY: the words are this thread's, and no frame reaches them.
        let scratch = unsafe { &mut *spare }.get_mut(..words).unwrap_or_default();
        scratch.fill(0);
        work(scratch)
    };
    if words <= spare.len() && is_vfork_child() {
        return on_stack(work);
    }
    let bytes = words * size_of::<usize>();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and zeroed, and `work` cannot keep the slice.
    unsafe {
        let Ok(pages) = mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) else {
            return on_stack(work);
        };
        let result = work(slice::from_raw_parts_mut(pages.cast(), words));
        let _ = munmap(pages, bytes);
        result
    }
}
