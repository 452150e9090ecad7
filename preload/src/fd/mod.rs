//! Lock-free maps from fds to tags and to objects, and the *private* fds, which the library opens for itself.

mod map;
pub mod open;
mod pages;
pub mod private;
pub mod streams;
pub mod tags;

pub use map::{FdMap, ObjectRef};
