//! Predicts, before an `exec`, whether the new program's dynamic loader can load the preloaded
//! library. If it cannot, the caller takes the library out of `LD_PRELOAD`.
//!
//! Nothing here allocates, takes a lock or changes `errno` after [`PreloadLibrary::new`], so a check
//! may run in a `vfork` child or a signal handler.

mod check;
mod elf;
mod file;
pub mod preload_list;

pub use check::{PreloadLibrary, Program, Verdict};
pub use elf::{GlibcVersion, Mismatch};
pub use file::search_path;
