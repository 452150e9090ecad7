//! The functions that replace libc's. Each converts its arguments, delegates, and sets `errno`.
//!
//! For a descriptor that is not ours, a hook does one lock-free look-up and calls libc. Pointers
//! are trusted as libc's contract allows, except that a null one gives the kernel's own error.
#![allow(unsafe_code)]

/// Defines hooks under their C names, each with any other names that libc has for it. They are
/// `C-unwind` and catch nothing, so that `pthread_cancel` and a signal handler can leave them.
macro_rules! hooks {
    ($(
        $(#[$note:meta])*
        fn $name:ident $(| $alias:ident)* ($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block
    )*) => {$(
        hooks!(@define $(#[$note])* $name [$($alias)*] ($($argument: $kind),*) [$($result)?] $body);
    )*};
    (@define $(#[$note:meta])* $name:ident [] ($($argument:ident: $kind:ty),*) [$($result:ty)?] $body:block) => {
        $(#[$note])*
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, non_snake_case)]
        pub unsafe extern "C-unwind" fn $name($($argument: $kind),*) $(-> $result)? {
            // SAFETY: the caller keeps the contract of libc's function of this name, which is all
            // that a hook's body relies on.
            unsafe { $body }
        }
    };
    (@define $(#[$note:meta])* $name:ident [$alias:ident $($others:ident)*] ($($argument:ident: $kind:ty),*) [$($result:ty)?] $body:block) => {
        hooks!(@define $alias [] ($($argument: $kind),*) [$($result)?] { $name($($argument),*) });
        hooks!(@define $(#[$note])* $name [$($others)*] ($($argument: $kind),*) [$($result)?] $body);
    };
}

/// As `hooks!`, for calls that concern us only if their first argument is a socket of ours. Any
/// other descriptor goes to libc by a jump. A frame of ours would have to be returned through, and
/// just after a system call that return is mispredicted, which costs more than the look-up.
macro_rules! socket_hooks {
    ($(
        $(#[$note:meta])*
        fn $name:ident ($fd:ident: c_int $(, $argument:ident: $kind:ty)*) -> $result:ty $body:block
    )*) => {$(
        hooks! {
            $(#[$note])*
            fn $name($fd: c_int $(, $argument: $kind)*) -> $result {
                #[inline(never)]
                unsafe extern "C-unwind" fn on_socket($fd: c_int $(, $argument: $kind)*) -> $result {
                    // SAFETY: as for any hook.
                    unsafe { $body }
                }
                match crate::descriptors::is_socket($fd) {
                    true => on_socket($fd $(, $argument)*),
                    false => crate::runtime::real::$name($fd $(, $argument)*),
                }
            }
        }
    )*};
}

mod addresses;
mod credentials;
mod descriptors;
mod epoll;
mod exec;
mod fortified;
mod polling;
mod processes;
mod receive;
mod records;
mod send;
mod signals;
mod sockets;
mod stdio;
mod syscall;
mod variadic;
mod vectors;
