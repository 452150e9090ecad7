//! Finds the *sites* of an ELF object, for x86-64 and aarch64: the system call instructions in its
//! own code, which bypass libc and so our hooks.
//!
//! The scanner reads only the program headers and what they load, so the object may be a file or
//! mapped memory. It makes no system call of its own, and keeps no global state.
//!
//! `sites` drives the work: `search` finds candidate bytes, `disassembler` decodes the code around
//! them, `confirm` rejects data, `trace` and `callers` find the call's number, and `calls` says
//! whether that call is harmless.
//!
//! The search is written as `async` functions so that it can stop anywhere and resume. There is
//! no runtime: [`Scan::step`] polls it, and serves the one request that it is waiting on.

mod aarch64;
mod callers;
mod calls;
mod channel;
mod confirm;
mod disassembler;
mod function;
mod instruction;
mod machine;
mod object;
mod search;
mod sites;
mod source;
mod task;
mod trace;
mod unwind;
mod x86;

pub use calls::Site;
pub use source::{ScanError, Source};
pub use task::{Progress, Scan};
