//! The macros that define hooks, and the list of all hooks, which the linker gathers.
//!
//! Call `hooks!`, `exec_hooks!` and `system_calls!` with parentheses around ordinary functions, so that
//! rustfmt formats them. A body is an `unsafe` block. In it, `libc_function!()` is libc's own function of the
//! hook's name, and `forward!()` calls that with the hook's original arguments, even if they are shadowed.

use rsocket_intercept::redirect::Hook;

/// When a hook is installed, and in which library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// In libc, even while the library is off: the calls that start a program, whose loader may refuse the
    /// library, and those that install a seccomp filter, which may forbid inspecting that program.
    Exec,
    Libc,
    Liburing,
}

pub fn in_groups(groups: &[Group]) -> impl Iterator<Item = &'static Hook> {
    #[allow(improper_ctypes)]
    unsafe extern "C" {
        static __start_rsocket_hooks: (Group, Hook);
        static __stop_rsocket_hooks: (Group, Hook);
    }
    let start = &raw const __start_rsocket_hooks;
    let bytes = (&raw const __stop_rsocket_hooks).addr() - start.addr();
    // SAFETY: the linker has put every registration, and nothing else, between the two symbols.
    let all = unsafe { std::slice::from_raw_parts(start, bytes / size_of::<(Group, Hook)>()) };
    let wanted = all.iter().filter(|(group, _)| groups.contains(group));
    wanted.map(|(_, hook)| hook)
}

/// Has `$function` installed in place of the function `$name`, and of its aliases at the same address.
macro_rules! register {
    ($group:ident, $name:ident => $function:path) => {
        const _: () = {
            use rsocket_intercept::redirect::Hook;

            use crate::hooks::define::Group;
            #[unsafe(link_section = "rsocket_hooks")]
            #[used]
            static REGISTRATION: (Group, Hook) = {
                let (name, function) = (stringify!($name), $function as *const ());
                (Group::$group, Hook { name, function })
            };
        };
    };
}

macro_rules! hook_body {
    ($name:ident($($argument:ident),*) $body:block) => {{
        #[allow(unused_macros)]
        macro_rules! libc_function { () => { crate::runtime::real::$name } }
        #[allow(unused_macros)]
        macro_rules! forward { () => { crate::runtime::real::$name($($argument),*) } }
        // SAFETY: the caller keeps the contract of libc's function of this name, which is all that a
        // hook's body relies on.
        unsafe { $body }
    }};
}

/// Defines and registers hooks for library functions, which defer signals only under our locks.
/// `#[also(a, b)]` defines further hooks with the same signature and body.
///
/// Hooks are `C-unwind` and catch nothing, so that `pthread_cancel` and a signal handler can leave them.
/// They start on the caller's stack, so all that goes deeper than a look-up belongs in
/// [`stack::run`](crate::runtime::stack::run).
macro_rules! hooks {
    (@each $group:ident [$($name:ident)*] $function:tt) => { $(hooks!(@one $group $name $function);)* };
    (@one $group:ident $name:ident [($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)? $body:block]) => {
        #[allow(unused_unsafe, non_snake_case)]
        pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) $(-> $result)? {
            hook_body!($name($($argument),*) $body)
        }
        register!($group, $name => $name);
    };
    (@in $group:ident $(
        $(#[doc = $doc:literal])* $(#[also($($other:ident),*)])?
        fn $name:ident $arguments:tt $(-> $result:ty)? $body:block
    )*) => { $(hooks!(@each $group [$name $($($other)*)?] [$arguments $(-> $result)? $body]);)* };
    ($(#[$($attribute:tt)*])* fn $($rest:tt)*) => { hooks!(@in Libc $(#[$($attribute)*])* fn $($rest)*); };
}

/// As `hooks!`, for [`Group::Exec`].
macro_rules! exec_hooks {
    ($($hooks:tt)*) => { hooks!(@in Exec $($hooks)*); };
}

/// As `hooks!`, for system calls: each is [one step](crate::runtime::signals::call) to signal handlers and
/// to cancellation, and runs on the library's stack. `#[hook(only_if(..), cancels(..))]` gives two conditions:
///
/// - Unless `only_if` holds, the call goes to libc by a jump. A frame of ours would have to be returned
///   through, and just after a system call that return is mispredicted, which costs more than the
///   look-up. Signals are not deferred during this condition, so it must own nothing.
/// - If `cancels` holds, the call is a cancellation point, as glibc's is. `NAME::bare` never is one.
macro_rules! system_calls {
    ($(
        $(#[doc = $doc:literal])* $(#[hook($(only_if($concerns_us:expr))? $(,)? $(cancels($is_point:expr))?)])?
        fn $name:ident($($argument:ident: $kind:ty),* $(,)?) -> $result:ident $body:block
    )*) => {$(
        hooks! {
            fn $name($($argument: $kind),*) -> $result {
                if !(true $($(&& $concerns_us)?)?) {
                    crate::sys::direct::$name($($argument),*)
                } else if false $($(|| $is_point)?)? {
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
                use crate::runtime::signals::{CallKind, call};
                let kind = if IS_POINT { CallKind::CancellationPoint } else { CallKind::Plain };
                // SAFETY: as for any hook.
                call::run(kind, unsafe { Self::closure($($argument),*) }) as $result
            }

            /// A function of its own, so that both forms of `guarded` share one copy of the body.
            #[inline(always)]
            unsafe fn closure($($argument: $kind),*) -> impl FnMut() -> isize {
                // SAFETY: as for any hook.
                move || unsafe { Self::body($($argument),*) } as isize
            }

            #[inline(always)]
            unsafe fn body($($argument: $kind),*) -> $result {
                crate::runtime::signals::call::with_unwind_cleanup(move || hook_body!($name($($argument),*) $body))
            }
        }
    )*};
}

/// Defines hooks that take their arguments as plain words. Each calls the handler before its `=>` with the
/// original function's address, the words, and any argument that the table adds.
macro_rules! untyped_hooks {
    (@one $group:ident $name:ident ($($word:ident),*) [$handler:ident $($extra:expr)?]) => {
        hooks!(@in $group fn $name($($word: usize),*) -> usize {
            $handler(&addresses::$name, [$($word),*] $(, $extra)?)
        });
    };
    (@row $group:ident $words:tt $handler:tt $($name:ident)*) => {
        $(untyped_hooks!(@one $group $name $words $handler);)*
    };
    ($group:ident, $words:tt; $($handler:ident $(($extra:expr))? => $($name:ident)*;)*) => {
        #[allow(non_upper_case_globals)]
        mod addresses {
            use std::sync::atomic::AtomicUsize;
            $($(pub static $name: AtomicUsize = AtomicUsize::new(0);)*)*
        }

        /// Call this before the hooks are installed.
        pub fn resolve_functions(library: &rsocket_intercept::redirect::LoadedLibrary) {
            for (name, address) in [$($((stringify!($name), &addresses::$name),)*)*] {
                address.store(library.function(name.as_bytes()).unwrap_or(0), Relaxed);
            }
        }
        $(untyped_hooks!(@row $group $words [$handler $($extra)?] $($name)*);)*
    };
}
