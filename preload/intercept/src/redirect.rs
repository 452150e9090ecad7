//! Puts our hooks in the place of a loaded library's functions, such as libc's.
//!
//! The preloaded library exports nothing. It changes libc's own symbol table in memory, and the
//! words that the loader has already bound to those functions. So every way of finding one gives
//! the hook: the PLT, `dlsym` on any handle, `RTLD_DEEPBIND`, and each alias and version. Another
//! library that defines the same name comes first, as it would before libc, and its `RTLD_NEXT` is
//! the hook. A hook then calls libc itself, so nothing can loop.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};

use elf::abi::{DF_1_INITFIRST, DT_FLAGS_1, PT_TLS, STT_FUNC, STT_GNU_IFUNC};
use rustix::io::{Errno, Result};

use crate::object::Object;
use crate::patch::{self, Store};
use crate::symbols::{self, Binding, Definitions};
use crate::sys;

pub const LIBC: &str = "libc.so.6";

/// The initial capacity for redirected functions. A list that grows touches more pages, and each
/// costs every start-up a fault.
const USUAL_MOVES: usize = 192;

/// The functions that stay bound to the program's allocator: memory that libc allocates for us comes
/// from there, and must go back there.
const ALLOCATOR: [&[u8]; 5] = [b"malloc", b"calloc", b"realloc", b"free", b"posix_memalign"];

/// A function to be called in place of the one with this name. With `__old` after it, the name is that
/// of an old version which has code of its own.
pub struct Hook {
    pub name: &'static str,
    pub function: *const (),
}

// SAFETY: the pointer is to code.
unsafe impl Sync for Hook {}

/// A library that the program was started with, which the loader never unloads.
pub struct LoadedLibrary {
    object: Object,
    definitions: Definitions,
}

/// Every method is for start-up, while there is one thread and nothing is being unloaded.
impl LoadedLibrary {
    /// The first loaded library whose soname starts with `prefix`.
    ///
    /// # Safety
    /// This may be called, and the result used, only at start-up.
    pub unsafe fn find(prefix: &str) -> Option<Self> {
        // SAFETY: the caller vouches that nothing is unloaded.
        let mut objects = unsafe { Object::all() };
        let object = objects.find(|object| sys::starts_with(object.soname(), prefix.as_bytes()))?;
        Some(Self {
            object,
            definitions: Definitions::of(object)?,
        })
    }

    pub fn object(&self) -> Object {
        self.object
    }

    fn loaded_objects(&self) -> impl Iterator<Item = Object> + Clone {
        // SAFETY: the caller of `find` vouches that nothing is unloaded.
        unsafe { Object::all() }
    }

    /// The address of one of the library's functions. After [`Self::redirect`] that is the hook's.
    pub fn function(&self, name: &[u8]) -> Option<usize> {
        let symbol = self.definitions.find(name)?;
        let address = self.object.address_of(symbol);
        match symbols::kind(symbol) {
            STT_FUNC => Some(address),
            // SAFETY: this is how the loader calls a resolver. With no capabilities in its first
            // argument, one for Arm chooses a version that every processor can run.
            STT_GNU_IFUNC => Some(unsafe {
                std::mem::transmute::<usize, extern "C" fn(u64, usize) -> usize>(address)(0, 0)
            }),
            _ => None,
        }
    }

    /// Whether our constructor runs before all others, so that none can have kept the address of one
    /// of this library's functions. The loader starts with the last object that asks to be first.
    pub fn is_initialised_after_us(&self) -> bool {
        let later = self.loaded_objects().skip_while(|object| !object.is_ours());
        let flags = |object: Object| object.tag(DT_FLAGS_1).unwrap_or(0) as i64;
        let is_first = |object| flags(object) & DF_1_INITFIRST != 0;
        // An object that comes after libc may have been loaded by `dlopen`.
        later.clone().any(|object| object == self.object) && !later.skip(1).any(is_first)
    }

