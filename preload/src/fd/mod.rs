//! Lock-free maps from fd numbers to tags and to objects, and the fds that the library keeps for itself.

mod indexer;
mod pages;
pub mod private;
pub mod streams;
pub mod tags;

pub use indexer::{Handle, Indexer};
