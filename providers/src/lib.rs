//! Providers of the verbs, and the table that finds them.
//!
//! [`Shm`] joins processes on one host and is always there. [`Any`] is whichever provider a device
//! came from, for code that chooses at run time. Nothing here knows of addresses or connections.

mod any;
mod selection;
mod shm;
mod table;

pub use any::Any;
pub use selection::{Selection, Unusable};
pub use shm::Shm;
pub use table::ProviderKind;