    /// Binds our own references to this library's functions, where another object has defined the
    /// same names. Until this returns, nothing may call libc, or allocate, which could call `memcpy`.
    pub fn bind_own_references(&self) -> Result<()> {
        let ours = self.loaded_objects().find(|object| object.is_ours());
        let ours = ours.ok_or(Errno::NOENT)?;
        let bind = |binding: Binding| {
            let is = |name: &&[u8]| sys::is_same(ours.name(binding.symbol), name);
            let own = if is(&&b"dlsym"[..]) {
                Some((find_in_libc as *const ()).addr())
            } else if self.object.has_code_at(binding.target()) || ALLOCATOR.iter().any(is) {
                None
            } else {
                self.function(ours.name(binding.symbol))
            };
            // SAFETY: the slot is ours and writable, and gets the function that it was meant to have.
            own.inspect(|&address| unsafe { (binding.slot as *mut usize).write(address) });
        };
        let relro = patch::relro(ours).ok_or(Errno::NOEXEC)?;
        // SAFETY: the loader has made those pages read-only.
        unsafe { patch::while_writable(relro, || ours.each_binding(bind)) }
    }

    /// Redirects each function of this library that a hook names. After an error, only some may have
    /// been redirected.
    ///
    /// # Safety
    /// Each hook must have the type of the function that it names.
    pub unsafe fn redirect<'a>(&self, hooks: impl Iterator<Item = &'a Hook>) -> Result<()> {
        let mut moves = Vec::with_capacity(USUAL_MOVES);
        for hook in hooks {
            if let Some(symbol) = self.definitions.find(hook.name.as_bytes()) {
                moves.push((self.object.address_of(symbol), hook.function.addr()));
            }
        }
        moves.sort_unstable();
        let (Some(&(lowest, _)), Some(&(highest, _))) = (moves.first(), moves.last()) else {
            return Ok(());
        };
        // Going by address finds each function's aliases too.
        let hook_for = |address: usize| {
            let moves = Some(&moves).filter(|_| (lowest..=highest).contains(&address))?;
            let index = moves.binary_search_by_key(&address, |&(from, _)| from);
            Some(moves[index.ok()?].1)
        };
        let functions = self.definitions.all().iter();
        let entries = functions
            .filter(|symbol| symbols::kind(symbol) == STT_FUNC)
            .filter_map(|symbol| {
                let hook = hook_for(self.object.address_of(symbol))?;
                let entry = (&raw const symbol.st_value).expose_provenance();
                Some((entry, hook.wrapping_sub(self.object.bias())))
            });
        let mut stores = Vec::with_capacity(USUAL_MOVES);
        stores.extend(entries);
        // SAFETY: the caller vouches that each hook can stand for its function.
        unsafe {
            patch::store(self.object, stores)?;
            for object in self.loaded_objects().filter(|object| !object.is_ours()) {
                let mut stores = Vec::new();
                object.each_binding(|binding| {
                    stores.extend(hook_for(binding.target()).map(|hook| (binding.slot, hook)));
                });
                stores.extend(thread_copies(object, &stores));
                patch::store(object, stores)?;
            }
        }
        Ok(())
    }
}

/// Our `dlsym`. rustix finds `getauxval` with it, and would otherwise get the program's.
unsafe extern "C" fn find_in_libc(handle: *mut c_void, name: *const c_char) -> usize {
    // SAFETY: the search ends at libc, before any object that can be unloaded. The name is a string.
    let (libc, name) = unsafe { (LoadedLibrary::find(LIBC), CStr::from_ptr(name).to_bytes()) };
    let libc = libc.filter(|_| handle == libc::RTLD_DEFAULT);
    libc.and_then(|libc| libc.function(name)).unwrap_or(0)
}

/// Repeats stores to an object's TLS template in the calling thread's own copy, which was made before
/// we ran.
fn thread_copies(object: Object, stores: &[Store]) -> Vec<Store> {
    let segments = stores.first().and_then(|_| object.segments());
    let mut templates = segments.into_iter().flatten();
    let Some(template) = templates.find(|segment| segment.p_type == PT_TLS) else {
        return Vec::new();
    };
    // Zeroed thread data takes no room in the object, so other data has the same addresses.
    let start = object.extent(template).start;
    let copy = |&(slot, value): &Store| {
        let offset = slot.checked_sub(start)?;
        let is_in_template = offset < template.p_filesz as usize;
        let data = is_in_template.then(|| object.thread_data())??;
        Some((data + offset, value))
    };
    stores.iter().filter_map(copy).collect()
}
