//! Raw system calls, for those that rustix lacks or makes in another way than a seccomp filter expects.

/// A system call's six arguments, with zero for those that are left out.
macro_rules! words {
    ($($word:expr),*) => {{
        let (mut words, given) = ([0usize; 6], [$($word as usize),*]);
        words[..given.len()].copy_from_slice(&given);
        words
    }};
}
pub(crate) use words;

/// Makes a system call through libc's `syscall`, which is no cancellation point. Gives a `Result<usize>`,
/// and sets `errno` on failure. It is unsafe unless the arguments are valid for that call.
macro_rules! syscall {
    ($number:expr $(, $word:expr)*) => {{
        let [a, b, c, d, e, f] = $crate::sys::syscall::words![$($word),*];
        $crate::sys::errno::from_c($crate::sys::direct::syscall($number, a, b, c, d, e, f))
    }};
}
pub(crate) use syscall;
