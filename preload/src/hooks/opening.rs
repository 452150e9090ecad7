//! libc functions that open fds which the library does not track. The library's private fds must not make
//! them fail with `EMFILE`, so the hooks [make room](fd_room) and retry.
//!
//! One generic hook serves them all: each takes at most five words, even if variadic, and returns one. The
//! hook defers no signal and has nothing to drop, so signals and cancellation work as in libc. Functions that
//! only open a file for a moment rely on the fds that are kept free.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::AT_FDCWD;

use super::listing;
use crate::fd::tags;
use crate::lifecycle::{fd_listing, fd_room};
use crate::sys::errno;

type Words = [usize; 5];

/// How a function reports the fds that it opens. An index is that of an argument.
#[derive(Clone, Copy)]
pub enum Opener {
    /// Returns an fd, or -1.
    Fd,
    /// Returns 0 or -1, and writes two fds to the array at this index.
    Pair(usize),
    /// `openpty`, which writes the higher fd through its second argument.
    Terminal,
    /// As `Fd`, from a template that a failure leaves filled in. The index gives the suffix's length.
    Temporary(Option<usize>),
    /// Returns a `DIR`, or null.
    Directory,
    /// Returns -1 or a count, and leaves nothing open.
    Status,
    /// Returns a pointer or null, and leaves nothing open.
    Pointer,
    /// `scandir`, or with the index of the path `scandirat`.
    List(usize),
    /// Walks the path in its first argument. The index gives how many directories it may keep open.
    Walk(Option<usize>),
    /// `fts_open`, which starts a walk of each path in a list that ends with null.
    Walks,
}

use Opener::*;

impl Opener {
    #[inline(always)]
    fn has_failed(self, result: usize) -> bool {
        match self {
            Directory | Pointer | Walks => result == 0,
            // A walk has called the program back, and so cannot be run again.
            Walk(_) => false,
            _ => result as c_int == -1,
        }
    }

    /// Restores the six `X`s in a temporary file's template.
    unsafe fn prepare_retry(self, words: &Words) {
        if let Temporary(suffix) = self {
            let (template, suffix) = (words[0] as *mut c_char, suffix.map_or(0, |at| words[at]));
            // SAFETY: libc has checked the template's length, and written there itself.
            unsafe {
                let end = CStr::from_ptr(template).count_bytes() - suffix as c_int as usize;
                template.add(end - 6).write_bytes(b'X', 6);
            }
        }
    }

    /// Makes the call, and repeats it for as long as it fails with `EMFILE` and private fds can be closed.
    ///
    /// # Safety
    /// `call` must be a function of this kind, with `words` as its arguments.
    #[inline(always)]
    pub unsafe fn run(self, words: Words, call: impl Fn() -> usize) -> usize {
        let (before, mut cleared) = (errno::get(), 0);
        // SAFETY: the caller vouches for the kind, which says what the arguments and the result are.
        unsafe {
            if let (Walk(depth), 1..) = (self, words[0]) {
                fd_listing::before_walk(CStr::from_ptr(words[0] as _));
                depth.inspect(|&at| fd_room::reserve((words[at] as c_int).clamp(1, DEEPEST_WALK)));
            }
            if let (Walks, 1..) = (self, words[0]) {
                let paths = (0..).map(|at| *(words[0] as *const *const c_char).add(at));
                for path in paths.take_while(|path| !path.is_null()) {
                    fd_listing::before_walk(CStr::from_ptr(path));
                }
            }
            let mut result = call();
            while self.has_failed(result) {
                if errno::get() != libc::EMFILE || !fd_room::clear_more(&mut cleared) {
                    return result;
                }
                self.prepare_retry(&words);
                errno::set(before);
                result = call();
            }
            match self {
                Fd | Temporary(_) => fd_room::note_new(result as c_int),
                Pair(at) => fd_room::note_new((words[at] as *const c_int).add(1).read_unaligned()),
                Terminal => fd_room::note_new(*(words[1] as *const c_int)),
                Directory => fd_room::note_new(libc::dirfd(result as _)),
                List(at) => {
                    let start = if at == 0 { AT_FDCWD } else { words[0] as _ };
                    let (path, list) = (words[at] as _, words[at + 1] as _);
                    return listing::filter_list((start, path), list, result);
                }
                Status | Pointer | Walk(_) | Walks => {}
            }
            result
        }
    }
}

/// Programs often allow a walk far more directories than any tree is deep.
const DEEPEST_WALK: c_int = 256;

#[inline(always)]
unsafe fn open_by(address: &AtomicUsize, words: Words, opener: Opener) -> usize {
    type Function = unsafe extern "C-unwind" fn(usize, ...) -> usize;
    let [a, b, c, d, e] = words;
    // SAFETY: libc's function ignores the registers that it has no parameter for.
    unsafe {
        let function = std::mem::transmute::<usize, Function>(address.load(Relaxed));
        match tags::has_had_private() {
            true => opener.run(words, || function(a, b, c, d, e)),
            false => function(a, b, c, d, e),
        }
    }
}

// Aliases such as `open64` are found by their address, and are named only if they have their own.
untyped_hooks! {
    Libc, (a, b, c, d, e);
    open_by(Fd) => open __open_2 __open64_2 openat __openat_2 __openat64_2 creat
        open_by_handle_at open_tree fsopen fsmount fspick
        eventfd timerfd_create signalfd inotify_init inotify_init1 fanotify_init memfd_create pidfd_open
        shm_open mq_open __mq_open_2 posix_openpt getpt rresvport rresvport_af;
    open_by(Pair(0)) => pipe pipe2;
    open_by(Pair(3)) => socketpair;
    open_by(Terminal) => openpty;
    open_by(Temporary(None)) => mkstemp mkostemp;
    open_by(Temporary(Some(1))) => mkstemps mkostemps;
    open_by(Directory) => opendir;
    open_by(Status) => getifaddrs lckpwdf;
    open_by(Pointer) => sem_open if_nameindex;
    open_by(List(0)) => scandir;
    open_by(List(1)) => scandirat;
    open_by(Walk(None)) => glob;
    open_by(Walk(Some(2))) => ftw nftw;
    open_by(Walks) => fts_open;
}

/// How the system call with this number opens fds, unless it has a hook of its own.
#[inline]
#[allow(non_upper_case_globals)]
pub fn of_system_call(number: c_long) -> Option<Opener> {
    use libc::*;
    Some(match number {
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_creat | SYS_eventfd | SYS_signalfd | SYS_inotify_init => Fd,
        #[cfg(target_arch = "x86_64")]
        SYS_pipe => Pair(0),
        SYS_openat | SYS_openat2 | SYS_open_by_handle_at | SYS_open_tree => Fd,
        SYS_fsopen | SYS_fsmount | SYS_fspick | SYS_mq_open => Fd,
        SYS_eventfd2 | SYS_timerfd_create | SYS_signalfd4 | SYS_inotify_init1 => Fd,
        SYS_fanotify_init | SYS_memfd_create | SYS_memfd_secret | SYS_pidfd_open => Fd,
        SYS_userfaultfd | SYS_perf_event_open | SYS_bpf | SYS_landlock_create_ruleset => Fd,
        SYS_pipe2 => Pair(0),
        SYS_socketpair => Pair(3),
        _ => return None,
    })
}
