//! The fork generation: a count of the forks that led to this process. A pid cannot tell a child
//! from its ancestors: it is reused, and process 1 has the same one as its child in a new PID
//! namespace.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceRef;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::process::{Pid, getpid};

/// The generation, in a page that the kernel zeroes in a child however that was forked. Lock-free,
/// and so safe under signals.
static CURRENT: OnceRef<'static, AtomicU32> = OnceRef::new();
/// The highest generation so far, which a child inherits.
static HIGHEST: AtomicU32 = AtomicU32::new(0);
/// Replaces the page if that cannot be mapped, which leaves only the pid to go by.
static NEVER_ZEROED: AtomicU32 = AtomicU32::new(0);

#[cold]
fn map_page() -> &'static AtomicU32 {
    let (len, access) = (size_of::<AtomicU32>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new and zeroed, and is never unmapped.
    unsafe {
        mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)
            .and_then(|page| madvise(page, len, Advice::LinuxWipeOnFork).map(|()| &*page.cast()))
            .unwrap_or(&NEVER_ZEROED)
    }
}

/// This process's generation: never zero, and higher than in any ancestor. Siblings may have the
/// same one, and a `vfork` child has its parent's. Only the first call makes a system call.
pub fn generation() -> u32 {
    let current = CURRENT.get_or_init(map_page);
    if current.load(Relaxed) == 0 {
        let next = HIGHEST.fetch_add(1, Relaxed) + 1;
        let _ = current.compare_exchange(0, next, Relaxed, Relaxed);
    }
    current.load(Relaxed)
}

/// A remembered generation, which tells a process from its forked descendants with one load.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration {
    word: &'static AtomicU32,
    generation: u32,
    /// Set only if there is no page that a fork zeroes. `generation` then never matches.
    fallback: Option<Pid>,
}

impl ForkGeneration {
    pub fn current() -> Self {
        let (generation, word) = (generation(), CURRENT.get_or_init(map_page));
        let fallback = ptr::eq(word, &NEVER_ZEROED).then(getpid);
        Self {
            word,
            generation: fallback.map_or(generation, |_| 0),
            fallback,
        }
    }

    /// False in a child that was forked after [`Self::current`] returned.
    #[inline]
    pub fn is_current(self) -> bool {
        self.word.load(Relaxed) == self.generation
            || self.fallback.is_some_and(|pid| pid == getpid())
    }
}
