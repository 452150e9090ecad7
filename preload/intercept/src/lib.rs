//! Finds a program's ways to the kernel, and redirects them. It has no socket logic.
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
//! It takes no lock, not even the loader's. Its caller keeps threads and forks apart.

pub mod audit;
mod image;
pub mod loader;
mod object;
mod patch;
pub mod program;
pub mod redirect;
pub mod scan;
mod symbols;
mod text;
pub mod tools;
pub mod uring;

pub use object::Object;
