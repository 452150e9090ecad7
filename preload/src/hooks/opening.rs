//! libc's functions that make descriptors which are of no interest to us, but need [room].
//!
//! One generic hook serves them all: each takes at most five words, even if variadic, and returns
//! one. It is not guarded and has nothing to drop, so libc's function stays as it is to signals
//! and to cancellation. Functions that only open a file for a moment rely on the headroom.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_intercept::redirect::LoadedLibrary;

use super::listing;
use crate::fd::tags;
use crate::lifecycle::fd_room;
use crate::sys::errno;

type Words = [usize; 5];

/// What a function makes. An index is that of an argument.
#[derive(Clone, Copy)]
pub enum Makes {
    /// It returns a descriptor, or -1.
    Fd,
    /// It returns 0 or -1, and writes two descriptors to this array.
    Pair(usize),
    /// `openpty`, which writes the higher descriptor through its second argument.
    Terminal,
    /// As `Fd`, from a template that a failure leaves filled in. The index gives the suffix's length.
    Temporary(Option<usize>),
    /// It returns a `DIR`, or null.
    Directory,
    /// It returns -1 or a count, and leaves nothing open.
    Status,
    /// It returns a pointer or null, and leaves nothing open.
    Pointer,
    /// `scandir`, or with the index of the path `scandirat`.
    List(usize),
    /// It walks the path in its first argument, and the index gives how many directories it may keep open.
    Walk(Option<usize>),
    /// `fts_open`, which starts a walk of each path in a list that ends with null.
    Walks,
}

use Makes::*;

impl Makes {
    #[inline(always)]
    fn has_failed(self, result: usize) -> bool {
        match self {
            Directory | Pointer | Walks => result == 0,
            // It has called the program back, and so cannot be run again.
            Walk(_) => false,
            _ => result as c_int == -1,
        }
    }

    /// Puts back the six `X`s before the suffix.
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

    /// Makes the call, and again for as long as it fails for lack of numbers that we can free.
    ///
    /// # Safety
    /// `call` must be a function of this kind, with `words` as its arguments.
    #[inline(always)]
    pub unsafe fn run(self, words: Words, call: impl Fn() -> usize) -> usize {
        let (before, mut cleared) = (errno::get(), 0);
        // SAFETY: the caller vouches for the kind, which says what the arguments and the result are.
        unsafe {
            if let (Walk(depth), 1..) = (self, words[0]) {
                crate::lifecycle::fd_listing::before_walk(CStr::from_ptr(words[0] as _));
                depth.inspect(|&at| fd_room::reserve((words[at] as c_int).clamp(1, DEEPEST_WALK)));
            }
            if let (Walks, 1..) = (self, words[0]) {
                let paths = (0..).map(|at| *(words[0] as *const *const c_char).add(at));
                for path in paths.take_while(|path| !path.is_null()) {
                    crate::lifecycle::fd_listing::before_walk(CStr::from_ptr(path));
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
                    let start = if at == 0 {
                        libc::AT_FDCWD
                    } else {
                        words[0] as _
                    };
                    return listing::filter_list(start, words[at] as _, words[at + 1] as _, result);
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
unsafe fn open_by(address: &AtomicUsize, makes: Makes, words: Words) -> usize {
    type Function = unsafe extern "C-unwind" fn(usize, ...) -> usize;
    let [a, b, c, d, e] = words;
    // SAFETY: libc's function ignores the registers that it has no parameter for.
    unsafe {
        let function = std::mem::transmute::<usize, Function>(address.load(Relaxed));
        match tags::has_had_private() {
            true => makes.run(words, || function(a, b, c, d, e)),
            false => function(a, b, c, d, e),
        }
    }
}

/// Aliases such as `open64` are found by their address, and are named only if they have their own.
macro_rules! table {
    ($($makes:expr => $($name:ident)*;)*) => {
        $($(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                pub static ADDRESS: AtomicUsize = AtomicUsize::new(0);

                unsafe extern "C-unwind" fn hook(a: usize, b: usize, c: usize, d: usize, e: usize) -> usize {
                    // SAFETY: the caller keeps the contract of libc's function, which is of this kind.
                    unsafe { open_by(&ADDRESS, $makes, [a, b, c, d, e]) }
                }
                register!(Libc, $name => hook);
            }
        )*)*

        /// Call this before the hooks are installed.
        pub fn resolve(libc: &LoadedLibrary) {
            for (name, address) in [$($((stringify!($name), &$name::ADDRESS),)*)*] {
                address.store(libc.function(name.as_bytes()).unwrap_or(0), Relaxed);
            }
        }
    };
}

table! {
    Fd => open __open_2 __open64_2 openat __openat_2 __openat64_2 creat
        open_by_handle_at open_tree fsopen fsmount fspick
        eventfd timerfd_create signalfd inotify_init inotify_init1 fanotify_init memfd_create pidfd_open
        shm_open mq_open __mq_open_2 posix_openpt getpt rresvport rresvport_af;
    Pair(0) => pipe pipe2;
    Pair(3) => socketpair;
    Terminal => openpty;
    Temporary(None) => mkstemp mkostemp;
    Temporary(Some(1)) => mkstemps mkostemps;
    Directory => opendir;
    Status => getifaddrs lckpwdf;
    Pointer => sem_open if_nameindex;
    List(0) => scandir;
    List(1) => scandirat;
    Walk(None) => glob;
    Walk(Some(2)) => ftw nftw;
    Walks => fts_open;
}

/// What the system call with this number makes, unless it has a hook of its own.
#[inline]
#[allow(non_upper_case_globals)]
pub fn of_system_call(number: c_long) -> Option<Makes> {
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
