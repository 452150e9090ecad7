//! Providers of the verbs, and the table that finds them.
//!
//! `shm` joins processes on one host and is always there. `ibverbs` reaches any card through
//! libibverbs, and `rxe` reaches Soft-RoCE with no C library. [`Any`] is whichever provider a device
//! came from, for code that chooses at run time. Nothing here knows of addresses or connections.

mod any;
mod cache;
mod ibverbs;
mod kernel;
mod per_process;
mod rxe;
mod selection;
mod shm;
mod table;
mod uverbs;

pub use any::Any;
pub use selection::{Selection, Unusable};
#[doc(hidden)]
pub use shm::{Shm, mapping};
pub use table::ProviderKind;
#[doc(hidden)]
pub use {kernel::Process, per_process::PerProcess};
