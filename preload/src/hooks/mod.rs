//! The functions that replace libc's. Each converts its arguments, delegates, and sets `errno`.
//!
//! For a descriptor that is not ours, a hook does one lock-free look-up and calls libc. Pointers
//! are trusted as libc's contract allows, except that a null one gives the kernel's own error.
#![allow(unsafe_code)]

pub use liburing::resolve as resolve_liburing;
pub use opening::resolve as resolve_opening;
use rsocket_intercept::redirect::Hook;

/// When a hook is installed, and in which library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// Even while the library is off: the calls that start a program, whose loader may refuse the
    /// library, and those that install a filter, which may forbid looking at that program.
    Exec,
    Libc,
    Liburing,
}

pub fn of(groups: &[Group]) -> impl Iterator<Item = &'static Hook> {
    #[allow(improper_ctypes)]
    unsafe extern "C" {
        static __start_rsocket_hooks: (Group, Hook);
        static __stop_rsocket_hooks: (Group, Hook);
    }
    let (start, end) = (
        &raw const __start_rsocket_hooks,
        &raw const __stop_rsocket_hooks,
    );
    // SAFETY: the linker has put every registration, and nothing else, between the two.
    let all = unsafe {
        std::slice::from_raw_parts(
            start,
            (end.addr() - start.addr()) / size_of::<(Group, Hook)>(),
        )
    };
    let wanted = all.iter().filter(|(group, _)| groups.contains(group));
    wanted.map(|(_, hook)| hook)
}

/// Has `$function` installed in place of the function `$name`.
macro_rules! register {
    ($group:ident, $name:ident => $function:path) => {
        const _: () = {
            use rsocket_intercept::redirect::Hook;
            #[unsafe(link_section = "rsocket_hooks")]
            #[used]
            static REGISTRATION: (crate::hooks::Group, Hook) = (
                crate::hooks::Group::$group,
                Hook {
                    name: stringify!($name),
                    function: $function as *const (),
                },
            );
        };
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b"
    };
}

/// Defines and registers hooks for library functions, which run unguarded except under our locks.
/// A name after a bar is that of a copy which libc keeps at another address; its plain aliases are
/// found without. Hooks are `C-unwind` and catch nothing, so that `pthread_cancel` and a signal
/// handler can leave them. They start on the caller's stack, so all that goes deeper than a
/// look-up belongs in [`stack::run`](crate::runtime::stack::run).
macro_rules! hooks {
    (in $group:ident; $(
        $(#[$note:meta])*
        fn $name:ident $(| $copy:ident)* ($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$note])*
        #[allow(unused_unsafe, non_snake_case)]
        pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) $(-> $result)? {
            // SAFETY: the caller keeps the contract of libc's function of this name, which is all
            // that a hook's body relies on.
            unsafe { $body }
        }
        register!($group, $name => $name);
        $(register!($group, $copy => $name);)*
    )*};
    ($($hooks:tt)*) => {
        hooks! { in Libc; $($hooks)* }
    };
}

/// As `hooks!`, for system calls: each is [one step](crate::runtime::signals::call) to signal
/// handlers and to cancellation, and runs on the library's stack. It is a cancellation point if the condition after `cancels` holds,
/// as glibc's is, and never when it is called as `NAME::bare`.
///
/// Unless the condition after `where` holds, the call goes to libc by a jump. A frame of ours would
/// have to be returned through, and just after a system call that return is mispredicted, which
/// costs more than the look-up. The condition is not guarded, so it must own nothing.
macro_rules! system_calls {
    ($(
        $(#[$note:meta])*
        fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ident $(where ($concerns_us:expr))? $(cancels ($is_point:expr))? $body:block
    )*) => {$(
        hooks! {
            $(#[$note])*
            fn $name($($argument: $kind),*) -> $result {
                if !(true $(&& $concerns_us)?) {
                    crate::sys::direct::$name($($argument),*)
                } else if false $(|| $is_point)? {
                    $name::guarded::<true>($($argument),*)
                } else {
                    $name::guarded::<false>($($argument),*)
                }
            }
        }

        #[allow(non_camel_case_types)]
        pub enum $name {}

        #[allow(unused_unsafe, dead_code)]
        impl $name {
            pub unsafe fn bare($($argument: $kind),*) -> $result {
                // SAFETY: as for any hook.
                unsafe { Self::guarded::<false>($($argument),*) }
            }

            #[inline(never)]
            unsafe fn guarded<const IS_POINT: bool>($($argument: $kind),*) -> $result {
                use crate::runtime::signals::CallKind;
                use crate::runtime::signals::call::run;
                let kind = if IS_POINT { CallKind::CancellationPoint } else { CallKind::Plain };
                // SAFETY: as for any hook.
                run(kind, unsafe { Self::closure($($argument),*) }) as $result
            }

            /// It is apart from `guarded`, so that both forms of that share one copy of the body.
            #[inline(always)]
            unsafe fn closure($($argument: $kind),*) -> impl FnMut() -> isize {
                // SAFETY: as for any hook.
                move || unsafe { Self::body($($argument),*) } as isize
            }

            #[inline(always)]
            unsafe fn body($($argument: $kind),*) -> $result {
                // SAFETY: as for any hook.
                crate::runtime::signals::call::with_unwind_cleanup(move || unsafe { $body })
            }
        }
    )*};
}

mod addresses;
mod children;
mod credentials;
mod descriptors;
mod epoll;
mod exec;
mod fortified;
mod internal;
mod liburing;
mod limits;
mod listing;
mod namespaces;
mod opening;
mod options;
mod passed;
mod polling;
mod processes;
mod queues;
mod real_addresses;
mod receive;
mod records;
mod send;
mod signals;
mod sleeps;
mod sockets;
mod stdio;
mod syscall;
mod variadic;
mod vectors;
