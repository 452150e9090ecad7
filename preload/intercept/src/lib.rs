//! Finds every way in which a program can reach the kernel, so that the preloaded library can redirect it
//! or else leave the program's connections on TCP. The crate has no socket logic, and defines no hook.
//!
//! | way | module |
//! |---|---|
//! | libc's functions, however they are found | [`redirect`] |
//! | system call instructions in other objects | [`scan`], which [`audit`] runs on each loaded object |
//! | objects that are loaded later | [`loader`] |
//! | io_uring's submission queue | [`uring`] |
//! | a new program, whose loader may refuse the library | [`program`] |
//!
//! [`tools`] finds the sanitizers and valgrind.
//!
//! Nothing here waits for a lock, not even the dynamic loader's. The caller keeps threads and forks apart.

pub mod audit;
mod image;
pub mod loader;
mod object;
mod patch;
pub mod program;
pub mod redirect;
pub mod scan;
mod symbols;
mod sys;
pub mod tools;
pub mod uring;

pub use object::Object;
